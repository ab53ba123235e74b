"""The training loop."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from spark_dl_ml._core.building import derive_seed, seed_python
from spark_dl_ml._core.epochs import STEPS_PER_LOOK, check_finite, plateau_loss
from spark_dl_ml._core.framework import Course, Files, Learner, Record, Saved
from spark_dl_ml._data.feed import Batch
from spark_dl_ml._torch import graphs, packing, state, transfer
from spark_dl_ml._torch.buffers import unify_buffers
from spark_dl_ml._torch.callback import TrainingState
from spark_dl_ml._torch.forward import Forward
from spark_dl_ml._torch.group import Group
from spark_dl_ml._torch.optimizers import make_scheduler
from spark_dl_ml._torch.replayed_step import ReplayedStep
from spark_dl_ml._torch.scores import Scores
from spark_dl_ml._torch.step import Step
from spark_dl_ml._torch.stock import is_stock

_IDLE_HINT = (
    "The GPU mostly waits for Python. If your network and loss keep no state in Python and never "
    "branch on a tensor's value, compile='cuda_graph' is likely to be much faster."
)


class TorchLearner(Learner):
    def __init__(self, group: Group, files: Files, course: Course) -> None:
        network, _ = packing.unpack(files)
        assert network is not None
        self._group, self._course, self._recipe = group, course, course.recipe
        self._network = network.to(group.device)
        recipe = course.recipe
        recipe.check_device(group.on_gpu)
        forward = Forward(network, recipe.precision, inductor=recipe.compile == "inductor")
        self._scores = Scores(course, forward, group)
        self._optimizer = recipe.optimizer.build(network)
        self._scheduler = make_scheduler(recipe, self._optimizer, recipe.steps(course.rows))
        self._scaler = torch.GradScaler(group.device.type, enabled=recipe.precision == "fp16")
        # This starts the scaler, also on a rank that will have no loss to scale.
        self._scaler.scale(torch.zeros((), device=group.device))
        self._state = TrainingState(network, self._optimizer, group.rank, [])
        self._step: Step | None = None
        self.replica = group.rank
        self._epoch = self._steps = self._rows = 0
        self._best: dict[str, Any] | None = None
        self._unfinished: dict[str, Any] | None = None  # The epoch that a checkpoint left.
        self._picks_graphs = group.on_gpu and recipe.gpu_fast_paths and recipe.compile == "auto"
        if group.on_gpu and recipe.gpu_fast_paths:
            self.accelerator = transfer.accelerator(group.device.index)

    def communication_seconds(self) -> float:
        return self._group.stopwatch.read()

    def from_first_rank(self, value: float) -> float:
        shared = torch.tensor(value, device=self._group.device)
        self._group.broadcast(shared)
        return shared.item()

    def begin(self, history: list[Record], saved: Saved | None) -> None:
        seed_python(self._seed(epoch=0))
        self._network.train()
        self._call("onTrainBegin", history)
        if saved is None:
            return
        first, self._unfinished = saved.first, saved.own and saved.own["epoch"]
        self._best = first["best"]
        self._network.load_state_dict(first["weights"])
        state.restore_buffers(self._network, (saved.own or first)["buffers"], self._group.device)
        state.restore_settings(self._network, first["settings"])
        # One of our own schedules is laid out anew if `epochs` has been raised.
        stretched = first["epochs"] != self._recipe.epochs
        replays = stretched and self._recipe.scheduler in ("cosine", "one_cycle")
        if replays or (self._scheduler is not None and first["scheduler"] is None):
            steps = len(history) * self._recipe.steps_per_epoch(self._course.rows)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The optimizer has not been stepped.
                for _ in range(steps + (self._unfinished["steps"] if self._unfinished else 0)):
                    self._scheduler.step()
        elif self._scheduler is not None:
            self._scheduler.load_state_dict(first["scheduler"])
        state.restore_optimizer(self._optimizer, first["optimizer"], settings=not replays)
        self._scaler.load_state_dict(first["scaler"])

    def save(self, within_epoch: bool) -> Any:
        saved: dict[str, Any] = {"buffers": dict(self._network.named_buffers())}
        if within_epoch:
            self._look_at_loss()
            saved["epoch"] = {
                "steps": self._steps,
                "rows": self._rows,
                "scores": self._scores.save(),
                "random": state.save_random(self._group.device),
            }
        if self._group.rank > 0:
            return saved
        has_state = hasattr(self._scheduler, "state_dict")
        return saved | {
            "weights": self._network.state_dict(),
            "best": self._best,
            "settings": state.save_settings(self._network),
            "optimizer": self._optimizer.state_dict(),
            "scheduler": self._scheduler.state_dict() if has_state else None,
            "scaler": self._scaler.state_dict(),
            "epochs": self._recipe.epochs,
        }

    def train(
        self, epoch: int, batches: Iterator[Batch], after_step: Callable[[int], None]
    ) -> dict[str, float]:
        self._begin_epoch(epoch)
        if self._step is None or self._recipe.callbacks:  # They may have changed the network.
            self._step = None  # Its memory is free for the new one.
            self._step = self._make_step()
        watches = self._picks_graphs and type(self._step) is Step and not self.hint
        watch = graphs.IdleWatch() if watches else None
        for step, batch in enumerate(batches, start=self._steps + 1):
            self._step(batch)
            if watch and step % STEPS_PER_LOOK == 0:
                watch.look(STEPS_PER_LOOK)
            if self._scheduler is not None and not isinstance(self._scheduler, ReduceLROnPlateau):
                self._scheduler.step()
            self._steps, self._rows = step, self._rows + batch.rows
            if step == 1 or step % STEPS_PER_LOOK == 0:
                self._look_at_loss()
            after_step(step)
        self._look_at_loss()
        unify_buffers(self._network, self._group, self._rows / self._course.rows)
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
        return (ReplayedStep if replays else Step)(
            self._network, self._optimizer, self._scaler, self._scores, self._group, self._recipe
        )

    def _look_at_loss(self) -> None:
        check_finite(self._scores.settle(), self._epoch, self._steps)
        self.running_loss = self._scores.losses()["loss"]

    @torch.no_grad()
    def validate(self, batches: Iterator[Batch]) -> dict[str, float]:
        modes = [(module, module.training) for module in self._network.modules()]
        self._network.eval()
        for step, batch in enumerate(batches, start=1):
            outcomes = map(self._scores.evaluate, batch.split(self._recipe.accumulation_steps))
            self._scores.record(batch, list(outcomes), self._scores.masses(batch))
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

    def keep_weights(self) -> None:
        self._best = None  # Its memory is free for the new one.
        self._best = state.copy_of_weights(self._network)

    def restore_weights(self) -> None:
        self._network.load_state_dict(self._best or {})

    def end(self, history: list[Record]) -> None:
        self._call("onTrainEnd", history)

    def pack(self) -> Files:
        return packing.pack(self._network.eval(), {}) if self._group.rank == 0 else {}

    def _call(self, event: str, history: list[Record]) -> None:
        self._state.history = history
        for callback in self._recipe.callbacks:
            getattr(callback, event)(self._state)

    def _seed(self, epoch: int) -> int:
        """Ranks draw different dropout masks, and an epoch's do not depend on the one before."""
        seed = derive_seed(self._recipe.seed, self.replica, epoch)
        torch.manual_seed(seed)
        return seed
