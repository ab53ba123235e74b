"""One optimizer step: the backward pass, the sum over ranks, and the update."""

from contextlib import ExitStack, nullcontext

from torch import Tensor

from spark_dl_ml._core.framework import TrainSetup
from spark_dl_ml._loader.collator import Batch
from spark_dl_ml._torch.buffers import allowing_single_row, discarding_statistics
from spark_dl_ml._torch.loss_tracker import StepOutput, TorchLossTracker
from spark_dl_ml._torch.model_state import ModelState


class Step:
    """Takes optimizer steps, for as long as the same parameters are trainable."""

    def __init__(
        self, model_state: ModelState, tracker: TorchLossTracker, setup: TrainSetup
    ) -> None:
        self._network, self._optimizer = model_state.network, model_state.optimizer
        self._scaler, self._strategy = model_state.scaler, model_state.strategy
        self._tracker, self._config, self._example = tracker, setup.config, setup.example
        self._group = model_state.strategy.replicas
        self._parameters = list(model_state.network.parameters())
        self._gradients = model_state.strategy.gradients(model_state.optimizer)

    def __call__(self, batch: Batch) -> None:
        masses = self._tracker.masses(batch)
        results = self._backward(batch, self._tracker.overall(masses))
        self._tracker.record(batch, results, masses)
        self._gradients()
        self._update()
        self._forget_gradients()

    def validate(self, batch: Batch) -> None:
        parts, dummies = self._split(batch)
        results = list(map(self._tracker.evaluate, parts + dummies))
        self._tracker.record(batch, results[: len(parts)], self._tracker.masses(batch))

    def _split(self, batch: Batch) -> tuple[list[Batch], list[Batch]]:
        """Return micro-batches, and dummy ones that only keep this rank in step with the others."""
        parts = batch.split(self._config.accumulation_steps)
        most = min(self._config.accumulation_steps, -(-batch.total_rows // self._group.world))
        return parts, [self._example] * (most - len(parts) if self._strategy.needs_lockstep else 0)

    def _backward(
        self, batch: Batch, overall: Tensor | None, overlap: bool = True
    ) -> list[StepOutput]:
        results, (parts, dummies) = [], self._split(batch)
        for index, part in enumerate(parts + dummies):
            counts = index < len(parts)
            with ExitStack() as stack:  # Around the backward pass too, which may recompute.
                stack.enter_context(
                    allowing_single_row(self._network) if part.rows == 1 else nullcontext()
                )
                stack.enter_context(
                    nullcontext() if counts else discarding_statistics(self._network)
                )
                result = self._tracker.evaluate(part)
                loss = self._tracker.loss(result, batch.total_rows, overall)
                if (factor := self._strategy.loss_factor * counts) != 1:
                    loss = loss * factor
                if loss.requires_grad:
                    if overlap and index == len(parts) - 1:
                        stack.enter_context(self._gradients.overlapping())
                    self._scaler.scale(loss).backward()
            results.append(result.detach())
        return results[: len(parts)]

    def _update(self) -> None:
        groups = self._optimizer.param_groups
        if all(parameter.grad is None for group in groups for parameter in group["params"]):
            return
        if self._config.max_grad_norm is not None:
            self._scaler.unscale_(self._optimizer)
            self._gradients.clip(self._config.max_grad_norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def _forget_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
