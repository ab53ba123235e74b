"""PyTorch's `Trainer`: an epoch's steps, validation and callbacks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._errors import TrainingError
from spark_dl_ml._network.seeds import derive_seed, seed_python
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._torch import packing, process
from spark_dl_ml._torch.callback import Callback, TrainingState
from spark_dl_ml._torch.forward import Forward
from spark_dl_ml._torch.training import cuda_graphs, state
from spark_dl_ml._torch.training.augmenting import augment
from spark_dl_ml._torch.training.buffers import hold_frozen_statistics
from spark_dl_ml._torch.training.cuda_graphs import ReplayedStep
from spark_dl_ml._torch.training.group import Group
from spark_dl_ml._torch.training.inspection import is_builtin
from spark_dl_ml._torch.training.loss_tracker import TorchLossTracker
from spark_dl_ml._torch.training.model_state import ModelState
from spark_dl_ml._torch.training.step import Step, splits_by_length
from spark_dl_ml._train.config import Parallelism
from spark_dl_ml._train.trainer import (
    STEPS_PER_SYNC,
    EpochRecord,
    SavedState,
    SteppingTrainer,
    TrainSetup,
    check_finite,
    plateau_loss,
)

_IDLE_HINT = (
    "The GPU mostly waits for Python. If your network and loss keep no state in Python and never "
    "branch on a tensor's value, compile='cuda_graph' is likely to be much faster."
)


class TorchTrainer(SteppingTrainer):
    def __init__(self, group: Group, files: Files, setup: TrainSetup) -> None:
        self._group, self._setup, self._config = group, setup, setup.config
        config = setup.config
        config.check_device(group.on_gpu)
        self._model_state = model_state = ModelState(group, files, setup)
        self._network, self._strategy = model_state.network, model_state.strategy
        self.replica = group.rank // config.parallelism.ranks_per_replica(group.world)
        self.is_sharded = model_state.is_sharded
        inductor = config.compile == "inductor"
        self._forward = forward = Forward(
            model_state.network, config.precision, inductor, group.device
        )
        self._tracker = TorchLossTracker(setup, forward, self._strategy.replicas)
        self._state = TrainingState(model_state.network, model_state.optimizer, group.rank, [])
        self._step: Step | None = None
        self._epoch = self._steps = self._rows = self._total_rows = 0
        self._unfinished: dict[str, Any] | None = None  # The epoch that a checkpoint left.
        is_plain = config.parallelism == Parallelism() and not splits_by_length(setup)
        hooks = (type(each).onStepEnd for each in config.callbacks)
        self._watches_steps = any(each is not Callback.onStepEnd for each in hooks)
        may_replay = group.on_gpu and config.gpu_fast_paths and is_plain and not self._watches_steps
        self._picks_graphs = may_replay and config.compile == "auto"
        packing.move_loose_tensors(config.augment, group.device)
        if group.on_gpu and not splits_by_length(setup):  # Texts are grouped on the CPU.
            self.accelerator = process.accelerator(group.device.index, config.gpu_fast_paths)

    def communication_seconds(self) -> float:
        return self._group.stopwatch.read()

    def broadcast(self, value: float) -> float:
        shared = torch.tensor(value)
        self._group.broadcast(shared)
        return shared.item()

    def begin(self, history: list[EpochRecord], saved: SavedState | None) -> None:
        seed_python(self._seed(epoch=0))
        hold_frozen_statistics(self._network.train())
        self._call("onTrainBegin", history)
        if saved:
            self._unfinished = saved.own and saved.own["epoch"]
            steps = len(history) * self._config.steps_per_epoch(self._setup.rows)
            self._state.step = steps + (self._unfinished or {"steps": 0})["steps"]
            self._model_state.restore(saved, self._state.step)

    def save(self, within_epoch: bool) -> Any:
        if not within_epoch:
            return self._model_state.save()
        self._sync_loss()
        epoch = {
            "steps": self._steps,
            "rows": self._rows,
            "total_rows": self._total_rows,
            "scores": self._tracker.save(),
            "random": state.save_random(self._group.device),
        }
        return self._model_state.save() | {"epoch": epoch}

    def train(
        self, epoch: int, batches: Iterator[Batch], after_step: Callable[[int], None]
    ) -> dict[str, float]:
        self._begin_epoch(epoch)
        # Callbacks may have changed the network.
        if (
            self._step is None
            or self._config.callbacks
            or cuda_graphs.outdated_by_seeding(self._network)
        ):
            self._step = None  # Its memory is free for the new one.
            self._step = self._make_step()
        watches = self._picks_graphs and type(self._step) is Step and not self.hint
        watch, schedule = (
            cuda_graphs.IdleDetector() if watches else None,
            self._model_state.schedule,
        )
        for step, batch in enumerate(
            map(self._same_within_replica, batches), start=self._steps + 1
        ):
            self._step(batch)
            if watch and step % STEPS_PER_SYNC == 0:
                watch.sample(STEPS_PER_SYNC)
            self.learning_rate = schedule.rate
            schedule.after_step()
            self._steps, self._rows = step, self._rows + batch.rows
            self._total_rows += batch.total_rows
            self._state.step += 1
            if step == 1 or step % STEPS_PER_SYNC == 0:
                self._sync_loss()
            if self._watches_steps and self._end_step():
                break
            after_step(step)
        self._sync_loss()
        self._strategy.end_epoch(self._rows / self._total_rows)
        if self._config.compile == "inductor":
            self.compiled_as = "inductor"
        elif isinstance(self._step, ReplayedStep) and self._step.replayed:
            self.compiled_as = "cuda_graph"
        else:
            self.compiled_as = "off"
        if watch and watch.mostly_idle:
            self.hint = _IDLE_HINT
        return self._tracker.finish()

    def augment(self, inputs: Inputs, seed: int) -> Inputs:
        torch.manual_seed(seed)
        return augment(self._config.augment, self._forward, inputs)

    def _same_within_replica(self, batch: Batch) -> Batch:
        """Give a replica's ranks one result of `preprocess`, which may be random."""
        parts = self._strategy.parts
        may_differ = self._setup.preprocesses and parts.world > 1 and batch.rows
        return batch.map(parts.from_first) if may_differ else batch

    def _end_step(self) -> bool:
        """Call `onStepEnd`, and return whether it wants to stop on any rank."""
        before = [each.requires_grad for each in self._network.parameters()]
        self._call("onStepEnd", self._state.history)
        if before != [each.requires_grad for each in self._network.parameters()]:
            self._step = self._make_step()
        return bool(self._group.sum(torch.tensor(int(self._state._stop_requested))))

    def _begin_epoch(self, epoch: int) -> None:
        self._seed(epoch)
        self._epoch, self._steps, self._rows, self._total_rows = epoch, 0, 0, 0
        if left := self._unfinished:
            self._steps, self._rows, self._unfinished = left["steps"], left["rows"], None
            self._total_rows = left.get("total_rows", self._steps * self._config.batch_size)
            self._tracker.restore(left["scores"])
            state.restore_random(left["random"], self._group.device)

    def _make_step(self) -> Step:
        if self._config.parallelism.strategy == "pipeline":  # Its import takes seconds.
            from spark_dl_ml._torch.training.pipeline_step import PipelinedStep

            return PipelinedStep(self._model_state, self._tracker, self._setup)
        replays = self._config.compile == "cuda_graph" or (
            self._picks_graphs and is_builtin(self._network) and self._tracker.criterion.is_builtin
        )
        return (ReplayedStep if replays else Step)(self._model_state, self._tracker, self._setup)

    def _sync_loss(self) -> None:
        check_finite(self._tracker.flush(), self._epoch, self._steps)
        self.running_loss = self._tracker.losses()["loss"]

    @torch.no_grad()
    def validate(self, batches: Iterator[Batch]) -> dict[str, float]:
        assert self._step is not None
        modes = [(module, module.training) for module in self._network.modules()]
        self._network.eval()
        for step, batch in enumerate(map(self._same_within_replica, batches), start=1):
            self._step.validate(batch)
            if step % STEPS_PER_SYNC == 0:
                self._tracker.flush()
        for module, training in modes:  # A callback may have put single layers in eval mode.
            module.training = training
        return self._tracker.finish()

    def end_epoch(self, history: list[EpochRecord]) -> bool:
        self._model_state.schedule.after_epoch(plateau_loss(history[-1]))
        self._call("onEpochEnd", history)
        return bool(self._config.callbacks) and any(self._group.gather(self._state._stop_requested))

    def keep_weights(self) -> None:
        self._model_state.keep_weights()

    def restore_weights(self) -> None:
        self._model_state.restore_weights()

    def end(self, history: list[EpochRecord]) -> None:
        self._call("onTrainEnd", history)
        for name, parameter in self._network.named_parameters():  # No loss follows the last step.
            if parameter.requires_grad and state.piece_of(parameter)["values"].isnan().any():
                raise TrainingError(
                    f"The weight {name!r} has become NaN, though the loss has not. Look for a "
                    "division by 0, or a root or logarithm of 0, in the network or the loss."
                )

    def pack(self) -> Files:
        self._step = None
        return self._model_state.pack()

    def _call(self, event: str, history: list[EpochRecord]) -> None:
        self._state.history = history
        for callback in self._config.callbacks:
            getattr(callback, event)(self._state)

    def _seed(self, epoch: int) -> int:
        """Seed an epoch. Replicas draw different dropout masks, and no epoch depends on another."""
        seed = derive_seed(self._config.seed, self.replica, epoch)
        torch.manual_seed(seed)
        return seed
