"""Checks the batches for a network that takes only some sizes, such as a stateful RNN."""

from collections.abc import Callable

from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._errors import ConfigError


def usual_rows(config: TrainConfig) -> int:
    """Count the rows that the network gets at once in a full step."""
    return max(_micro_batches(config.batch_size, config))


def check_all_fit(config: TrainConfig, manifest: Manifest, takes: Callable[[int], bool]) -> None:
    for side, groups in (("training", manifest.train), ("validation", manifest.validation)):
        rows = count_rows(groups)
        for step in {min(rows, config.batch_size), rows % config.batch_size} - {0}:
            for size in (size for size in _micro_batches(step, config) if not takes(size)):
                raise ConfigError(
                    f"The model takes batches of {usual_rows(config)} rows, but not one of {size}, "
                    f"which {rows} {side} rows with batchSize {config.batch_size} would give it. "
                    "Make the rows a multiple of batchSize, and that a multiple of numWorkers "
                    "times accumulationSteps."
                )


def _micro_batches(step_rows: int, config: TrainConfig) -> set[int]:
    def parts(rows: int, count: int) -> set[int]:
        return {rows // count, -(-rows // count)} - {0}

    shares = parts(step_rows, config.parallelism.replicas(config.workers))
    return {size for share in shares for size in parts(share, config.accumulation_steps)}
