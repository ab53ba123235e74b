"""The training loop."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from spark_dl_ml._core.building import derive_seed, seed_python
from spark_dl_ml._core.epochs import STEPS_PER_LOOK, check_finite, plateau_loss
from spark_dl_ml._core.framework import Course, Files, Learner, Record, Saved
from spark_dl_ml._core.parallelism import Parallelism
from spark_dl_ml._data.feed import Batch
from spark_dl_ml._torch import graphs, state, transfer
from spark_dl_ml._torch.buffers import hold_frozen_statistics, unify_buffers
from spark_dl_ml._torch.callback import TrainingState
from spark_dl_ml._torch.forward import Forward
from spark_dl_ml._torch.group import Group
from spark_dl_ml._torch.replayed_step import ReplayedStep
from spark_dl_ml._torch.scores import Scores
from spark_dl_ml._torch.step import Step
from spark_dl_ml._torch.stock import is_stock
from spark_dl_ml._torch.trainee import Trainee

_IDLE_HINT = (
    "The GPU mostly waits for Python. If your network and loss keep no state in Python and never "
    "branch on a tensor's value, compile='cuda_graph' is likely to be much faster."
)


class TorchLearner(Learner):
    def __init__(self, group: Group, files: Files, course: Course) -> None:
        self._group, self._course, self._recipe = group, course, course.recipe
        recipe = course.recipe
        recipe.check_device(group.on_gpu)
        self._trainee = trainee = Trainee(group, files, course)
        self._network, self._replicas = trainee.network, trainee.strategy.replicas
        self.replica, self.is_sharded = self._replicas.rank, trainee.is_sharded
        inductor = recipe.compile == "inductor"
        forward = Forward(trainee.network, recipe.precision, inductor, group.device)
        self._scores = Scores(course, forward, self._replicas)
        self._state = TrainingState(trainee.network, trainee.optimizer, group.rank, [])
        self._step: Step | None = None
        self._epoch = self._steps = self._rows = 0
        self._unfinished: dict[str, Any] | None = None  # The epoch that a checkpoint left.
        fast, plain = group.on_gpu and recipe.gpu_fast_paths, recipe.parallelism == Parallelism()
        self._picks_graphs = fast and plain and recipe.compile == "auto"
        if fast:
            self.accelerator = transfer.accelerator(group.device.index)

    def communication_seconds(self) -> float:
        return self._group.stopwatch.read()

    def from_first_rank(self, value: float) -> float:
        shared = torch.tensor(value)
        self._group.broadcast(shared)
        return shared.item()

    def begin(self, history: list[Record], saved: Saved | None) -> None:
        seed_python(self._seed(epoch=0))
        hold_frozen_statistics(self._network.train())
        self._call("onTrainBegin", history)
        if saved:
            self._unfinished = saved.own and saved.own["epoch"]
            steps = len(history) * self._recipe.steps_per_epoch(self._course.rows)
            self._trainee.restore(saved, steps + (self._unfinished or {"steps": 0})["steps"])

    def save(self, within_epoch: bool) -> Any:
        if not within_epoch:
            return self._trainee.save()
        self._look_at_loss()
        epoch = {
            "steps": self._steps,
            "rows": self._rows,
            "scores": self._scores.save(),
            "random": state.save_random(self._group.device),
        }
        return self._trainee.save() | {"epoch": epoch}

    def train(
        self, epoch: int, batches: Iterator[Batch], after_step: Callable[[int], None]
    ) -> dict[str, float]:
        self._begin_epoch(epoch)
        # Callbacks may have changed the network.
        if (
            self._step is None
            or self._recipe.callbacks
            or graphs.outdated_by_seeding(self._network)
        ):
            self._step = None  # Its memory is free for the new one.
            self._step = self._make_step()
        watches = self._picks_graphs and type(self._step) is Step and not self.hint
        watch, scheduler = graphs.IdleWatch() if watches else None, self._trainee.scheduler
        for step, batch in enumerate(batches, start=self._steps + 1):
            self._step(batch)
            if watch and step % STEPS_PER_LOOK == 0:
                watch.look(STEPS_PER_LOOK)
            if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()
            self._steps, self._rows = step, self._rows + batch.rows
            if step == 1 or step % STEPS_PER_LOOK == 0:
                self._look_at_loss()
            after_step(step)
        self._look_at_loss()
        unify_buffers(self._network, self._replicas, self._rows / self._course.rows)
        if self._recipe.compile == "inductor":
            self.compiled_as = "inductor"
        elif isinstance(self._step, ReplayedStep) and self._step.replayed:
            self.compiled_as = "cuda_graph"
        else:
            self.compiled_as = "off"
        if watch and watch.mostly_idle:
            self.hint = _IDLE_HINT
        return self._scores.finish()

    def _begin_epoch(self, epoch: int) -> None:
        self._seed(epoch)
        self._epoch, self._steps, self._rows = epoch, 0, 0
        if left := self._unfinished:
            self._steps, self._rows, self._unfinished = left["steps"], left["rows"], None
            self._scores.restore(left["scores"])
            state.restore_random(left["random"], self._group.device)

    def _make_step(self) -> Step:
        replays = self._recipe.compile == "cuda_graph" or (
            self._picks_graphs and is_stock(self._network) and self._scores.losses_are_stock
        )
        return (ReplayedStep if replays else Step)(self._trainee, self._scores, self._course)

    def _look_at_loss(self) -> None:
        check_finite(self._scores.settle(), self._epoch, self._steps)
        self.running_loss = self._scores.losses()["loss"]

    @torch.no_grad()
    def validate(self, batches: Iterator[Batch]) -> dict[str, float]:
        assert self._step is not None
        modes = [(module, module.training) for module in self._network.modules()]
        self._network.eval()
        for step, batch in enumerate(batches, start=1):
            self._step.validate(batch)
            if step % STEPS_PER_LOOK == 0:
                self._scores.settle()
        for module, training in modes:  # A callback may have put single layers in eval mode.
            module.training = training
        return self._scores.finish()

    def end_epoch(self, history: list[Record]) -> bool:
        if isinstance(self._trainee.scheduler, ReduceLROnPlateau):
            self._trainee.scheduler.step(plateau_loss(history[-1]))
        self._call("onEpochEnd", history)
        return bool(self._recipe.callbacks) and any(self._group.gather(self._state._stop_requested))

    def keep_weights(self) -> None:
        self._trainee.keep_weights()

    def restore_weights(self) -> None:
        self._trainee.restore_weights()

    def end(self, history: list[Record]) -> None:
        self._call("onTrainEnd", history)

    def pack(self) -> Files:
        self._step = None
        return self._trainee.pack()

    def _call(self, event: str, history: list[Record]) -> None:
        self._state.history = history
        for callback in self._recipe.callbacks:
            getattr(callback, event)(self._state)

    def _seed(self, epoch: int) -> int:
        """Replicas draw different dropout masks, and an epoch's do not depend on the one before."""
        seed = derive_seed(self._recipe.seed, self.replica, epoch)
        torch.manual_seed(seed)
        return seed
