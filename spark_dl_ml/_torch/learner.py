"""The training loop."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from spark_dl_ml._core.building import derive_seed, seed_python
from spark_dl_ml._core.framework import Course, Files, Learner, Record
from spark_dl_ml._core.training import STEPS_PER_LOOK, check_finite, plateau_loss
from spark_dl_ml._data.batches import Batch
from spark_dl_ml._torch import packing
from spark_dl_ml._torch.buffers import single_row, unify_buffers
from spark_dl_ml._torch.callback import TrainingState
from spark_dl_ml._torch.forward import Forward
from spark_dl_ml._torch.gradients import GradientSum
from spark_dl_ml._torch.group import Group
from spark_dl_ml._torch.optimizers import make_scheduler, takes_sparse_gradients
from spark_dl_ml._torch.scores import Scores


class TorchLearner(Learner):
    def __init__(self, group: Group, files: Files, course: Course) -> None:
        network, _ = packing.unpack(files)
        assert network is not None
        self._group, self._course, self._recipe = group, course, course.recipe
        self._network = network.to(group.device)
        self._scores = Scores(course, Forward(network), group)
        self._optimizer = self._recipe.optimizer.build(network)
        steps = self._recipe.steps(course.rows)
        self._scheduler = make_scheduler(self._recipe, self._optimizer, steps)
        self._state = TrainingState(network, self._optimizer, group.rank, [])

    def begin(self, history: list[Record]) -> None:
        self._seed(epoch=0)
        self._network.train()
        self._call("onTrainBegin", history)

    def train(self, epoch: int, batches: Iterator[Batch]) -> dict[str, float]:
        self._seed(epoch)
        # Made anew in each epoch, since a callback may have frozen or thawed layers.
        gradients = GradientSum(self._network, self._group, takes_sparse_gradients(self._optimizer))
        rows = step = 0
        for step, batch in enumerate(batches, start=1):
            self._step(batch, gradients)
            rows += batch.rows
            if step == 1 or step % STEPS_PER_LOOK == 0:
                self._look_at_loss(epoch, step)
        self._look_at_loss(epoch, step)
        unify_buffers(self._network, self._group, rows / self._course.rows)
        return self._scores.finish()

    def _step(self, batch: Batch, gradients: GradientSum) -> None:
        masses = self._scores.masses(batch)
        factors = self._scores.factors(batch, masses)
        totals = []
        for part in batch.split(self._recipe.accumulation_steps):
            with single_row(self._network) if part.rows == 1 else nullcontext():
                totals.append(self._scores.totals(part))
            first, *rest = (t * factor for t, factor in zip(totals[-1], factors, strict=True))
            loss = sum(rest, first)
            if loss.requires_grad and any(factors):
                loss.backward()
        self._scores.record(totals, masses)
        gradients()
        if self._recipe.max_grad_norm is not None:
            gradients.clip(self._recipe.max_grad_norm)
        self._optimizer.step()
        self._network.zero_grad()
        if self._scheduler is not None and not isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step()

    def _look_at_loss(self, epoch: int, step: int) -> None:
        check_finite(self._scores.settle(), epoch, step)
        self.running_loss = self._scores.losses()["loss"]

    @torch.no_grad()
    def validate(self, batches: Iterator[Batch]) -> dict[str, float]:
        modes = [(module, module.training) for module in self._network.modules()]
        self._network.eval()
        for step, batch in enumerate(batches, start=1):
            totals = [self._scores.totals(p) for p in batch.split(self._recipe.accumulation_steps)]
            self._scores.record(totals, self._scores.masses(batch))
            if step % STEPS_PER_LOOK == 0:
                self._scores.settle()
        for module, training in modes:  # A callback may have put single layers in eval mode.
            module.training = training
        return self._scores.finish()

    def end_epoch(self, history: list[Record]) -> bool:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(plateau_loss(history[-1]))
        self._call("onEpochEnd", history)
        return bool(self._recipe.callbacks) and any(self._group.gather(self._state._stop_requested))

    def snapshot(self) -> Any:
        return {
            name: value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
            for name, value in self._network.state_dict().items()
        }

    def restore(self, snapshot: Any) -> None:
        self._network.load_state_dict(snapshot)

    def end(self, history: list[Record]) -> None:
        self._call("onTrainEnd", history)

    def pack(self) -> Files:
        return packing.pack(self._network.eval(), {})

    def _call(self, event: str, history: list[Record]) -> None:
        self._state.history = history
        for callback in self._recipe.callbacks:
            getattr(callback, event)(self._state)

    def _seed(self, epoch: int) -> None:
        """Ranks draw different dropout masks, and an epoch's do not depend on the one before."""
        seed = derive_seed(self._recipe.seed, self._group.rank, epoch)
        torch.manual_seed(seed)
        seed_python(seed)
