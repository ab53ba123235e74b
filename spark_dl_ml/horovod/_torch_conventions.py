"""Horovod's way with Torch's losses, metrics, optimizers and history, in our terms."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torchmetrics
from torch import Tensor, nn

from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._train.trainer import EpochRecord


def as_horovod_gives(label: Tensor, output: Tensor, shape: Sequence[int] | None) -> Tensor:
    if shape is None and label.numel() == output.numel():
        shape = output.shape
    return label.to(output.dtype).reshape(label.shape if shape is None else shape)


@dataclass
class Loss:
    function: Any
    label_shape: Sequence[int] | None
    divides_by_rows: bool
    """True where rows have weights."""

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ConfigError(f"loss must be a function or a module, not {self.function!r}.")
        self.__name__ = getattr(self.function, "__name__", type(self.function).__name__)
        if self.divides_by_rows and hasattr(self.function, "reduction"):
            self.function = copy.copy(self.function)
            self.function.reduction = "none"

    def __call__(self, output: Tensor, label: Tensor) -> Tensor:
        label = as_horovod_gives(label, output, self.label_shape)
        if isinstance(self.function, nn.Module):
            self.function.to(output.device)
        if self.divides_by_rows and not hasattr(self.function, "reduction"):
            return self.function(output, label, reduction="none")
        return self.function(output, label)


def losses(given: Any, constructors: Any) -> Any:
    if (given is None) == (constructors is None):
        raise ConfigError("loss is required, or else loss_constructors. Set one of them.")
    if given is not None:
        return given
    try:
        return [
            make() for make in (constructors if isinstance(constructors, list) else [constructors])
        ]
    except Exception as error:
        raise ConfigError(
            "loss_constructors takes functions that return a loss when called without arguments. "
            + summarize(error)
        ) from error


class _Mean(torchmetrics.Metric):
    """The mean of `function` over the batches, weighted by their rows."""

    total: Tensor
    rows: Tensor
    takes_outputs_as_they_are = True

    def __init__(self, function: Any, label_shape: Sequence[int] | None) -> None:
        super().__init__()
        self.function, self.label_shape = function, label_shape
        for name in ("total", "rows"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), "sum")

    def update(self, output: Tensor, label: Tensor) -> None:
        value = self.function(output, as_horovod_gives(label, output, self.label_shape))
        self.total += float(value) * len(output)
        self.rows += len(output)

    def compute(self) -> Tensor:
        return self.total / self.rows


def metrics(groups: Sequence[Any], shapes: Sequence[Sequence[int] | None]) -> list[list[Any]]:
    """Make a list of metrics for each label. A group has one function for all, or one for each."""
    for group in groups:
        if not isinstance(group, list | tuple) or len(group) not in (1, len(shapes)):
            raise ConfigError(
                f"metrics takes lists of functions, each of length 1 or {len(shapes)}: [[f], [g]]."
            )
    return [
        [
            type(f"Group{number}", (_Mean,), {})(group[label % len(group)], shape)
            for number, group in enumerate(groups)
        ]
        for label, shape in enumerate(shapes)
    ]


def scaled(optimizer: Any, workers: int) -> torch.optim.Optimizer:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(f"optimizer must be a torch optimizer, not {optimizer!r}.")
    own = object.__new__(type(optimizer))
    own.defaults = optimizer.defaults
    own.param_groups = [group | {"lr": group["lr"] * workers} for group in optimizer.param_groups]
    own.state = {}  # type: ignore[assignment]
    return own


def history(records: list[EpochRecord], labels: Sequence[str], groups: int) -> list[EpochRecord]:
    def stage(record: EpochRecord, start: str) -> EpochRecord:
        def key(label: str, group: int) -> str:
            return f"{start}{f'{label}_' if len(labels) > 1 else ''}group{group}"

        figures = [{f"group_{g}_{y}": record[key(y, g)] for y in labels} for g in range(groups)]
        return {"loss": record[f"{start}loss"], "all_metrics": figures}

    return [
        {"epoch": epoch, "train": stage(record, "")}
        | ({"validation": stage(record, "val_")} if "val_loss" in record else {})
        for epoch, record in enumerate(records)
    ]
