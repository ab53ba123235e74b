"""A step whose micro-batches pass from rank to rank.

All ranks have the batch's rows, and only the last one computes a loss. To the tracker the others
are ranks without rows. `torch.distributed.pipelining` cannot serve: its stages and messages have
the shapes of one example, and each micro-batch here may have its own rows and padding.
"""

from collections import deque
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._torch import gathering
from spark_dl_ml._torch.training.buffers import allowing_single_row
from spark_dl_ml._torch.training.criterion import StepOutput
from spark_dl_ml._torch.training.group import Group
from spark_dl_ml._torch.training.step import Step

if TYPE_CHECKING:  # Only a fit that chooses this strategy should pay for its import.
    from spark_dl_ml._torch.training.strategies.pipeline import Pipelined


class PipelinedStep(Step):
    _strategy: "Pipelined"

    def _masses(self, batch: Batch) -> Tensor | None:
        masses = super()._masses(batch)
        return masses if masses is None else masses * self._strategy.stage.is_last

    def _evaluate(self, batch: Batch) -> list[StepOutput]:
        parts = self._seeded_parts(batch)
        outputs = [self._forward(part, seed, self._receive()) for part, seed in parts]
        return outputs if self._strategy.stage.is_last else []

    def _backward(
        self, batch: Batch, overall: Tensor | None, overlap: bool = True
    ) -> list[StepOutput]:
        """Alternate forward and backward passes, so that a rank holds few micro-batches at once.

        A message blocks until it is received, so two neighbours must exchange theirs in one order.
        That is why a rank takes its next input before it returns a gradient.
        """
        self._strategy.before_step()
        group, parts, results = self._group, self._seeded_parts(batch), list[StepOutput]()
        later_stages, unfinished = group.world - 1 - group.rank, deque[tuple[Any, Any]]()
        received = self._receive()
        for turn in range(len(parts) + later_stages):
            if turn < len(parts):
                unfinished.append((received, self._forward(*parts[turn], received)))
            finished, output = unfinished.popleft() if turn >= later_stages else (None, None)
            if isinstance(output, StepOutput):
                loss = self._criterion.loss(output, batch.total_rows, overall)
                if loss.requires_grad and not (self._may_communicate and self._is_empty(output)):
                    loss.backward()
                results.append(output.detach())
            elif output is not None:
                gradient = group.receive(group.rank + 1)
                if gradient is not None and output.requires_grad:
                    output.backward(gradient)
            if turn + 1 < len(parts):
                received = self._receive()
            if finished is not None:
                group.send(finished.grad, group.rank - 1)
        return results

    def _seeded_parts(self, batch: Batch) -> list[tuple[Batch, int]]:
        parts = batch.split(self._config.accumulation_steps)
        self._group.broadcast(seeds := torch.randint(1 << 31, (len(parts),)))
        return list(zip(parts, seeds.tolist(), strict=True))

    def _receive(self) -> Tensor | None:
        """Return what the stage before has made of the next micro-batch. The first has none."""
        received = self._group.receive(self._group.rank - 1) if self._group.rank else None
        return received if received is None else received.requires_grad_()

    def _forward(self, part: Batch, seed: int, received: Tensor | None) -> Any:
        """Run this stage, and send its output on. The last stage's is a `StepOutput`."""
        allowing = allowing_single_row(self._network) if part.rows == 1 else nullcontext()
        with allowing, gathering.running(Group(self._group.device)):
            step = partial(self._criterion.evaluate, part)
            output = self._strategy.stage.run(step, received, seed)
        if isinstance(output, Tensor):
            self._group.send(output, self._group.rank + 1)
        return output
