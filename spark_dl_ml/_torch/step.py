"""One optimizer step: the backward pass, the sum over ranks, and the update."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn, optim

from spark_dl_ml._core.recipe import Recipe
from spark_dl_ml._data.feed import Batch
from spark_dl_ml._torch.buffers import single_row
from spark_dl_ml._torch.gradients import GradientSum
from spark_dl_ml._torch.group import Group
from spark_dl_ml._torch.optimizers import takes_sparse_gradients
from spark_dl_ml._torch.scores import Outcome, Scores


class Step:
    """It holds for as long as the same parameters are trainable."""

    def __init__(
        self,
        network: nn.Module,
        optimizer: optim.Optimizer,
        scaler: torch.GradScaler,
        scores: Scores,
        group: Group,
        recipe: Recipe,
    ) -> None:
        self._network, self._optimizer, self._scaler = network, optimizer, scaler
        self._scores, self._group, self._recipe = scores, group, recipe
        self._parameters = list(network.parameters())
        self._gradients = GradientSum(network, group, takes_sparse_gradients(optimizer))

    def __call__(self, batch: Batch) -> None:
        masses = self._scores.masses(batch)
        outcomes = self._backward(batch, self._scores.overall(masses))
        self._scores.record(batch, outcomes, masses)
        self._gradients()
        self._update()
        self._forget_gradients()

    def _backward(
        self, batch: Batch, overall: Tensor | None, overlap: bool = True
    ) -> list[Outcome]:
        outcomes, parts = [], batch.split(self._recipe.accumulation_steps)
        for part in parts:
            with single_row(self._network) if part.rows == 1 else nullcontext():
                outcome = self._scores.evaluate(part)
            loss = self._scores.loss(outcome, batch.total_rows, overall)
            if loss.requires_grad:
                last = overlap and part is parts[-1]
                with self._gradients.overlapping() if last else nullcontext():
                    self._scaler.scale(loss).backward()
            outcomes.append(outcome.detach())
        return outcomes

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
