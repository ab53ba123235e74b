"""The criterion of `trainStep` and of `loss="model"`: the user's code gets the whole batch."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from spark_dl_ml._data.collator import Batch, as_given_to_a_step
from spark_dl_ml._errors import ConfigError, WrongResult, outline
from spark_dl_ml._network.hugging_face import MADE_LABELS
from spark_dl_ml._torch import packing, process
from spark_dl_ml._torch.forward import Forward, by_key, forward_parameters
from spark_dl_ml._torch.training.criterion import Criterion, LabelLosses, StepOutput, output_for
from spark_dl_ml._torch.training.inspection import leaves
from spark_dl_ml._torch.training.metrics import as_number, total_of
from spark_dl_ml._train.objectives import Objective
from spark_dl_ml._train.trainer import BOOKKEEPING, TrainSetup


@dataclass(frozen=True, kw_only=True)
class StepTraits:
    """What the dry run has seen the user's code do."""

    calls_gather: bool = False
    applies_weight: bool = False
    """Whether the loss that it returns has the rows' weights in it."""
    divides_by_weight: bool = False
    """Whether its mean is over the sum of the weights, and not over the rows."""
    is_by_row: bool = False
    """Whether it returns a loss for each row, which it may squeeze where there is one row."""
    is_cross_entropy: bool = False
    """Whether its mean is over the targets of one cross-entropy."""
    splits_by_length: bool = False
    """Whether its rows are padded texts that do not interact."""
    takes_channels_last: bool = False
    """Whether it has convolutions, and runs with their channels last in memory."""
    strategy_plan: Any = None
    """What the strategy's `plan` has returned, such as a pipeline's cuts."""


@dataclass(frozen=True)
class _Returned:
    loss: Tensor
    count: Any
    """What the step has said that its mean is over, if anything."""
    figures: dict[str, Tensor]
    cross_entropy: "_CrossEntropy | None"


class UserStep(Criterion):
    def __init__(self, setup: TrainSetup, forward: Forward) -> None:
        self._setup, self._forward = setup, forward
        self._traits: StepTraits = setup.traits or StepTraits()
        self._step = setup.config.step
        self._name = "trainStep" if callable(self._step) else "With loss 'model', the model"
        packing.move_loose_tensors(self._step, forward.device)
        self.prefixes, self.weights = [""], np.ones(1)
        self.objectives = [Objective(name="trainStep", family="unknown")] * len(setup.heads)
        if setup.config.metrics and not setup.heads:
            raise WrongResult(
                "metrics compare the model's output with a label, but there is no such pair. "
                "Return the figures from trainStep, in a dict beside 'loss'."
            )

    def masses(self, batch: Batch) -> None:
        return None

    def evaluate(self, batch: Batch) -> StepOutput:
        batch = self._forward.tensors(batch)
        weight, traits, rows = batch.weight, self._traits, batch.rows
        outputs: list[Any] = []
        with ExitStack() as hooks:
            if self._setup.config.metrics:
                network = self._forward.network
                hooks.enter_context(network.register_forward_hook(lambda *a: outputs.append(a[-1])))
            returned = self._call(batch, watch=traits.is_cross_entropy)
        loss, count = returned.loss, returned.count
        may_be_empty = count is not None or traits.divides_by_weight
        figures = {
            name: (mean, rows if count is None else count)
            for name, mean in returned.figures.items()
        }
        # A cross-entropy over gathered rows would count each row once on every rank.
        call = returned.cross_entropy
        if count is None and call and (call.targets == rows or not traits.calls_gather):
            count, may_be_empty = call.count, may_be_empty or call.is_weighted
        if loss.ndim and not traits.divides_by_weight:  # We take the mean over the rows.
            by_row = loss.reshape(rows, -1).mean(1)
            if weight is not None and not traits.applies_weight:
                by_row = by_row * weight
            total, mass = by_row.sum(), self._number(rows if weight is None else weight.sum())
        else:  # The step has taken a mean, which we turn back into a total.
            usual = weight.sum() if weight is not None and traits.divides_by_weight else rows
            mass = self._number(usual if count is None else count)
            total = total_of(loss.mean(), mass)
        return StepOutput([total], self._for_metrics(outputs, rows), mass, figures, may_be_empty)

    def loss(self, result: StepOutput, rows: int, overall: Tensor | None) -> Tensor:
        return result.totals[0] * (1 / rows)  # The step corrects this once the mass is known.

    def find_traits(self, batch: Batch) -> StepTraits:
        """Try the user's code on a batch of tensors, to see what its loss is a mean over."""
        with torch.no_grad():
            seen = self._call(batch, watch=True)
        traits = StepTraits(
            is_by_row=bool(seen.loss.ndim), is_cross_entropy=bool(seen.cross_entropy)
        )
        if batch.weight is None:
            return traits

        def loss_with(value: float) -> tuple[Tensor, Tensor]:
            weight: Any = torch.full_like(torch.as_tensor(batch.weight), value, requires_grad=True)
            with process.seeded(0):
                return self._call(replace(batch, weight=weight)).loss, weight

        (loss, weight), (doubled, _) = loss_with(1), loss_with(2)
        applies = weight in leaves([loss]) or not torch.allclose(loss, doubled, equal_nan=True)
        if not applies and not loss.ndim:
            raise WrongResult(
                f"{self._name} returns one number for the batch, and leaves out the rows' weights, "
                "so weightCol or classWeight would do nothing. Write a trainStep that returns a "
                "loss for each row, or that uses the weight, which is last in its batch."
            )
        divides = applies and torch.allclose(loss, doubled, rtol=0.01)
        return replace(traits, applies_weight=applies, divides_by_weight=divides)

    def _call(self, batch: Batch, watch: bool = False) -> _Returned:
        """Run the user's code on a batch of tensors. To `watch` for cross-entropies takes time."""
        setup, seen = self._setup, _CrossEntropyWatcher()
        with self._forward.precision(), seen if watch else nullcontext():
            if callable(self._step):
                given = as_given_to_a_step(batch.arrays, setup.batch_keys)
                returned = self._step(self._forward.module, given)
            else:
                returned = _call_for_loss(self._forward, batch, setup)
        figures = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        loss, count = figures.pop("loss", None), figures.pop("count", None)
        is_loss = isinstance(loss, Tensor) and loss.is_floating_point()
        cross_entropy = seen.source_of(loss, may_be_derived=self._step == "model")
        if is_loss and self._traits.is_by_row and batch.rows == 1:
            loss = loss.reshape(1, -1)
        elif is_loss and loss.numel() == 1 and (batch.rows > 1 or count is not None):
            loss = loss.reshape(())
        shapes = [()] if count is not None else [(), (batch.rows,)]
        numbers = [*figures.values(), *([] if count is None else [count])]
        if not is_loss or loss.shape[:1] not in shapes or not all(map(_is_number, numbers)):
            raise WrongResult(
                f"For {batch.rows} rows, {self._name} returned {outline(returned)}. It must return "
                "the mean loss as a tensor, a loss for each row, or a dict with 'loss' and other "
                "single numbers."
            )
        if taken := figures.keys() & BOOKKEEPING:
            raise WrongResult(
                f"{self._name} returned {min(taken)!r}, which history has. Rename it."
            )
        figures = {str(name): self._number(value) for name, value in figures.items()}
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        return _Returned(loss, count, figures, cross_entropy)

    def _number(self, value: Any) -> Tensor:
        return as_number(value, self._forward.device)

    def _for_metrics(self, outputs: list[Any], rows: int) -> list[Tensor]:
        if not self._setup.config.metrics:
            return []
        if len(outputs) != 1:
            raise ConfigError(
                f"metrics measure the model's output, but trainStep calls the model "
                f"{len(outputs)} times. Return the figures from it, in a dict beside 'loss'."
            )
        (output,) = outputs
        if self._step == "model" and type(output) is tuple:  # With labels, the loss comes first.
            output = output[1:]
        return [output_for(head, by_key(output), rows) for head in self._setup.heads]


def criterion_of(setup: TrainSetup, forward: Forward) -> Criterion:
    return (LabelLosses if setup.config.step is None else UserStep)(setup, forward)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)


def _call_for_loss(forward: Forward, batch: Batch, setup: TrainSetup) -> Tensor:
    """Call the network with a batch of tensors. Returns its mean loss."""
    inputs, labels = batch.inputs, dict(zip(setup.label_names, batch.labels, strict=True))
    by_keyword, by_place = (inputs, []) if isinstance(inputs, dict) else ({}, list(inputs))
    parameters = {each.name: each.kind for each in forward_parameters(forward.network)}
    takes_labels = MADE_LABELS in parameters or inspect.Parameter.VAR_KEYWORD in parameters.values()
    if len(labels) == 1 and takes_labels and not labels.keys() <= parameters.keys():
        labels = {MADE_LABELS: batch.labels[0]}
    elif by_place and not labels.keys() <= parameters.keys():
        by_place, labels = by_place + batch.labels, {}
    returned = forward.module(*by_place, **by_keyword, **labels)
    loss = (
        returned[0] if isinstance(returned, tuple) and not hasattr(returned, "loss") else returned
    )
    loss = loss.get("loss") if isinstance(loss, Mapping) else getattr(loss, "loss", loss)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise WrongResult(
            f"With loss 'model', the model must return its mean loss: alone, first in a tuple, or "
            f"as 'loss'. Given the labels {list(setup.label_names)}, it returned "
            f"{outline(returned)}. Set labelCol, or have preprocess make labels."
        )
    return loss


@dataclass(frozen=True)
class _CrossEntropy:
    result: Tensor
    count: Tensor | None
    """The targets that are not ignored, or the sum of their classes' weights. None if soft."""
    targets: int
    is_mean: bool
    is_weighted: bool


class _CrossEntropyWatcher(TorchFunctionMode):
    """Notes the calls of cross-entropy in a block, to learn what a mean loss is a mean over."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[_CrossEntropy] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (functional.cross_entropy, functional.nll_loss):
            self._calls.append(_describe(result, *args, **(kwargs or {})))
        return result

    def source_of(self, loss: Tensor, may_be_derived: bool) -> _CrossEntropy | None:
        """Return the only call, if `loss` is its mean or, where allowed, made from it."""
        if len(self._calls) != 1 or (call := self._calls[0]).count is None:
            return None
        return call if may_be_derived or (call.is_mean and call.result is loss) else None


def _describe(
    result: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> _CrossEntropy:
    is_mean, count = reduction == "mean", None
    if not target.is_floating_point():
        counts = target != ignore_index
        weighed = (
            weight[target.long() * counts] * counts if is_mean and weight is not None else counts
        )
        count = weighed.detach().sum()
    return _CrossEntropy(result, count, target.numel(), is_mean, is_mean and weight is not None)
