"""The training loop."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils._pytree import tree_map_only

from spark_dl_ml._core.building import derive_seed, seed_python
from spark_dl_ml._core.framework import Course, Files, Learner, Record
from spark_dl_ml._core.training import STEPS_PER_LOOK, check_finite, plateau_loss
from spark_dl_ml._data.feed import Batch
from spark_dl_ml._torch import graphs, packing, transfer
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
        self._picks_graphs = group.on_gpu and recipe.gpu_fast_paths and recipe.compile == "auto"
        if group.on_gpu and recipe.gpu_fast_paths:
            self.accelerator = transfer.accelerator(group.device.index)

    def communication_seconds(self) -> float:
        return self._group.stopwatch.read()

    def begin(self, history: list[Record], saved: Any) -> None:
        self._seed(epoch=0)
        self._network.train()
        self._call("onTrainBegin", history)
        if self._scheduler is not None and "scheduler" not in self._stateful:
            for _ in range(len(history) * self._recipe.steps_per_epoch(self._course.rows)):
                self._scheduler.step()
        groups = list(self._optimizer.param_groups)
        for name, state in (saved or {}).items():
            self._stateful[name].load_state_dict(state)
        # Loading makes new dicts, but a scheduler or a callback may hold the old ones.
        for held, loaded in zip(groups, self._optimizer.param_groups, strict=True):
            held.update(loaded)
        self._optimizer.param_groups[:] = groups

    def save(self) -> Any:
        states = {name: part.state_dict() for name, part in self._stateful.items()}
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, states)

    @property
    def _stateful(self) -> dict[str, Any]:
        parts = {"optimizer": self._optimizer, "scheduler": self._scheduler, "scaler": self._scaler}
        return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}

    def train(self, epoch: int, batches: Iterator[Batch]) -> dict[str, float]:
        self._seed(epoch)
        if self._step is None or self._recipe.callbacks:  # They may have changed the network.
            self._step = None  # Its memory is free for the new one.
            self._step = self._make_step()
        watches = self._picks_graphs and type(self._step) is Step and not self.hint
        watch = graphs.IdleWatch() if watches else None
        rows = step = 0
        for step, batch in enumerate(batches, start=1):
            self._step(batch)
            if watch and step % STEPS_PER_LOOK == 0:
                watch.look(STEPS_PER_LOOK)
            if self._scheduler is not None and not isinstance(self._scheduler, ReduceLROnPlateau):
                self._scheduler.step()
            rows += batch.rows
            if step == 1 or step % STEPS_PER_LOOK == 0:
                self._look_at_loss(epoch, step)
        self._look_at_loss(epoch, step)
        unify_buffers(self._network, self._group, rows / self._course.rows)
        if self._recipe.compile == "inductor":
            self.compiled_as = "inductor"
        elif isinstance(self._step, ReplayedStep) and self._step.replayed:
            self.compiled_as = "cuda_graph"
        else:
            self.compiled_as = "off"
        if watch and watch.mostly_idle:
            self.hint = _IDLE_HINT
        return self._scores.finish()

    def _make_step(self) -> Step:
        replays = self._recipe.compile == "cuda_graph" or (
            self._picks_graphs and is_stock(self._network) and self._scores.losses_are_stock
        )
        return (ReplayedStep if replays else Step)(
            self._network, self._optimizer, self._scaler, self._scores, self._group, self._recipe
        )

    def _look_at_loss(self, epoch: int, step: int) -> None:
        check_finite(self._scores.settle(), epoch, step)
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
