"""A step whose micro-batches pass from rank to rank, on torch's one-forward-one-backward schedule.

All ranks have the batch's rows, and only the last one computes a loss. To the tracker the others
are ranks without rows.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._torch import gathering
from spark_dl_ml._torch.forward import float_type
from spark_dl_ml._torch.rollback import rolled_back
from spark_dl_ml._torch.training.buffers import allowing_single_row
from spark_dl_ml._torch.training.criterion import StepOutput
from spark_dl_ml._torch.training.group import Group
from spark_dl_ml._torch.training.loss_tracker import TorchLossTracker
from spark_dl_ml._torch.training.model_state import ModelState
from spark_dl_ml._torch.training.step import Step
from spark_dl_ml._torch.training.strategies.pipeline import Pipelined
from spark_dl_ml._train.trainer import TrainSetup

_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_HEADER = 16


def size_for(tensor: Tensor) -> int:
    return _HEADER + tensor.numel()


def seal(tensor: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """Return so many values: the tensor's type and shape, its own, and zeros."""
    if size_for(tensor) > size:
        raise ConfigError(
            f"A block's input has grown to {list(tensor.shape)} though the batch has not, which "
            "strategy 'pipeline' cannot foresee. Use strategy 'fsdp'."
        )
    header = [_TYPES.index(tensor.dtype), tensor.ndim, *tensor.shape]
    values = tensor.flatten().to(dtype)
    before = values.new_tensor(header + [0] * (_HEADER - len(header)))
    return torch.cat([before, values, values.new_zeros(size - size_for(tensor))])


def content(sealed: Tensor) -> Tensor:
    kind, ndim, *lengths = sealed[:_HEADER].long().tolist()
    shape = lengths[:ndim]
    return sealed[_HEADER : _HEADER + prod(shape)].view(shape).to(_TYPES[kind])


class PipelinedStep(Step):
    def __init__(
        self, model_state: ModelState, tracker: TorchLossTracker, setup: TrainSetup
    ) -> None:
        super().__init__(model_state, tracker, setup)
        self._pipeline = cast(Pipelined, self._strategy)
        self._stage = self._pipeline.stage
        self._dtype = torch.float64 if float_type(self._network) == "float64" else torch.float32
        self._slots = max(self._config.accumulation_steps, self._group.world)  # torch's minimum.
        self._sizes = torch.ones(self._group.world, dtype=torch.int64)  # What each rank sends.
        self._measured = list[list[int]]()
        self._module = _Turns()
        self._schedule: Schedule1F1B | None = None

    def _masses(self, batch: Batch) -> Tensor | None:
        masses = super()._masses(batch)
        return masses if masses is None else masses * self._stage.is_last

    def _evaluate(self, batch: Batch) -> list[StepOutput]:
        results = [self._relay(part, seed) for part, seed in self._seeded_parts(batch)]
        return results if self._stage.is_last else []

    def _backward(
        self, batch: Batch, overall: Tensor | None, overlap: bool = True
    ) -> list[StepOutput]:
        self._pipeline.before_step()
        results, parts = list[StepOutput](), self._seeded_parts(batch)
        schedule = self._schedule_for(parts[-1][0])

        def turn(part: Batch, seed: int, sealed: Tensor) -> Tensor:
            passed = self._run(part, sealed, seed)
            if not self._stage.is_last:
                return seal(passed, len(self._module.idle), self._dtype)
            loss = self._tracker.loss(passed, batch.total_rows, overall)
            results.append(passed.detach())
            return self._module.idle if self._is_left_out(passed) else loss.to(self._dtype).view(1)

        self._module.turns = (partial(turn, *each) for each in parts)
        places = torch.zeros(self._slots, dtype=self._dtype, device=self._group.device)
        try:
            schedule.step(*[places] * (self._group.rank == 0), target=places)
        except RuntimeError as error:  # torch wraps an error of ours or the user's.
            raise error.__cause__ or error from None
        counted = sum(not self._is_left_out(each) for each in results)
        if self._criterion.needs_lockstep and not self._group.sum(torch.tensor(counted)):
            self._forget_gradients()
        return results

    def _is_left_out(self, result: StepOutput) -> bool:
        return self._criterion.needs_lockstep and self._is_empty(result)

    def _seeded_parts(self, batch: Batch) -> list[tuple[Batch, int]]:
        parts = batch.split(self._config.accumulation_steps)
        self._group.broadcast(seeds := torch.randint(1 << 31, (len(parts),)))
        return list(zip(parts, seeds.tolist(), strict=True))

    def _run(self, part: Batch, sealed: Tensor, seed: int) -> Any:
        received = content(sealed) if self._group.rank else None
        allowing = allowing_single_row(self._network) if part.rows == 1 else nullcontext()
        with allowing, gathering.running(Group(self._group.device)):
            return self._stage.run(partial(self._criterion.evaluate, part), received, seed)

    def _relay(self, part: Batch, seed: int) -> Any:
        """Run a micro-batch through the stages without gradients, whatever its sizes."""
        group, size = self._group, torch.zeros((), dtype=torch.int64)
        if group.rank:
            group.receive(size, group.rank - 1)
        sealed = torch.empty(int(size), dtype=self._dtype, device=group.device)
        passed = self._run(part, group.receive(sealed, group.rank - 1) if size else sealed, seed)
        if not self._stage.is_last:
            group.send(size.fill_(size_for(passed)), group.rank + 1)
            group.send(seal(passed, int(size), self._dtype), group.rank + 1)
        return passed

    def _schedule_for(self, largest: Batch) -> Schedule1F1B:
        """Make room for what a micro-batch sends, if it is larger than all before it."""
        lengths = [length for array in largest.arrays for length in array.shape]
        fits = any(all(map(int.__le__, lengths, known)) for known in self._measured)
        if self._schedule is None or not fits:
            with rolled_back(self._network), torch.no_grad():
                passed = self._relay(largest.map(lambda each: torch.as_tensor(each).clone()), 0)
            sizes = torch.zeros_like(self._sizes)
            sizes[self._group.rank] = 1 if self._stage.is_last else size_for(passed)
            self._sizes = self._sizes.maximum(self._group.sum(sizes))
            self._measured.append(lengths)
            self._schedule = self._make_schedule()
        return self._schedule

    def _make_schedule(self) -> Schedule1F1B:
        group, sizes = self._group, [1, *self._sizes.tolist()]
        taken, given = (
            torch.zeros(size, dtype=self._dtype, device=group.device)
            for size in sizes[group.rank : group.rank + 2]
        )
        self._module.idle = given
        examples: dict[str, Any] = {
            "input_args": taken.clone().requires_grad_(group.rank > 0),
            "output_args": given.clone().requires_grad_(),
        }
        if "input_grads" in inspect.signature(PipelineStage).parameters:  # Else it would try a run.
            examples |= {"input_grads": taken, "output_grads": given}
        stage = PipelineStage(self._module, group.rank, group.world, group.device, **examples)
        return Schedule1F1B(stage, self._slots, loss_fn=lambda loss, _: loss.sum())


class _Turns(nn.Module):
    """What torch takes for a stage. It has no parameters, so torch leaves our gradients alone."""

    turns: Iterator[Callable[[Tensor], Tensor]]
    idle: Tensor
    """What it passes on once the batch has no micro-batch left."""

    def forward(self, sealed: Tensor) -> Tensor:
        passed = turn(sealed) if (turn := next(self.turns, None)) else self.idle
        # torch wants a gradient for what was received, even if nothing depends on it.
        return passed + sealed[0] * sealed.new_zeros((), requires_grad=True)
