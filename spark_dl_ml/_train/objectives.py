"""What a loss asks of its label, and whether a column meets that."""

from dataclasses import dataclass, replace
from math import prod
from typing import Literal

import numpy as np

from spark_dl_ml._data.columns import Column, Shape, TensorSpec
from spark_dl_ml._data.manifest import ValueRange
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._network.heads import Head, Link, squeezed

# A label's range must span so many of the gaps between neighbouring float32 values.
_FEWEST_STEPS = 1000
# A label with one value is a true constant below this size. Above it, staging may have rounded it.
_LARGEST_CONSTANT = 1e5

_IN_WORDS = {
    None: "plain scores",
    "logits": "logits",
    "log_probabilities": "log-probabilities",
    "probabilities": "probabilities from a sigmoid or softmax",
}


@dataclass(frozen=True, kw_only=True)
class Objective:
    """What a loss takes and means, described alike for all frameworks."""

    name: str
    family: Literal["classes", "binary", "values", "unknown"]
    link: Link | None = None
    takes_indices: bool = True
    takes_one_hot: bool = True
    class_axis: int = -1
    """The axis of a row that has the classes."""
    ignored_label: int | None = None
    link_advice: str = ""
    """What to use instead, for an output that is not what this loss takes."""
    usual_task: str = "raw"
    """The task of an unknown loss, if the network says what it is for."""

    def attach(self, head: Head, label: Column, task: str) -> Head:
        """Return the head with the task, link and label that this loss gives it."""
        self._check_link(head)
        link = self.link or head.link
        if task == "auto":
            task = self._task(head)
        elif self.family == "values" and link is None and task in ("classification", "multilabel"):
            raise ConfigError(
                f"task is {task!r}, but loss {self.name} trains the output to be neither logits "
                "nor probabilities. Use a classification loss, or task='regression'."
            )
        return replace(
            head,
            link=link,
            task=task,
            label=label.name,
            class_names=label.class_names,
            class_values=label.class_values,
        )

    def _check_link(self, head: Head) -> None:
        # An output with no known link may be probabilities. A second log-softmax changes nothing.
        fitting = {
            "logits": (None, "logits", "log_probabilities" if self.family == "classes" else None),
            "log_probabilities": ("log_probabilities",),
            "probabilities": (None, "probabilities"),
        }
        if self.link and head.link not in fitting[self.link]:
            raise ConfigError(
                f"Loss {self.name} takes {_IN_WORDS[self.link]}, but the model returns "
                f"{_IN_WORDS[head.link]}. {self.link_advice}"
            )

    def _task(self, head: Head) -> str:
        if self.family == "values":
            return "regression"
        if len(squeezed(head.shape or ())) > 1:
            return "raw"
        if self.family == "unknown":
            return self.usual_task
        return "multilabel" if self.family == "binary" and head.size > 1 else "classification"

    def align(self, head: Head, label: Column, shape: Shape, float_type: str) -> list[TensorSpec]:
        """List the forms in which the loss may take the label, likeliest first. None broadcasts."""
        output = head.shape or ()

        def spec(shape: Shape, dtype: str) -> TensorSpec:
            return TensorSpec(columns=(label,), shape=shape, dtype=dtype)

        if self.family == "classes":
            if not output or output[self.class_axis] == 1:
                raise ConfigError(
                    f"Loss {self.name} needs one output for each class, but the model's output has "
                    f"shape {list(output)} per row. Widen it, or use a binary loss for one logit."
                )
            positions = list(output)
            del positions[self.class_axis]
            if self.takes_indices and _reshapes_safely(shape, tuple(positions)):
                return [spec(tuple(positions), "int64")]
            if self.takes_one_hot and _reshapes_safely(shape, output):
                return [spec(output, float_type)]
            self._check_class_axis(label, shape, output)
        elif _reshapes_safely(shape, output):
            whole = [spec(output, "int64")] if self.family == "unknown" else []
            return [spec(output, float_type), *whole]
        elif self.family == "unknown" and head.task not in ("regression", "multilabel"):
            return label_types(label, shape, head.task, float_type)
        raise DataError(
            f"Label column {label.name!r} has shape {list(shape) or [1]} per row, but the model's "
            f"output has shape {list(output) or [1]}, which loss {self.name} cannot compare with "
            "it. Change the size of the last layer, the loss, or the label's encoding."
        )

    def _check_class_axis(self, label: Column, shape: Shape, output: Shape) -> None:
        for axis in (0, len(output) - 1) if len(output) > 1 and self.takes_indices else ():
            if squeezed(shape) == squeezed(output[:axis] + output[axis + 1 :]):
                raise DataError(
                    f"The model's output of shape {list(output)} per row has its classes on axis "
                    f"{axis + 1} of a batch, to judge by label column {label.name!r} of shape "
                    f"{list(shape)}, but loss {self.name} takes them on axis "
                    f"{self.class_axis % len(output) + 1}. Transpose the output."
                )

    def check_values(self, head: Head, spec: TensorSpec, values: ValueRange) -> None:
        """Refuse labels that the loss would fail on, or worse, train on."""
        name = spec.columns[0].name
        if self.family == "values":
            _check_reach(name, head, values)
        if self.family == "values" or head.task == "regression":
            _check_resolution(name, spec.dtype, values)
        if self.family == "classes" and spec.dtype != "int64" and values.has_zero_row:
            raise DataError(
                f"Label column {name!r} has rows of zeros alone, which name no class. If "
                "OneHotEncoder made it, set dropLast=False, or pass the class's index as the label."
            )
        seen = [value for value in values.extremes if value != self.ignored_label]
        if self.family == "classes" and spec.dtype == "int64":
            classes = (head.shape or ())[self.class_axis]
        elif self.family == "unknown" and head.task == "classification" and not spec.shape:
            classes = max(2, head.size)
        else:
            if self.link == "log_probabilities" and values.fraction is not None:
                raise DataError(
                    f"Label column {name!r} holds {values.fraction:g}, but loss {self.name} takes "
                    "one class for each row. Use 'cross_entropy' for shares of several."
                )
            if self.family in ("classes", "binary") and seen and not 0 <= seen[0] <= seen[-1] <= 1:
                raise DataError(
                    f"Label column {name!r} has values from {seen[0]:g} to {seen[-1]:g}, but loss "
                    f"{self.name} takes 0 to 1 here. Recode them, or use a loss for class indices."
                )
            return
        if values.fraction is not None:
            raise DataError(
                f"Label column {name!r} holds {values.fraction:g}, but a class is a whole number. "
                "Index the classes with StringIndexer, or use a regression loss."
            )
        if seen and not 0 <= seen[0] <= seen[-1] < classes:
            raise DataError(
                f"Label column {name!r} has classes from {seen[0]:g} to {seen[-1]:g}, but the "
                f"model has {classes} outputs, for classes 0 to {classes - 1}. Number the classes "
                "from 0, as StringIndexer does, or widen the last layer."
            )


def _check_reach(name: str, head: Head, values: ValueRange) -> None:
    low, high = values.extremes[0], values.extremes[-1]
    if head.link == "probabilities" and not 0 <= round(low, 6) <= round(high, 6) <= 1:
        raise DataError(
            f"The model ends in a sigmoid or softmax, but label column {name!r} has values from "
            f"{low:g} to {high:g}, which it cannot reach. Remove that, or scale the labels."
        )


def _check_resolution(name: str, dtype: str, values: ValueRange) -> None:
    low, high = values.extremes[0], values.extremes[-1]
    size = max(abs(low), abs(high))
    if dtype != "float32" or (low == high and size < _LARGEST_CONSTANT):
        return
    if high - low < _FEWEST_STEPS * np.spacing(np.float32(size)):
        raise DataError(
            f"Label column {name!r} varies too little around {low:.9g} for the network's 32-bit "
            "numbers. Subtract that from the column and add it to the predictions, or pass a "
            "float64 network."
        )


def target_type(float_type: str) -> str:
    """Return the type of the labels and weights for such a network. Half would round them."""
    return "float64" if float_type == "float64" else "float32"


def label_types(label: Column, shape: Shape, task: str, float_type: str) -> list[TensorSpec]:
    """List the types in which the user's own code may take a label, likeliest first."""
    is_whole = label.is_integer and task not in ("regression", "multilabel")
    whole_first = is_whole or (task == "classification" and not shape)
    types = ["int64", float_type] if whole_first else [float_type, "int64"]
    return [TensorSpec(columns=(label,), shape=shape, dtype=dtype) for dtype in types]


def check_weights(column: Column, values: ValueRange) -> None:
    if values.extremes[0] < 0:
        raise DataError(
            f"Weight column {column.name!r} holds {values.extremes[0]:g}, but weights cannot be "
            "negative. Correct or filter those rows."
        )
    if values.extremes[-1] == 0:
        raise DataError(f"Weight column {column.name!r} is 0 in every row. Give some rows weight.")


def _reshapes_safely(label: Shape, output: Shape) -> bool:
    """Whether one can be reshaped to the other with no doubt about which value goes where."""
    label, output = squeezed(label), squeezed(output)
    return label == output or (prod(label) == prod(output) and 1 in (len(label), len(output)))
