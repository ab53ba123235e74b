"""PyTorch's `Trainer`: an epoch's steps, validation and callbacks."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._data.columns import Inputs, map_inputs
from spark_dl_ml._errors import TrainingError
from spark_dl_ml._network.seeds import derive_seed, seed_python
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._torch import packing, process
from spark_dl_ml._torch.callback import Callback, TrainingState
from spark_dl_ml._torch.forward import Forward
from spark_dl_ml._torch.training import cuda_graphs, state
from spark_dl_ml._torch.training.buffers import hold_frozen_statistics
from spark_dl_ml._torch.training.group import Group
from spark_dl_ml._torch.training.inspection import is_builtin
from spark_dl_ml._torch.training.loss_tracker import TorchLossTracker
from spark_dl_ml._torch.training.model_state import TrainedModel
from spark_dl_ml._torch.training.pipeline_step import PipelinedStep
from spark_dl_ml._torch.training.step import Step, splits_by_length
from spark_dl_ml._train.augmenting import augmented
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

_GRAPH_HINT = (
    "The step runs eagerly, as it has code of your own. If that keeps no state in Python and never "
    "branches on a tensor's value, compile='cuda_graph' may be much faster."
)


@dataclass
class _Position:
    """How far an epoch has come. A checkpoint holds these fields by name."""

    steps: int = 0
    rows: int = 0
    total_rows: int = 0
    """The rows over all ranks."""


class TorchTrainer(SteppingTrainer):
    def __init__(self, group: Group, files: Files, setup: TrainSetup) -> None:
        config = setup.config
        config.check_device(group.on_gpu)
        self._group, self._setup, self._config = group, setup, config
        self._model = model = TrainedModel(group, files, setup)
        self._network = model.network
        inductor = config.compile == "inductor"
        self._forward = Forward(model.network, config.precision, inductor, group.device)
        self._tracker = TorchLossTracker(setup, self._forward, model.strategy.replicas)
        self._state = TrainingState(model.network, model.optimizer, group.rank, [])
        self._step: Step | None = None
        self._unfinished: dict[str, Any] | None = None  # The epoch that a checkpoint left.
        hooks = (type(each).onStepEnd for each in config.callbacks)
        self._watches_steps = any(each is not Callback.onStepEnd for each in hooks)
        is_plain = config.parallelism == Parallelism() and not splits_by_length(setup)
        may_replay = group.on_gpu and config.gpu_fast_paths and is_plain and not self._watches_steps
        self._picks_graphs = may_replay and config.compile == "auto"
        packing.move_loose_tensors(config.augment, group.device)
        self.replica = group.rank // config.parallelism.ranks_per_replica(group.world)
        self.is_sharded = model.is_sharded
        if group.on_gpu and not splits_by_length(setup):  # Texts are grouped on the CPU.
            self.accelerator = process.accelerator(group.device.index, config.gpu_fast_paths)

    def begin(self, history: list[EpochRecord], saved: SavedState | None) -> None:
        seed_python(self._seed(epoch=0))
        hold_frozen_statistics(self._network.train())
        self._call("onTrainBegin", history)
        if saved:
            self._unfinished = saved.own and saved.own["epoch"]
            steps = len(history) * self._config.steps_per_epoch(self._setup.rows)
            self._state.step = steps + (self._unfinished["steps"] if self._unfinished else 0)
            self._model.restore(saved, self._state.step)

    def train(
        self, epoch: int, batches: Iterator[Batch], after_step: Callable[[int], None]
    ) -> dict[str, float]:
        self._begin_epoch(epoch)
        assert self._step is not None
        position, schedule = self._position, self._model.schedule
        for batch in map(self._same_within_replica, batches):
            self._step(batch)
            self.learning_rate = schedule.rate
            schedule.after_step()
            self._state.step += 1
            position.steps += 1
            position.rows += batch.rows
            position.total_rows += batch.total_rows
            if position.steps == 1 or position.steps % STEPS_PER_SYNC == 0:
                self._sync_loss()
            if self._watches_steps and self._end_step():
                break
            after_step(position.steps)
        self._sync_loss()
        self._model.strategy.end_epoch(position.rows / position.total_rows)
        self.compiled_as = self._step.compiled_as
        return self._tracker.finish()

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
        self._model.schedule.after_epoch(plateau_loss(history[-1]))
        self._call("onEpochEnd", history)
        return bool(self._config.callbacks) and self._any_rank_stops()

    def save(self, within_epoch: bool) -> Any:
        if not within_epoch:
            return self._model.save()
        self._sync_loss()
        epoch = {"scores": self._tracker.save(), "random": state.save_random(self._group.device)}
        return self._model.save() | {"epoch": asdict(self._position) | epoch}

    def keep_weights(self) -> None:
        self._model.keep_weights()

    def restore_weights(self) -> None:
        self._model.restore_weights()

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
        return self._model.pack()

    def augment(self, inputs: Inputs, seed: int) -> Inputs:
        torch.manual_seed(seed)
        return augment(self._config.augment, self._forward, inputs)

    def communication_seconds(self) -> float:
        return self._group.stopwatch.read()

    def broadcast(self, value: float) -> float:
        self._group.broadcast(shared := torch.tensor(value))
        return shared.item()

    def _begin_epoch(self, epoch: int) -> None:
        self._seed(epoch)
        self._epoch, self._position = epoch, _Position()
        if saved := self._unfinished:
            total_rows = saved.get("total_rows", saved["steps"] * self._config.batch_size)
            self._position = _Position(saved["steps"], saved["rows"], total_rows)
            self._tracker.restore(saved["scores"])
            state.restore_random(saved["random"], self._group.device)
            self._unfinished = None
        # Callbacks may have changed the network.
        is_outdated = self._config.callbacks or cuda_graphs.outdated_by_seeding(self._network)
        if self._step is None or is_outdated:
            self._make_step()

    def _make_step(self) -> None:
        self._step = None  # Its memory is free for the new one.
        kind: type[Step] = Step
        if self._config.parallelism.strategy == "pipeline":
            kind = PipelinedStep
        elif self._config.compile == "cuda_graph" or (
            self._picks_graphs and is_builtin(self._network) and self._tracker.criterion.is_builtin
        ):
            kind = cuda_graphs.ReplayedStep
        elif self._picks_graphs:
            self.hint = _GRAPH_HINT
        self._step = kind(self._model, self._tracker, self._setup)

    def _same_within_replica(self, batch: Batch) -> Batch:
        """Give a replica's ranks one result of `preprocess`, which may be random."""
        parts = self._model.strategy.parts
        may_differ = self._setup.preprocesses and parts.world > 1 and batch.rows
        return batch.map(parts.from_first) if may_differ else batch

    def _sync_loss(self) -> None:
        check_finite(self._tracker.flush(), self._epoch, self._position.steps)
        self.running_loss = self._tracker.losses()["loss"]

    def _end_step(self) -> bool:
        """Call `onStepEnd`, and return whether to stop."""
        before = [each.requires_grad for each in self._network.parameters()]
        self._call("onStepEnd", self._state.history)
        if before != [each.requires_grad for each in self._network.parameters()]:
            self._make_step()
        return self._any_rank_stops()

    def _any_rank_stops(self) -> bool:
        return bool(self._group.sum(torch.tensor(int(self._state._stop_requested))))

    def _call(self, event: str, history: list[EpochRecord]) -> None:
        self._state.history = history
        for callback in self._config.callbacks:
            getattr(callback, event)(self._state)

    def _seed(self, epoch: int) -> int:
        """Seed an epoch. Replicas draw different dropout masks, and no epoch depends on another."""
        seed = derive_seed(self._config.seed, self.replica, epoch)
        torch.manual_seed(seed)
        return seed


@torch.no_grad()
def augment(function: Any, forward: Forward, inputs: Inputs) -> Inputs:
    """Call the user's `augment` with tensors on the network's device."""

    def cast(new: Any, old: torch.Tensor) -> torch.Tensor:
        new = torch.as_tensor(np.ascontiguousarray(new) if isinstance(new, np.ndarray) else new)
        keeps_kind = new.is_floating_point() == old.is_floating_point()
        return new.to(old.device, old.dtype if keeps_kind else None)

    return augmented(function, map_inputs(forward.tensor, inputs), cast)
