"""A network that takes only some batch sizes, such as a stateful RNN."""

from collections.abc import Callable

from spark_dl_ml._core.recipe import Recipe
from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._errors import ConfigError


def usual_rows(recipe: Recipe) -> int:
    """What the network gets at once in a full step."""
    return max(_micro_batches(recipe.batch_size, recipe))


def check_all_fit(recipe: Recipe, manifest: Manifest, takes: Callable[[int], bool]) -> None:
    for side, groups in (("training", manifest.train), ("validation", manifest.validation)):
        rows = count_rows(groups)
        for step in {min(rows, recipe.batch_size), rows % recipe.batch_size} - {0}:
            for size in (size for size in _micro_batches(step, recipe) if not takes(size)):
                raise ConfigError(
                    f"The model takes batches of {usual_rows(recipe)} rows, but not one of {size}, "
                    f"which {rows} {side} rows with batchSize {recipe.batch_size} would give it. "
                    "Make the rows a multiple of batchSize, and that a multiple of numWorkers "
                    "times accumulationSteps."
                )


def _micro_batches(step_rows: int, recipe: Recipe) -> set[int]:
    def parts(rows: int, count: int) -> set[int]:
        return {rows // count, -(-rows // count)} - {0}

    shares = parts(step_rows, recipe.parallelism.replicas(recipe.workers))
    return {size for share in shares for size in parts(share, recipe.accumulation_steps)}
