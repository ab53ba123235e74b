"""What a loss means, and how much a part of a batch counts in it."""

from typing import Any

import keras
from keras import losses, ops

from spark_dl_ml._errors import ConfigError, suggest
from spark_dl_ml._keras import custom_objects, internals
from spark_dl_ml._network.heads import Head, Link
from spark_dl_ml._train.objectives import Objective

_MEANINGS: list[tuple[tuple[Any, ...], dict[str, Any]]] = [
    ((losses.sparse_categorical_crossentropy,), {"family": "classes", "takes_one_hot": False}),
    (
        (losses.categorical_crossentropy, losses.categorical_focal_crossentropy),
        {"family": "classes", "takes_indices": False},
    ),
    ((losses.binary_crossentropy, losses.binary_focal_crossentropy), {"family": "binary"}),
    (
        (
            *(losses.mean_squared_error, losses.mean_absolute_error, losses.huber),
            *(losses.mean_absolute_percentage_error, losses.mean_squared_logarithmic_error),
            *(losses.log_cosh, losses.poisson),
        ),
        {"family": "values"},
    ),
]
_NAMES = ("mse", "mae", *(name for name in dir(losses) if "_" in name.strip("_")), "huber", "hinge")
_MEAN = "sum_over_batch_size"


def resolve(given: Any) -> Any:
    """Turn the `loss` Param into a function or a `keras.Loss`."""
    loss = custom_objects.look_up(given, losses.get)
    if isinstance(given, str) and not callable(loss):
        raise ConfigError(f"Unknown loss {given!r}. {suggest(given, _NAMES)}")
    if not callable(loss):
        raise ConfigError(f"loss must be a name, a keras.Loss or a function, not {given!r}.")
    return loss


def objective_of(loss: Any, link: Link | None) -> Objective:
    """Describe a loss. `link` is the output's, if the loss is known to suit that."""
    if loss is None:
        return Objective(name="train_step", family="unknown")
    function = getattr(loss, "fn", loss)
    meaning = next(
        (m for functions, m in _MEANINGS if function in functions), {"family": "unknown"}
    )
    settings = loss.get_config() if function is not loss and meaning["family"] != "unknown" else {}
    if meaning["family"] in ("classes", "binary"):
        logits = settings.get("from_logits") and link != "probabilities"
        meaning = meaning | {
            "link": "logits" if logits else "probabilities",
            "link_advice": "End it in a sigmoid or softmax and use from_logits=False, or in no "
            "activation and use from_logits=True.",
        }
    return Objective(
        name=getattr(loss, "__name__", type(loss).__name__),
        class_axis=axis - 1 if (axis := settings.get("axis", -1)) > 0 else axis,
        ignored_label=settings.get("ignore_class"),
        **meaning,
    )


class RecordingLoss(keras.Loss):
    """A label's loss, which remembers its latest value and what that was divided by."""

    def __init__(self, loss: Any, head: Head) -> None:
        self.objective = objective_of(loss, head.link)
        super().__init__(name=f"loss_{head.key}", reduction=getattr(loss, "reduction", _MEAN))
        self._loss, self._head = loss, head
        self.value: Any = None
        self.mass: Any = None
        """What the latest value was divided by. None if that is the number of rows."""
        self.was_weighted = False

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return getattr(self._loss, "call", self._loss)(y_true, y_pred)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        y_true, y_pred = self.aligned(y_true, y_pred)
        compute = self._loss if isinstance(self._loss, keras.Loss) else super().__call__
        value = compute(y_true, y_pred, sample_weight)
        self.was_weighted = sample_weight is not None
        self.value = ops.stop_gradient(ops.mean(value))
        self.mass = self._mass(y_true, y_pred, sample_weight)
        return value

    def aligned(self, y_true: Any, y_pred: Any) -> tuple[Any, Any]:
        """Give scalars a last axis, or Keras's losses would average over the batch."""
        if self._head.shape == () and self.objective.family != "unknown":
            return ops.reshape(y_true, (-1, 1)), ops.reshape(y_pred, (-1, 1))
        return y_true, y_pred

    def _mass(self, y_true: Any, y_pred: Any, weight: Any) -> Any:
        counted = counted_positions(self.objective, y_true, y_pred)
        if self.reduction == "mean_with_sample_weight" and weight is not None:
            weight = ops.cast(weight, "float32")
            if counted is None:
                return ops.sum(weight)
            return ops.sum(ops.transpose(counted) * weight)
        return None if counted is None else ops.sum(counted)


def counted_positions(objective: Objective, y_true: Any, y_pred: Any) -> Any:
    """Return 1 where no mask or `ignore_class` leaves a position out, or None if neither can."""
    mask = internals.mask_of(y_pred)
    if objective.ignored_label is not None:
        kept = ops.not_equal(y_true, objective.ignored_label)
        mask = kept if mask is None else ops.logical_and(mask, kept)
    return None if mask is None else ops.cast(mask, "float32")
