"""Horovod's way with Keras's optimizers, metrics and checkpoint callback, in our terms."""

from typing import Any

import keras

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._keras import internals
from spark_dl_ml.horovod._params import ONLY_KEEPS_THE_BEST


def scaled_rate(optimizer: Any, workers: int) -> float | None:
    if optimizer is None:
        raise ConfigError("optimizer is required, unless model is compiled.")
    rate = internals.learning_rate(internals.inner_optimizer(keras.optimizers.get(optimizer)))
    if callable(rate) and workers > 1:
        raise ConfigError(
            "The optimizer has a schedule, which cannot be multiplied by num_proc. Use a "
            "LearningRateScheduler callback, or spark_dl_ml.KerasEstimator."
        )
    return None if callable(rate) else rate * workers


def metrics(given: Any) -> Any:
    """Translate metrics. To `compile`, accuracy follows the shapes, whatever the loss is."""

    def accuracy(label: Any, output: Any) -> Any:
        if len(output.shape) < 2 or output.shape[-1] == 1:
            return keras.metrics.binary_accuracy(label, output)
        if tuple(label.shape[1:]) == tuple(output.shape[1:]):
            return keras.metrics.categorical_accuracy(label, output)
        return keras.metrics.sparse_categorical_accuracy(label, output)

    def translate(entry: Any) -> Any:
        is_accuracy = entry in ("accuracy", "acc")
        return keras.metrics.MeanMetricWrapper(accuracy, name=entry) if is_accuracy else entry

    return keras.tree.map_structure(translate, given)


def callbacks(given: list[Any], checkpoint: Any) -> dict[str, Any]:
    """Make the Params with which a fit returns the weights that `checkpoint` would save last."""
    if checkpoint is not None and getattr(checkpoint, "save_freq", None) != "epoch":
        raise ConfigError(
            "checkpoint_callback must be a BestModelCheckpoint or a ModelCheckpoint, with "
            "save_freq='epoch'. Put any other into callbacks."
        )
    if checkpoint is None or not checkpoint.save_best_only:
        return {"callbacks": given}
    if checkpoint.mode == "auto":
        watch = {
            "earlyStoppingPatience": ONLY_KEEPS_THE_BEST,
            "earlyStoppingMetric": checkpoint.monitor,
        }
        return {"callbacks": given} | watch
    keeps = {"patience": ONLY_KEEPS_THE_BEST, "mode": checkpoint.mode, "restore_best_weights": True}
    return {"callbacks": [*given, keras.callbacks.EarlyStopping(checkpoint.monitor, **keeps)]}
