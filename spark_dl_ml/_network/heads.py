"""A network's outputs: what each means, and which columns it becomes."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import prod
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import from_text, to_text
from spark_dl_ml._data.columns import Shape
from spark_dl_ml._errors import ConfigError

TASKS = ("classification", "multilabel", "regression", "raw")
UNNAMED = "0"
"""The key of an output that is the only one, and has no name."""

Link = Literal["logits", "log_probabilities", "probabilities"]
Role = Literal["rawPrediction", "probability", "prediction", "error"]


_MOST_ACTIVATIONS = 32

# A much larger activation is a gate or an attention map, and not the source of this output.
_LARGEST_RATIO = 16


@dataclass(frozen=True, kw_only=True)
class Head:
    """One output of a network. Its `link` says whether that holds logits or probabilities."""

    key: str
    """Its key in the dict that the network returns, or else its index."""
    shape: Shape | None
    """The shape of a row. None for a network that was trained elsewhere and has not run yet."""
    link: Link | None = None
    task: str = "raw"
    label: str | None = None
    class_names: tuple[str, ...] | None = None
    class_values: tuple[Any, ...] | None = None
    """The label's own values, if the fit has indexed them."""
    is_layer: bool = False
    """Whether its raw values become a Vector, as those of `outputLayer` do."""
    data_type: pa.DataType | None = None
    """Its type in `outputSchema`, if `predictStep` returns it. A `key` is then its column."""

    def __post_init__(self) -> None:
        classifies = self.task in ("classification", "multilabel")
        if classifies and self.shape and len(squeezed(self.shape)) > 1:
            raise ConfigError(
                f"task {self.task!r} needs one value for each class, but the model's output has "
                f"shape {list(self.shape)} per row. Flatten the output, or set task='raw'."
            )

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Head":
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in saved.items()
        }
        text = fields.pop("data_type", None)
        return cls(data_type=from_text(text) if text else None, **fields)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "data_type": None if self.data_type is None else to_text(self.data_type)
        }

    @property
    def size(self) -> int:
        return prod(self.shape or ())

    @property
    def width(self) -> int:
        """The number of values per row in its columns. One logit gives two classes."""
        if self.shape is None and self.class_names:
            return len(self.class_names)
        return max(2, self.size) if self.task == "classification" else self.size

    @property
    def classes(self) -> Sequence[Any]:
        """A classifier's classes in the order of its outputs, as far as they are known."""
        if self.task != "classification" or not (self.shape is not None or self.class_names):
            return ()
        return self.class_values or self.class_names or range(self.width)

    @property
    def labels(self) -> tuple[Any, ...]:
        """Its classes, or the names of a multilabel output's values."""
        return tuple((self.task == "multilabel" and self.class_names) or self.classes)

    @property
    def class_numbers(self) -> tuple[float, ...]:
        """The classes, if they are other numbers than their own indices."""
        values = self.class_values if self.task == "classification" else None
        if not values or isinstance(values[0], str) or values == tuple(range(len(values))):
            return ()
        return tuple(map(float, values))

    @property
    def roles(self) -> tuple[Role, ...]:
        if self.task in ("classification", "multilabel"):
            return ("rawPrediction", "probability", "prediction")
        return ("prediction",)

    def holds(self, role: Role) -> Literal["double", "vector", "array<double>", "array<float>"]:
        is_wide = self.is_layer or (self.task == "regression" and self.size > 1)
        if role in ("rawPrediction", "probability") or (role == "prediction" and is_wide):
            return "vector"
        if self.task == "raw":
            return "array<float>"
        return "array<double>" if self.task == "multilabel" else "double"

    def interpret(
        self,
        output: np.ndarray,
        threshold: float,
        roles: Collection[Role],
        thresholds: Sequence[float] = (),
    ) -> dict[Role, np.ndarray]:
        """Turn (rows, values) into each role's column. A multilabel prediction is a mask."""
        if self.task == "raw":
            return {"prediction": output}
        takes_highest = self.task == "classification" and self.size > 2 and not thresholds
        if takes_highest and set(roles) <= {"prediction"}:
            return {"prediction": output.argmax(axis=1).astype(np.float64)}
        raw = output.astype(np.float64)
        if self.task == "regression":
            return {"prediction": raw if self.size > 1 else raw[:, 0]}
        independent = self.task == "multilabel" or raw.shape[1] == 1
        probability = _probabilities(raw, self.link, independent)
        self.check_thresholds(thresholds)
        if self.task == "multilabel":
            prediction = probability > np.array(thresholds or threshold)
        else:
            if independent:
                probability = np.hstack([1 - probability, probability])
            if self.width == 2:
                raw = probability if self.link == "probabilities" else _margins(raw, self.link)
            if thresholds:  # As in MLlib, where a threshold of 0 always wins.
                with np.errstate(divide="ignore", invalid="ignore"):
                    chosen = (probability / np.array(thresholds)).argmax(axis=1)
            else:
                chosen = probability[:, 1] > threshold if self.width == 2 else raw.argmax(axis=1)
            prediction = chosen.astype(np.float64)
        return {"rawPrediction": raw, "probability": probability, "prediction": prediction}

    def lacks_class(self, output: np.ndarray) -> np.ndarray:
        """For each row, whether a NaN or a tie between infinities leaves it without a class."""
        if "probability" not in self.roles or np.isfinite(output).all():
            return np.zeros(len(output), dtype=bool)
        best = output.max(axis=1, keepdims=True)
        tied = np.isinf(best[:, 0]) & ((output == best).sum(axis=1) > 1)
        return np.isnan(best[:, 0]) | (tied & (self.task == "classification"))

    def check_thresholds(self, thresholds: Sequence[float]) -> None:
        if thresholds and "probability" in self.roles and len(thresholds) != self.width:
            raise ConfigError(
                f"thresholds has {len(thresholds)} entries, but the model has {self.width} "
                "classes. Give one for each."
            )

    @property
    def uses_threshold(self) -> bool:
        return self.task == "multilabel" or (self.task == "classification" and self.width == 2)


def typed_heads(fields: Iterable[tuple[str, pa.DataType]]) -> list[Head]:
    """Describe the results of a `predictStep`, from their names and types."""
    return [Head(key=name, shape=(), data_type=data_type) for name, data_type in fields]


def prefix(head: Head, heads: Sequence[Head]) -> str:
    """Return what stands before the names of a head's columns and metrics."""
    labels = sum(each.label is not None for each in heads)
    if len(heads) == 1 or (head.label is not None and labels == 1):
        return ""
    return f"{head.key if head.label is None else head.label}_"


def check_alike(models: Sequence[Sequence[Head]]) -> None:
    """Refuse models whose heads cannot be averaged, as far as those are known."""

    def describe(heads: Sequence[Head]) -> str:
        return ", ".join(
            f"{prefix(h, heads)}{h.task} of {list(h.class_names or ()) or h.width}" for h in heads
        )

    def differ(left: Head, right: Head) -> bool:
        sized, named = None not in (left.shape, right.shape), left.class_names and right.class_names
        return (
            left.task != right.task
            or (sized and left.width != right.width)
            or bool(named and left.class_names != right.class_names)
        )

    if len(models) > 1 and any(h.data_type is not None for heads in models for h in heads):
        raise ConfigError("What a predictStep returns cannot be averaged. Unset it in models.")
    for (i, left), (j, right) in combinations(enumerate(models), 2):
        names = [[prefix(head, heads) for head in heads] for heads in (left, right)]
        if names[0] != names[1] or any(map(differ, left, right)):
            raise ConfigError(
                f"models[{i}] gives {describe(left)}, but models[{j}] gives {describe(right)}. "
                "Only models with the same outputs, in the same order, can be averaged."
            )


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _margins(raw: np.ndarray, link: Link | None) -> np.ndarray:
    """Make two scores of which the second alone ranks the rows, as Spark's evaluator assumes."""
    if raw.shape[1] == 1:
        return np.hstack([-raw, raw])
    return raw if link == "log_probabilities" else (raw - raw[:, ::-1]) / 2


def _probabilities(raw: np.ndarray, link: Link | None, independent: bool) -> np.ndarray:
    if link == "probabilities":  # A sigmoid for each class gives values that do not add up to 1.
        return raw if independent else raw / np.maximum(raw.sum(axis=1, keepdims=True), 1e-300)
    if link == "log_probabilities":
        return np.exp(raw)
    if independent:
        return np.exp(-np.logaddexp(0, -raw))
    # NumPy is slow to reduce along a short last axis. The bounds keep an infinite logit the winner.
    by_class = np.clip(raw.T, -1e300, 1e300, order="C")
    exponentials = np.exp(by_class - by_class.max(axis=0))
    return (exponentials / exponentials.sum(axis=0)).T


def task_heads(heads: Sequence[Head]) -> Sequence[Head]:
    """Return the heads that `task` is for: those with a label, or all if none has one."""
    return [head for head in heads if head.label is not None] or heads


class Activations:
    """The latest results of sigmoids and softmaxes, and of arithmetic on probabilities alone."""

    def __init__(self, copy: Callable[[Any], Any] = lambda tensor: tensor) -> None:
        self.found = deque[tuple[Any, Link]](maxlen=_MOST_ACTIVATIONS)
        self._copy, self._probabilities = copy, deque[Any](maxlen=_MOST_ACTIVATIONS)

    def note(self, tensor: Any, link: Link) -> None:
        self.found.append((self._copy(tensor), link))
        if link == "probabilities":
            self._probabilities.append(tensor)

    def note_arithmetic(self, tensor: Any, operands: Sequence[Any]) -> None:
        """Note a mean, product or complement, if all its `operands` are probabilities."""
        if operands and {*map(id, operands)} <= {*map(id, self._probabilities)}:
            self.note(tensor, "probabilities")


def link_of(
    output: np.ndarray, recorded: Activations, to_numpy: Callable[[Any], np.ndarray]
) -> Link | None:
    activations = recorded.found
    if output.dtype.kind != "f" or not output.size:
        return None
    for link in dict.fromkeys(link for _, link in activations):
        sources = [
            to_numpy(tensor).ravel()
            for tensor, its_link in activations
            if its_link == link and prod(tensor.shape) <= _LARGEST_RATIO * output.size
        ]
        is_in_range = link != "probabilities" or 0 <= output.min() <= output.max() <= 1
        if sources and is_in_range and _is_taken_from(output.ravel(), sources):
            return link
    return _link_by_sums(output)


def _is_taken_from(values: np.ndarray, sources: list[np.ndarray]) -> bool:
    """Whether the values are the sources reshaped, sliced or joined. 0 and 1 prove little."""
    if any(np.array_equal(values, source) for source in sources):
        return True
    inner = (values != 0) & (values != 1)
    return bool(inner.any() and np.isin(values, np.concatenate(sources)).all())


def _link_by_sums(output: np.ndarray) -> Link | None:
    """Recognize a softmax that is written by hand. Keras has its classes last, and torch first."""
    for axis in (axis for axis in (-1, 1) if output.ndim > 1 and output.shape[axis] > 1):
        if (output >= 0).all() and np.allclose(output.sum(axis), 1, atol=1e-5):
            return "probabilities"
        if (output < 1e-4).all() and np.allclose(np.exp(output).sum(axis), 1, atol=1e-3):
            return "log_probabilities"
    return None
