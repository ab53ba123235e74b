"""The `TorchEstimator` behind the tabular stages, whose defaults follow the number of rows."""

import math
from dataclasses import replace

from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._log import log
from spark_dl_ml._params.tabular import PredictedLabelParams
from spark_dl_ml._torch.stages import TorchEstimator

VALIDATION_FRACTION = 0.1

_EPOCHS = 40
_STEPS_PER_PASS = 64
# Where 40 passes would be more rows than this, there are fewer, but no fewer than _LEAST_PASSES.
_ROWS_TO_SEE = 600_000
_LEAST_PASSES = 2
_LEAST_EPOCHS = 10
_VALIDATION_ROWS = 20_000


class TableTrainer(TorchEstimator, PredictedLabelParams):
    _hides_categories = True

    def _sized_for(self, config: TrainConfig, rows: int) -> TrainConfig:
        if not self.isSet(self.batchSize):
            config = replace(config, batch_size=batch_size(rows, config.workers))
        if not self.isSet(self.epochs):
            epochs, steps = epochs_and_steps(rows, config.batch_size)
            config = replace(config, epochs=epochs, epoch_steps=steps)
        sizes = config.epochs, config.steps_per_epoch(rows), config.batch_size
        log.info("At most %d epochs of %d steps, of %d rows each (epochs, batchSize)", *sizes)
        # Of a large table's held-out rows, each epoch needs only some.
        wanted = max(_VALIDATION_ROWS, rows // 100)
        is_random = not self.getValidationIndicatorCol()
        return replace(
            config, validation_steps=-(-wanted // config.batch_size) if is_random else None
        )


def batch_size(rows: int, workers: int) -> int:
    """Choose a power of two that gives a small table enough steps, and a large one not too many."""
    size = max(32, min(rows / _STEPS_PER_PASS, 256), min(math.sqrt(rows) / 2, 4096))
    return max(2 ** round(math.log2(size)), workers)


def epochs_and_steps(rows: int, batch: int) -> tuple[int, int | None]:
    """Choose the epochs, and their steps if one is less than a pass over the rows."""
    passes = min(_EPOCHS, max(_LEAST_PASSES, round(_ROWS_TO_SEE / rows)))
    if passes >= _LEAST_EPOCHS:
        return passes, None
    return _LEAST_EPOCHS, -(-passes * -(-rows // batch) // _LEAST_EPOCHS)
