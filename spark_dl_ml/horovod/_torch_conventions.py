"""Horovod's way with Torch's losses, steps, metrics, optimizers and history, in our terms."""

import copy
import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torchmetrics
from torch import Tensor, nn

from spark_dl_ml._errors import ConfigError, WrongResult, outline, summarize
from spark_dl_ml._torch.gathering import running_step
from spark_dl_ml._train.trainer import EpochRecord


def _as_horovod_gives(label: Tensor, output: Tensor, shape: Sequence[int] | None) -> Tensor:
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
        label = _as_horovod_gives(label, output, self.label_shape)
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
        value = self.function(output, _as_horovod_gives(label, output, self.label_shape))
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


@dataclass(frozen=True)
class Minibatch:
    """`train_minibatch_fn` as a `trainStep`.

    The function runs its own backward pass, on a stand-in for the optimizer. The step then returns
    a loss whose gradient is the one that the function left, which is averaged and applied as usual.
    """

    function: Any
    losses: Sequence[Loss]
    loss_weights: Sequence[float]
    is_weighted: bool

    def __call__(self, model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
        *values, weight = batch if self.is_weighted else (*batch, None)
        inputs, labels = values[: -len(self.losses)], values[-len(self.losses) :]
        if not torch.is_grad_enabled():
            return self._loss(*self._as_lists(model(*inputs), labels), weight)
        parameters = [each for each in model.parameters() if each.requires_grad]
        earlier = [each.grad for each in parameters]
        optimizer = _Optimizer(parameters, len(batch[0]))
        optimizer.zero_grad()
        arguments = [model, optimizer, self._as_lists, self._loss, inputs, labels, weight]
        # A later form also takes backward_passes_per_step and batch_idx. We do the accumulating.
        more = len(inspect.signature(self.function).parameters) - len(arguments)
        returned = self.function(*arguments, *(1, 0)[: max(0, more)])
        gradients = [each.grad for each in parameters]
        for parameter, gradient in zip(parameters, earlier, strict=True):
            parameter.grad = gradient
        if not isinstance(returned, tuple) or not torch.is_tensor(returned[-1]):
            raise WrongResult(
                f"train_minibatch_fn must return (outputs, loss), but returned {outline(returned)}."
            )
        pairs = zip(parameters, gradients, strict=True)
        zeros = [((p - p.detach()) * g).sum() for p, g in pairs if g is not None]
        return sum(zeros, returned[-1].detach())

    def _as_lists(self, outputs: Any, labels: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
        outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        triples = zip(labels, outputs, self.losses, strict=False)
        return outputs, [
            _as_horovod_gives(y, output, loss.label_shape) for y, output, loss in triples
        ]

    def _loss(self, outputs: Sequence[Tensor], labels: Sequence[Tensor], weight: Any = None) -> Any:
        def mean(values: Tensor) -> Tensor:
            if weight is None:
                return values.mean()
            return (values.reshape(len(weight), -1).mean(1) * weight).mean()

        terms = zip(self.losses, self.loss_weights, outputs, labels, strict=False)
        return sum(factor * mean(loss(output, label)) for loss, factor, output, label in terms)


class _Optimizer:
    def __init__(self, parameters: list[nn.Parameter], rows: int) -> None:
        self._parameters, self._rows = parameters, rows

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self) -> None:
        """Do nothing: the update follows once the function has returned."""

    def synchronize(self) -> None:
        """Average the gradients now, as before clipping. Averaging them again changes nothing."""
        if (step := running_step()) is None:
            return
        rows = self._rows * step.counts
        share = rows / int(step.group.sum(torch.tensor(rows)))
        for gradient in (each.grad for each in self._parameters if each.grad is not None):
            step.group.sum(gradient.mul_(share) if rows else gradient.zero_())

    def skip_synchronize(self) -> AbstractContextManager[None]:
        return nullcontext()

    def __getattr__(self, name: str) -> NoReturn:
        raise WrongResult(
            f"train_minibatch_fn uses the optimizer's {name}, but it has only zero_grad, step, "
            "synchronize and skip_synchronize. For more, give your own loop to spark_dl_ml.run."
        )
