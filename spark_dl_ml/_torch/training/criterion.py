"""What a step minimizes, in a form that adds up over ranks and micro-batches.

A mean loss is a *total* over a *mass*: the rows, their weights, or the tokens that are not ignored.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._errors import ConfigError, WrongResult, suggest
from spark_dl_ml._network.heads import Head, prefix
from spark_dl_ml._torch import packing
from spark_dl_ml._torch.forward import Forward, float_type
from spark_dl_ml._torch.packing import is_captured
from spark_dl_ml._torch.training import half_precision
from spark_dl_ml._torch.training.inspection import is_builtin
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.objectives import Objective, target_type
from spark_dl_ml._train.trainer import TrainSetup

_NAMED: dict[str, tuple[type[nn.Module], Any]] = {
    "cross_entropy": (nn.CrossEntropyLoss, functional.cross_entropy),
    "nll": (nn.NLLLoss, functional.nll_loss),
    "bce_with_logits": (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits),
    "bce": (nn.BCELoss, functional.binary_cross_entropy),
    "mse": (nn.MSELoss, functional.mse_loss),
    "l1": (nn.L1Loss, functional.l1_loss),
    "huber": (nn.HuberLoss, functional.huber_loss),
}

_FROM_LOGITS = "Remove its last activation, or "
_MEANINGS: list[tuple[Any, dict[str, Any], str]] = [
    (
        nn.CrossEntropyLoss,
        {"family": "classes", "link": "logits"},
        _FROM_LOGITS + "end it in LogSoftmax and use loss 'nll'.",
    ),
    (
        nn.NLLLoss,
        {"family": "classes", "link": "log_probabilities"},
        "End it in LogSoftmax, or in no activation and use loss 'cross_entropy'.",
    ),
    (
        nn.BCEWithLogitsLoss | nn.MultiLabelSoftMarginLoss,
        {"family": "binary", "link": "logits"},
        _FROM_LOGITS + "end it in Sigmoid and use loss 'bce'.",
    ),
    (
        nn.BCELoss,
        {"family": "binary", "link": "probabilities"},
        "End it in Sigmoid, or in no activation and use loss 'bce_with_logits'.",
    ),
    (nn.MSELoss | nn.L1Loss | nn.HuberLoss | nn.SmoothL1Loss, {"family": "values"}, ""),
]


@dataclass
class StepOutput:
    """What a criterion made of a batch or micro-batch."""

    totals: list[Tensor]
    """For each term of the loss, its mean times its mass."""
    outputs: list[Tensor]
    """The network's output for each label, for the metrics."""
    mass: Tensor | None = None
    """The mass, if it is known only once the user's step has run."""
    figures: dict[str, tuple[Tensor, Tensor | int]] = field(default_factory=dict)
    """Other means for `history`, each with what it is over."""
    may_be_empty: bool = False
    """Whether the user's code has divided by a mass that may be 0."""

    def detach(self) -> "StepOutput":
        self.totals = [each.detach() for each in self.totals]
        self.outputs = [each.detach() for each in self.outputs]
        return self


class Criterion(ABC):
    """A step's loss is the sum of its terms: each one's total over its mass, times its weight."""

    prefixes: list[str]
    """What stands before "loss" in each term's name."""
    weights: np.ndarray
    objectives: list[Objective]
    mass_is_rows = False
    is_builtin = False
    """Whether it runs none of the user's code."""

    @abstractmethod
    def masses(self, batch: Batch) -> Tensor | None:
        """Return each term's mass in these rows, or None if that comes with `evaluate`."""

    @abstractmethod
    def evaluate(self, batch: Batch) -> StepOutput: ...

    @abstractmethod
    def loss(self, result: StepOutput, rows: int, overall: Tensor | None) -> Tensor:
        """Return a micro-batch's part of the loss of a step with so many rows over all ranks.

        `overall` has each term's mass over all ranks, unless that is the rows or not yet known.
        """


class LabelLosses(Criterion):
    """The `loss` Param: a term for each label, which compares it with one of the outputs."""

    def __init__(self, setup: TrainSetup, forward: Forward) -> None:
        self._heads, self._forward = setup.heads, forward
        config, dtype = setup.config, getattr(torch, target_type(float_type(forward.network)))
        self._losses = [HeadLoss(given).to(forward.device, dtype) for given in config.losses]
        self._row_masses: dict[int, Tensor] = {}
        self.prefixes = [prefix(head, setup.heads) for head in setup.heads]
        self.weights = np.array(config.loss_weights or [1.0] * len(self._losses))
        self.objectives = [loss.objective for loss in self._losses]
        self.is_builtin = all(loss.is_builtin for loss in self._losses)
        self.mass_is_rows = setup.equal_rows and all(
            loss.counts_rows(head) for loss, head in zip(self._losses, setup.heads, strict=True)
        )

    def masses(self, batch: Batch) -> Tensor:
        if self.mass_is_rows or not batch.rows:
            if batch.rows not in self._row_masses:
                full = np.full(len(self._losses), float(batch.rows))
                self._row_masses[batch.rows] = torch.as_tensor(full, device=self._forward.device)
            return self._row_masses[batch.rows]
        labels, weight = self._targets(batch)
        pairs = zip(self._losses, labels, strict=True)
        return torch.stack([loss.mass(label, weight) for loss, label in pairs])

    def evaluate(self, batch: Batch) -> StepOutput:
        return self.compare(self._forward(batch.ready().inputs), batch)

    def compare(self, returned: dict[str, Tensor], batch: Batch) -> StepOutput:
        outputs = [output_for(head, returned, batch.rows) for head in self._heads]
        labels, weight = self._targets(batch)
        triples = zip(self._losses, outputs, labels, strict=True)
        return StepOutput([loss.total(output, y, weight) for loss, output, y in triples], outputs)

    def loss(self, result: StepOutput, rows: int, overall: Tensor | None) -> Tensor:
        parts = []
        for index, (loss, total) in enumerate(zip(self._losses, result.totals, strict=True)):
            factor = float(self.weights[index])
            if loss.is_sum or overall is None:
                parts.append(total * (factor if loss.is_sum else factor / rows))
            else:
                parts.append(total * torch.where(overall[index] > 0, factor / overall[index], 0))
        return sum(parts[1:], parts[0])

    def _targets(self, batch: Batch) -> tuple[list[Tensor], Tensor | None]:
        weight = None if batch.weight is None else self._forward.unrounded(batch.weight)
        return [self._forward.unrounded(label) for label in batch.labels], weight


def output_for(head: Head, returned: dict[str, Tensor], rows: int) -> Tensor:
    """Find a head's output, also if training wraps it otherwise, as Inception does."""
    if head.key in returned:
        output = returned[head.key]
    elif head.key.isdigit() and int(head.key) < len(returned):
        output = list(returned.values())[int(head.key)]
    elif list(returned) == ["0"]:
        output = returned["0"]
    else:
        raise ConfigError(
            f"In training the model returns the outputs {list(returned)}, but not {head.key!r}, as "
            "it does otherwise. Give them the same names in both modes."
        )
    # It may have squeezed away the batch axis of a single row. Other axes may follow the padding.
    shape = head.shape or ()
    return (
        output
        if output.shape[:1] == (rows,) and output.ndim > len(shape) > 0
        else output.reshape(rows, *shape)
    )


class HeadLoss:
    """One label's loss. A batch's value is the sum of `total` divided by the sum of `mass`."""

    def __init__(self, given: Any) -> None:
        function = _resolve(given)
        self._reduction: str | None = None
        meaning: dict[str, Any] = {"family": "unknown"}
        if isinstance(function, nn.Module) and _is_torchs_own(function):
            function = copy.copy(function)  # It shares any parameters with those that train.
            self._reduction = vars(function)["reduction"]
            vars(function)["reduction"] = "none"
            for kind, known, advice in _MEANINGS:
                if isinstance(function, kind):
                    meaning = known | {"link_advice": advice}
        self._function: Any = function
        self.objective = Objective(
            name=repr(given) if isinstance(given, str) else _name(function),
            class_axis=0,
            ignored_label=function.ignore_index if meaning["family"] == "classes" else None,
            **meaning,
        )

    @property
    def is_sum(self) -> bool:
        """Whether it has `reduction="sum"`, with which the gradient is not divided by the mass."""
        return self._reduction == "sum"

    @property
    def is_builtin(self) -> bool:
        return self.objective.family != "unknown" and is_builtin(self._function)

    def to(self, device: torch.device, dtype: torch.dtype) -> "HeadLoss":
        packing.move_loose_tensors(self._function, device)
        if isinstance(self._function, nn.Module):
            self._function.to(device=device, dtype=dtype if self._reduction else None)
        return self

    def total(self, output: Tensor, label: Tensor, weight: Tensor | None) -> Tensor:
        label = self._as_index(label)
        values = self._function(output, label)
        if not isinstance(values, Tensor) or values.shape[:1] not in ((), (1,), label.shape[:1]):
            raise ConfigError(
                f"Loss {self.objective.name} must return a tensor with one number, or one for each "
                f"row, but returned {getattr(values, 'shape', type(values).__name__)}."
            )
        rows = len(label)
        if values.shape[:1] != (rows,):
            if weight is not None and rows > 1:
                raise ConfigError(
                    f"weightCol needs a loss for each row, as does classWeight, but "
                    f"{self.objective.name} returns one number for the batch. Return a value per "
                    "row, as with reduction='none'."
                )
            values = values.mean().expand(rows)
        if values.ndim > 1:
            values = values.reshape(rows, -1)
            adds_up = self._counts_labels(label) or self._reduction in ("sum", "batchmean")
            values = values.sum(1) if adds_up else values.mean(1)
        return (values if weight is None else values * weight).sum()

    def mass(self, label: Tensor, weight: Tensor | None) -> Tensor:
        """Return how much these rows count, given torch's class weights and `ignore_index`."""
        label = self._as_index(label)
        if self._counts_labels(label) and not self.is_sum:
            counted = label != self._function.ignore_index
            if self._function.weight is not None:
                counted = self._function.weight[label * counted] * counted
            mass = counted.reshape(len(label), -1).sum(1)
        else:
            mass = torch.ones(len(label), device=label.device)
        if getattr(self._function, "divides_by_rows", False):  # As Horovod's weighted mean does.
            weight = None
        return (mass if weight is None else mass * weight).sum(dtype=torch.float64)

    def counts_rows(self, head: Head) -> bool:
        """Whether `mass` is just the number of rows, if none is weighted or ignored."""
        if self.objective.family != "classes":
            return True
        return self._function.weight is None and len(head.shape or ()) == 1

    def _counts_labels(self, label: Tensor) -> bool:
        return self.objective.family == "classes" and not label.is_floating_point()

    def _as_index(self, label: Tensor) -> Tensor:
        """Turn a one-hot label into an index for `NLLLoss`, which takes no other."""
        one_hot = self.objective.link == "log_probabilities" and label.is_floating_point()
        return label.argmax(1) if one_hot else label


def _resolve(given: Any) -> Any:
    if given is None:
        raise ConfigError(
            f"loss is required. {suggest('', _NAMED)} Or give a module, a function or "
            "'model', or set trainStep."
        )
    if isinstance(given, str):
        if given not in _NAMED:
            raise ConfigError(f"Unknown loss {given!r}. {suggest(given, [*_NAMED, 'model'])}")
        return _NAMED[given][0]()
    if not callable(given):
        raise ConfigError(f"loss must be a name, a module or a function, not {given!r}.")
    return next((module() for module, function in _NAMED.values() if given is function), given)


def _is_torchs_own(loss: nn.Module) -> bool:
    return type(loss).forward.__module__ == nn.MSELoss.__module__


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def loss_parameters(losses: Sequence[Any]) -> dict[str, nn.Parameter]:
    """Return the loss modules' trainable parameters, under their names on the network."""
    pairs = _modules(losses).named_parameters()
    return {f"loss_{name}".replace(".", "_"): each for name, each in pairs if each.requires_grad}


def refuse_model_parameters(losses: Sequence[Any], model: Any) -> None:
    if isinstance(model, nn.Module) and {*loss_parameters(losses).values()} & {*model.parameters()}:
        raise ConfigError(
            "The loss holds parameters of model, but fit trains a copy of that. Use trainStep, "
            "which is given the copy."
        )


def attach_loss_parameters(network: nn.Module, config: TrainConfig) -> Callable[[], None]:
    """Put them on the network, to be summed, updated and saved as its own.

    Returns the function that takes them off.
    """
    half_precision.widen(_modules(config.losses))
    parameters = loss_parameters(config.losses)
    if parameters and (config.parallelism.splits_weights or is_captured(network)):
        raise WrongResult(
            "A loss module's parameters cannot be trained with a network that is split among "
            "workers, scripted or exported. Freeze them, or make them part of the model."
        )
    for name, parameter in parameters.items():  # As a layer, a Sequential would call the loss.
        network.register_parameter(name, parameter)

    def detach() -> None:
        for name in parameters:
            delattr(network, name)

    return detach


def _modules(losses: Sequence[Any]) -> nn.Module:
    return nn.ModuleList(each for each in losses if isinstance(each, nn.Module))
