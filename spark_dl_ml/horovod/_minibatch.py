"""`train_minibatch_fn` as a `trainStep`.

The function runs its own backward pass, on a stand-in for the optimizer. The step then returns a
loss whose gradient is the one that the function left, so that it is averaged and applied as any.
"""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from spark_dl_ml._errors import WrongResult, outline
from spark_dl_ml._torch.gathering import running_step
from spark_dl_ml.horovod._torch_conventions import Loss, as_horovod_gives


@dataclass(frozen=True)
class Minibatch:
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
        earlier, optimizer = (
            [each.grad for each in parameters],
            _Optimizer(parameters, len(batch[0])),
        )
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
                f"trainStep must return (outputs, loss), but returned {outline(returned)}."
            )
        pairs = zip(parameters, gradients, strict=True)
        zeros = [((p - p.detach()) * g).sum() for p, g in pairs if g is not None]
        return sum(zeros, returned[-1].detach())

    def _as_lists(self, outputs: Any, labels: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
        outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        triples = zip(labels, outputs, self.losses, strict=False)
        return outputs, [
            as_horovod_gives(y, output, loss.label_shape) for y, output, loss in triples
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
            f"trainStep uses the optimizer's {name}, but it has only zero_grad, step, synchronize "
            "and skip_synchronize here. For more, write the loop and give it to spark_dl_ml.run."
        )
