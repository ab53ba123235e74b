"""One optimizer step: the backward pass, the sum over ranks, and the update."""

from contextlib import ExitStack, nullcontext

from torch import Tensor

from spark_dl_ml._core.framework import Course
from spark_dl_ml._data.feed import Batch
from spark_dl_ml._torch.buffers import leaving_no_trace, single_row
from spark_dl_ml._torch.scores import Outcome, Scores
from spark_dl_ml._torch.trainee import Trainee


class Step:
    """It holds for as long as the same parameters are trainable."""

    def __init__(self, trainee: Trainee, scores: Scores, course: Course) -> None:
        self._network, self._optimizer = trainee.network, trainee.optimizer
        self._scaler, self._strategy = trainee.scaler, trainee.strategy
        self._scores, self._recipe, self._example = scores, course.recipe, course.example
        self._group = trainee.strategy.replicas
        self._parameters = list(trainee.network.parameters())
        self._gradients = trainee.strategy.gradients(trainee.optimizer)

    def __call__(self, batch: Batch) -> None:
        masses = self._scores.masses(batch)
        outcomes = self._backward(batch, self._scores.overall(masses))
        self._scores.record(batch, outcomes, masses)
        self._gradients()
        self._update()
        self._forget_gradients()

    def validate(self, batch: Batch) -> None:
        parts, stand_ins = self._split(batch)
        outcomes = list(map(self._scores.evaluate, parts + stand_ins))
        self._scores.record(batch, outcomes[: len(parts)], self._scores.masses(batch))

    def _split(self, batch: Batch) -> tuple[list[Batch], list[Batch]]:
        """Micro-batches, and rows that count for nothing but keep this rank with the others."""
        parts = batch.split(self._recipe.accumulation_steps)
        most = min(self._recipe.accumulation_steps, -(-batch.total_rows // self._group.world))
        return parts, [self._example] * (most - len(parts) if self._strategy.in_unison else 0)

    def _backward(
        self, batch: Batch, overall: Tensor | None, overlap: bool = True
    ) -> list[Outcome]:
        outcomes, (parts, stand_ins) = [], self._split(batch)
        for index, part in enumerate(parts + stand_ins):
            counts = index < len(parts)
            with ExitStack() as stack:  # Around the backward pass too, which may recompute.
                stack.enter_context(single_row(self._network) if part.rows == 1 else nullcontext())
                stack.enter_context(nullcontext() if counts else leaving_no_trace(self._network))
                outcome = self._scores.evaluate(part)
                loss = self._scores.loss(outcome, batch.total_rows, overall)
                if (factor := self._strategy.loss_factor * counts) != 1:
                    loss = loss * factor
                if loss.requires_grad:
                    if overlap and index == len(parts) - 1:
                        stack.enter_context(self._gradients.overlapping())
                    self._scaler.scale(loss).backward()
            outcomes.append(outcome.detach())
        return outcomes[: len(parts)]

    def _update(self) -> None:
        groups = self._optimizer.param_groups
        if all(parameter.grad is None for group in groups for parameter in group["params"]):
            return
        if self._recipe.max_grad_norm is not None:
            self._scaler.unscale_(self._optimizer)
            self._gradients.clip(self._recipe.max_grad_norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def _forget_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
