"""The `metrics` Param as Keras's metrics."""

from math import prod
from typing import Any

import keras
from keras import metrics, ops

from spark_dl_ml._errors import ConfigError, suggest
from spark_dl_ml._keras import custom_objects, internals
from spark_dl_ml._keras.training.losses import counted_positions
from spark_dl_ml._network.heads import Head
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.metrics import CLASSIFICATION, NAMES
from spark_dl_ml._train.objectives import Objective

_REGRESSION = {
    "mae": metrics.MeanAbsoluteError,
    "mse": metrics.MeanSquaredError,
    "rmse": metrics.RootMeanSquaredError,
    "r2": metrics.R2Score,
}
# Keras averages only its F-score over classes, and that is precision or recall at either extreme.
_BETAS = {"precision": 1e-4, "f1": 1.0, "recall": 1e4}


def resolve(given: Any) -> Any:
    """Turn an entry of `metrics` into one of our names, or a `keras.Metric`."""
    if isinstance(given, str) and (given in NAMES or given == "acc"):
        return "accuracy" if given == "acc" else given
    metric = custom_objects.look_up(given, metrics.get)
    if isinstance(given, str) and not callable(metric):
        raise ConfigError(f"Unknown metric {given!r} in metrics. {suggest(given, NAMES)}")
    if not callable(metric):
        raise ConfigError(f"metrics takes names, Keras metrics and functions, not {given!r}.")
    if not isinstance(metric, keras.Metric):
        metric = metrics.MeanMetricWrapper(
            metric, name=getattr(metric, "__name__", "metric").strip("<>")
        )
    if isinstance(given, str):
        metric.name = given  # Keras would number it anew in every fit.
    return metric


class HeadMetric(keras.Metric):
    """One head's metric. Keras updates it as any compiled one, but we read it and name it."""

    def __init__(self, given: Any, head: Head, objective: Objective, config: TrainConfig) -> None:
        super().__init__()
        self._head, self._objective, self._config = head, objective, config
        self._classifies = isinstance(given, str) and given in CLASSIFICATION
        self._classes = (head.shape or (1,))[objective.class_axis]
        self._independent = (
            head.task == "multilabel" or objective.family == "binary" or self._classes == 1
        )
        self.title: str = given if isinstance(given, str) else given.name
        self.inner = self._named(given) if isinstance(given, str) else given
        self.was_updated = False

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        self.was_updated = True
        weight = self._row_weights(y_true, sample_weight) if self._config.weighs_metrics else None
        if self._classifies:
            y_true, y_pred, weight = self._by_position(y_true, y_pred, weight)
        else:
            y_true, y_pred, weight = self._as_values(y_true, y_pred, weight)
        weighted = {} if weight is None else {"sample_weight": weight}
        self.inner.update_state(y_true, y_pred, **weighted)

    def result(self) -> dict[str, Any]:
        return {}

    def reset_state(self) -> None:
        self.inner.reset_state()

    def _row_weights(self, label: Any, weight: Any) -> Any:
        """Return `weightCol`: the batch's weights without their factor from `classWeight`."""
        if weight is None:  # A train_step did not pass them on.
            raise ConfigError("weightCol weighs metrics. Pass sample_weight to compute_metrics.")
        weight = ops.cast(weight, "float32")
        if (by_class := self._config.class_weights) is None:
            return weight
        flat = ops.reshape(label, (ops.shape(label)[0], -1))
        is_one_hot = prod(label.shape[1:]) > 1
        classes = ops.argmax(flat, 1) if is_one_hot else ops.cast(flat[:, 0], "int32")
        is_known = ops.logical_and(classes >= 0, classes < len(by_class))
        factors = ops.convert_to_tensor([*by_class, 1], "float32")
        return weight / ops.take(factors, ops.where(is_known, classes, len(by_class)))

    def _as_values(self, label: Any, output: Any, weight: Any) -> tuple[Any, Any, Any]:
        """Widen the output, since Keras rounds the label to its type. That drops its mask."""
        if (mask := internals.mask_of(output)) is not None:
            by_step = ops.transpose(ops.cast(mask, "float32"))
            weight = ops.transpose(by_step if weight is None else by_step * weight)
        if keras.backend.standardize_dtype(output.dtype) in ("bfloat16", "float16"):
            output = ops.cast(output, "float32")
        if self._head.shape == ():
            return ops.reshape(label, (-1, 1)), ops.reshape(output, (-1, 1)), weight
        return label, output, weight

    def _by_position(self, label: Any, output: Any, weight: Any) -> tuple[Any, Any, Any]:
        """Flatten the positions, each with its row's weight, or 0 if the loss leaves it out."""
        counted = counted_positions(self._objective, label, output)
        label, output = self._by_class(label, output)
        if weight is not None:
            weight = ops.repeat(weight, ops.shape(output)[0] // ops.shape(weight)[0])
        if counted is not None:
            weight = ops.reshape(counted, (-1,)) * (1 if weight is None else weight)
        return label, output, weight

    def _named(self, name: str) -> keras.Metric:
        if name in _REGRESSION:
            return _REGRESSION[name]()
        threshold = self._config.threshold if self._independent or self._classes == 2 else None
        if name.endswith("auc"):
            curve = "ROC" if name == "auc" else "PR"
            return metrics.AUC(num_thresholds=1000, curve=curve, multi_label=True)
        if name != "accuracy":
            return metrics.FBetaScore(average="macro", beta=_BETAS[name], threshold=threshold)
        if threshold is None:
            return metrics.CategoricalAccuracy()
        return metrics.BinaryAccuracy(threshold=threshold)

    def _by_class(self, label: Any, output: Any) -> tuple[Any, Any]:
        """Return one-hot labels and probabilities, with a column for each class, or one for two."""
        axis, classes = self._objective.class_axis, self._classes
        axis += axis >= 0  # The batch's comes first.
        label, output = ops.cast(label, "float32"), ops.cast(output, "float32")
        if self._head.link == "log_probabilities":
            output = ops.exp(output)
        elif self._head.link != "probabilities":
            output = ops.sigmoid(output) if self._independent else ops.softmax(output, axis)
        if self._independent:
            label = ops.cast(label > 0.5, "float32")
        elif len(label.shape) < len(output.shape):
            label = ops.one_hot(ops.cast(ops.maximum(label, 0), "int32"), classes, axis=axis)
        label, output = (
            ops.reshape(ops.moveaxis(each, axis, -1), (-1, classes)) for each in (label, output)
        )
        if classes == 2 and not self._independent:
            return label[:, 1:], output[:, 1:]
        return label, output
