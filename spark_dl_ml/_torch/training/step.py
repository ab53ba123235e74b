"""One optimizer step: the backward pass, the sum over ranks, and the update."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._torch import channels_last, gathering
from spark_dl_ml._torch.forward import chosen_precision
from spark_dl_ml._torch.training import like_lengths
from spark_dl_ml._torch.training.buffers import allowing_single_row, discarding_statistics
from spark_dl_ml._torch.training.criterion import StepOutput
from spark_dl_ml._torch.training.half_precision import trained_in_half
from spark_dl_ml._torch.training.inspection import nodes
from spark_dl_ml._torch.training.loss_tracker import TorchLossTracker
from spark_dl_ml._torch.training.model_state import TrainedModel
from spark_dl_ml._train.trainer import TrainSetup


class Step:
    """Takes optimizer steps, for as long as the same parameters are trainable."""

    def __init__(
        self, model_state: TrainedModel, tracker: TorchLossTracker, setup: TrainSetup
    ) -> None:
        for name in trained_in_half(model_state.network):
            raise ConfigError(
                f"A callback thawed {name!r}, which is in half precision, too coarse to train. "
                "Convert model with float(), or freeze that weight in onTrainBegin instead."
            )
        self._network, self._optimizer = model_state.network, model_state.optimizer
        self._scaler, self._strategy = model_state.scaler, model_state.strategy
        self._tracker, self._config, self._example = tracker, setup.config, setup.example
        self._criterion = tracker.criterion
        # The user's loss may talk to other ranks. Then a rank without rows must call it too.
        self._may_communicate = callable(setup.config.step) or setup.traits.calls_gather
        self._group = model_state.strategy.replicas
        self._parameters = list(model_state.network.parameters())
        self._gradients = model_state.strategy.gradients(model_state.optimizer)
        self.compiled_as = "inductor" if setup.config.compile == "inductor" else "off"
        self._tokens_per_call = None
        if splits_by_length(setup) and not self._strategy.needs_lockstep:
            precision = chosen_precision(setup.config.precision, self._group.device)
            on_gpu = precision if self._group.on_gpu else None
            self._tokens_per_call = like_lengths.tokens_per_call(self._network, on_gpu)
        # Inductor chooses its own layouts, and a split network's dry run is of the whole one.
        converts = self._group.on_gpu and self._config.compile != "inductor"
        converts &= setup.traits.takes_channels_last and not self._strategy.needs_lockstep
        self._convolutions = channels_last.convolutions(self._network) if converts else []

    def __call__(self, batch: Batch) -> None:
        batch = self._ordered(batch)
        masses, overall = self._masses(batch), None
        if masses is not None and not self._criterion.mass_is_rows:
            overall = self._group.sum(masses.clone())
        with channels_last.training(self._convolutions):
            results = self._backward(batch, overall)
        self._gradients.add_up()
        recorded = self._tracker.record(batch, results, masses)
        if masses is None:  # The loss was divided by the rows, since its mass was not yet known.
            mass = self._group.sum(recorded.clone())[0]
            self._gradients.scale(torch.where(mass > 0, batch.total_rows / mass, 0))
        self._update()
        self._forget_gradients()

    def validate(self, batch: Batch) -> None:
        batch = self._ordered(batch)
        with channels_last.training(self._convolutions):
            self._tracker.record(batch, self._evaluate(batch), self._masses(batch))

    def _masses(self, batch: Batch) -> Tensor | None:
        return self._criterion.masses(batch)

    def _evaluate(self, batch: Batch) -> list[StepOutput]:
        (parts, dummies), results = self._split(batch), []
        for index, part in enumerate(parts + dummies):
            with gathering.running(self._group, index < len(parts)):
                results.append(self._criterion.evaluate(part))
        return results[: len(parts)]

    def _ordered(self, batch: Batch) -> Batch:
        return like_lengths.longest_first(batch) if self._tokens_per_call and batch.rows else batch

    def _split(self, batch: Batch) -> tuple[list[Batch], list[Batch]]:
        """Return micro-batches, and dummy ones that only keep this rank in step with the others."""
        parts, calls = batch.split(self._config.accumulation_steps), 0
        if tokens := self._tokens_per_call:
            parts = [each for part in parts for each in like_lengths.split(part, tokens)]
        if self._strategy.needs_lockstep:
            calls = min(self._config.accumulation_steps, -(-batch.total_rows // self._group.world))
        elif self._may_communicate:
            calls = 1
        return parts, [self._example] * (calls - len(parts))

    def _backward(
        self, batch: Batch, overall: Tensor | None, overlap: bool = True
    ) -> list[StepOutput]:
        """Run each micro-batch forward and backward. `overall` is as for `Criterion.loss`."""
        results, (parts, dummies) = [], self._split(batch)
        # The loss's own messages would cross those of the gradients.
        overlap = overlap and not self._may_communicate
        for index, part in enumerate(parts + dummies):
            self._strategy.has_real_rows = is_real = index < len(parts)
            with ExitStack() as stack:  # Around the backward pass too, which may recompute.
                if part.rows == 1:
                    stack.enter_context(allowing_single_row(self._network))
                if not is_real:
                    stack.enter_context(discarding_statistics(self._network))
                if self._may_communicate:
                    running = stack.enter_context(gathering.running(self._group, is_real))
                result = self._criterion.evaluate(part)
                loss = self._criterion.loss(result, batch.total_rows, overall)
                if (factor := self._strategy.loss_factor * is_real) != 1:
                    loss = loss * factor
                # A loss that counts for nothing must still answer the other ranks' `gather`.
                if self._may_communicate and not self._strategy.needs_lockstep:
                    if not is_real:
                        stack.enter_context(_discarding_gradients(self._parameters))
                    elif loss.requires_grad and self._is_empty(result):
                        loss = _zero_through(running.gathered, loss)
                if loss.requires_grad:
                    if overlap and index == len(parts) - 1:
                        stack.enter_context(self._gradients.overlapping())
                    self._scaler.scale(loss).backward()
            results.append(result.detach())
        return results[: len(parts)]

    def _is_empty(self, result: StepOutput) -> bool:
        """Whether the user's mean is over nothing. Its gradient is then NaN, even times 0."""
        return result.may_be_empty and self._config.compile != "cuda_graph" and not result.mass

    def _update(self) -> None:
        groups = self._optimizer.param_groups
        has_none = all(parameter.grad is None for group in groups for parameter in group["params"])
        if has_none and not self._strategy.needs_lockstep:  # Else the others may wait in `clip`.
            return
        if self._config.max_grad_norm is not None:
            self._scaler.unscale_(self._optimizer)
            self._gradients.clip(self._config.max_grad_norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def _forget_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None


def splits_by_length(setup: TrainSetup) -> bool:
    """Whether a step's texts go in groups of like length. What is compiled wants few shapes."""
    return setup.traits.splits_by_length and setup.config.compile in ("auto", "off")


def _zero_through(gathered: list[Tensor], loss: Tensor) -> Tensor:
    """Return a loss of 0, by which this rank's rows still get the other ranks' gradients."""
    reached = nodes(loss)
    zeros = ((each * 0).sum() for each in gathered if each.grad_fn in reached)
    return sum(zeros, loss.new_zeros(()))


@contextmanager
def _discarding_gradients(parameters: list[nn.Parameter]) -> Iterator[None]:
    before = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    yield
    for parameter, gradient in zip(parameters, before, strict=True):
        parameter.grad = gradient
