"""Lightning's `Trainer` as ours: it runs the loop, and a callback keeps our epochs in step."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from spark_dl_ml._data.collator import Batch, as_given_to_a_step
from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._errors import ConfigError, TrainingError
from spark_dl_ml._network.seeds import derive_seed
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._torch import gathering, internals, packing, process
from spark_dl_ml._torch.forward import Forward
from spark_dl_ml._torch.lightning import assembly, old_hooks
from spark_dl_ml._torch.training import state
from spark_dl_ml._torch.training.buffers import (
    allowing_single_row,
    hold_frozen_statistics,
    unify_buffers,
)
from spark_dl_ml._torch.training.group import Group
from spark_dl_ml._torch.training.metrics import Means
from spark_dl_ml._torch.training.trainer import augment
from spark_dl_ml._train.trainer import (
    STEPS_PER_SYNC,
    EpochRecord,
    Epochs,
    LoopingTrainer,
    SavedState,
    TrainSetup,
)


class _Logged:
    """Stands in for `self.log`. A value that differed by rank could steer the ranks apart."""

    def __init__(self, module: Any, group: Group) -> None:
        self._module, self._group, self._log = module, group, module.log
        self._signature = inspect.signature(module.log)
        self._by_epoch: dict[str, None] = {}  # The names that Lightning itself reduces.
        self._synced: dict[str, None] = {}
        self.means = Means(group)
        self.rows = 0
        """This rank's rows in the running step. 0 between steps."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        vars(self._module)["log"] = self
        try:
            yield
        finally:
            del vars(self._module)["log"]

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        given, trainer = self._signature.bind(*args, **kwargs).arguments, self._module.trainer
        name, value = given["name"], given["value"]
        is_number = isinstance(value, torch.Tensor | Real)
        by_step_only = self.rows and trainer.training and not given.get("on_epoch")
        is_shared = is_number and self._group.world > 1 and not given.get("rank_zero_only")
        if is_shared and (not by_step_only or self._is_monitored(name)):
            given["sync_dist"], self._synced[name] = True, None
        if self.rows:  # Lightning averages the ranks' sizes as whole numbers.
            given["batch_size"] = (given.get("batch_size") or self.rows) * self._group.world
        self._log(**given)
        if trainer.sanity_checking:
            return
        if by_step_only:
            self.means.add(name, value if is_number else internals.last_value(value), self.rows)
        else:
            self._by_epoch[name] = None

    def check_names(self) -> None:
        """Call it before Lightning reduces an epoch's values, which it matches by their order."""
        if len(orders := set(self._group.gather(tuple(self._synced)))) > 1:
            raise TrainingError(
                f"The workers have logged different names, or in another order: {sorted(orders)}. "
                "Log each in every step, or only with on_epoch=False."
            )

    def _is_monitored(self, name: str) -> bool:
        trainer = self._module.trainer
        watchers = (*trainer.callbacks, *trainer.lr_scheduler_configs)
        return any(getattr(each, "monitor", None) == name for each in watchers)

    def finish(self) -> dict[str, float]:
        """Return the epoch's figures, which are the same on all ranks, and start anew."""
        reduced, names = self._module.trainer.callback_metrics, self._by_epoch
        own = {name: float(reduced[name]) for name in names if name in reduced}
        self._by_epoch = {}
        return self.means.finish() | self._group.gather(own)[0]


_RETURNED = "loss*"
"""The name for what the steps return, which gives way to a loss that the module logs."""


class LightningTrainer(LoopingTrainer):
    is_sharded = True  # Lightning has every rank take part in a checkpoint.

    def __init__(self, group: Group, module: Any, setup: TrainSetup) -> None:
        self._group, self._module, self._setup, self._config = group, module, setup, setup.config
        self._package, self.replica = assembly.package_of(module), group.rank
        self._forward, self._logged = Forward(module, device=group.device), _Logged(module, group)
        self._resume: bytes | None = None
        self._best: dict[str, Any] | None = None
        self._losses: list[Tensor] = []  # Those of the running step.
        self._share = 1.0
        if group.on_gpu:
            self.accelerator = process.accelerator(group.device.index)
        if not module.training:  # As a fitted one is. Otherwise its layers' modes are meant.
            hold_frozen_statistics(module.train())
        for each in (module, self._config.augment):
            packing.move_loose_tensors(each, group.device)

    def communication_seconds(self) -> float:
        return self._group.stopwatch.read()

    def broadcast(self, value: float) -> float:
        return self._group.gather(value)[0]

    def begin(self, history: list[EpochRecord], saved: SavedState | None) -> None:
        self._history = history
        if saved:
            self._resume, self._best = saved.first["lightning"], saved.first["best"]

    def save(self, within_epoch: bool) -> Any:
        with TemporaryDirectory() as folder:
            file = Path(folder, "lightning.ckpt")
            self._trainer.save_checkpoint(file, weights_only=False)
            return {"lightning": file.read_bytes(), "best": self._best} if file.exists() else {}

    def fit(self, epochs: Epochs, **overrides: Any) -> None:
        self._epochs, module = epochs, self._module
        with TemporaryDirectory() as folder, ExitStack() as stack:
            resume = Path(folder, "lightning.ckpt") if self._resume else None
            if resume and self._resume:
                resume.write_bytes(self._resume)
            self._resume = None
            if not epochs.begin():
                module.load_state_dict(state.read(resume)["state_dict"])
                return
            for block in (self._logged.installed(), allowing_single_row(module)):
                stack.enter_context(block)
            self._running = stack.enter_context(gathering.running(self._group))
            given = self._config.callbacks
            old = stack.enter_context(old_hooks.calling(self._package, module, given))
            overrides |= {"enable_checkpointing": True}  # Or our own callback would be refused.
            overrides |= {} if epochs.validation_steps else {"limit_val_batches": 0}
            self._trainer = assembly.make_trainer(
                self._package,
                self._group,
                self._config,
                [*given, old, self._callback()],
                self._weigh,
                **overrides,
            )
            done, steps = len(self._history), epochs.validation_steps
            training = _Loader(lambda: self._values(epochs.training_batches()), epochs.steps)
            held_out = _Loader(lambda: self._values(epochs.validation_batches()), steps)
            loaders = training, held_out if steps else None
            self._trainer.fit(module, *loaders, ckpt_path=resume, weights_only=False)
        if len(self._history) == done:
            raise ConfigError("Lightning's Trainer ran no epoch. Check trainerParams.")
        epochs.begin()  # None follows. The last checkpoint gets the weights as they are now.

    def augment(self, inputs: Inputs, seed: int) -> Inputs:
        torch.manual_seed(seed)
        return augment(self._config.augment, self._forward, inputs)

    def end_epoch(self, history: list[EpochRecord]) -> bool:
        trainer = self._trainer
        stops = trainer.should_stop or 0 < trainer.max_steps <= trainer.global_step
        return any(self._group.gather(bool(stops)))

    def keep_weights(self) -> None:
        self._best = state.save_weights(self._module, copy=True)

    def restore_weights(self) -> None:
        assert self._best is not None
        state.restore_weights(self._module, self._best, self._module.device)

    def end(self, history: list[EpochRecord]) -> None:
        own = [float(each.detach().double().sum()) for each in self._module.parameters()]
        sums = torch.tensor(self._group.gather(own), dtype=torch.float64)
        if not torch.allclose(sums, sums[0], rtol=1e-4, atol=1e-4):
            raise TrainingError(
                "The workers have ended with different weights, or with NaN. Under manual "
                "optimization call self.manual_backward(loss), and not loss.backward()."
            )

    def pack(self) -> Files:
        return packing.pack(self._module.eval(), {}) if self._group.rank == 0 else {}

    def _values(self, batches: Iterator[Batch]) -> Iterator[Any]:
        for batch in batches:
            self._share = batch.rows * self._group.world / batch.total_rows
            self._rows = batch.rows
            self._running.gathered.clear()
            yield as_given_to_a_step(self._forward.tensors(batch).arrays, self._setup.batch_keys)

    def _weigh(self, loss: Tensor) -> Tensor:
        """Weigh a rank's mean by its rows, since DDP gives all ranks the same say."""
        self._losses.append(loss.detach())
        return loss * self._share

    def _callback(self) -> Any:
        """Make the callback. As a `Checkpoint` it runs last, when the epoch is really over."""
        ours = self

        class InStep(self._package.callbacks.Checkpoint):  # type: ignore[name-defined]
            def on_train_start(self, *_: Any) -> None:
                ours._catch_up()

            def on_train_epoch_start(self, *_: Any) -> None:
                ours._begin_epoch()

            def on_train_batch_start(self, *_: Any) -> None:
                ours._begin_step()

            def on_train_batch_end(self, _: Any, __: Any, ___: Any, batch: Any, index: int) -> None:
                ours._end_step(index)
                if ours._trainer.is_last_batch or index + 1 == ours._trainer.num_training_batches:
                    ours._logged.check_names()

            def on_validation_batch_start(self, *_: Any) -> None:
                ours._logged.rows = ours._rows

            def on_validation_batch_end(
                self, _: Any, __: Any, outputs: Any, batch: Any, index: int, *___: Any
            ) -> None:
                ours._end_validation_step(outputs)
                if [index + 1] == ours._trainer.num_val_batches:
                    ours._logged.check_names()

            def on_train_epoch_end(self, *_: Any) -> None:
                ours._end_epoch()

        return InStep()

    def _catch_up(self) -> None:
        """Give a plateau scheduler the last epoch's figure, which came after its checkpoint."""
        if self._trainer.current_epoch > len(self._history):
            raise ConfigError(
                "checkpointPath holds a fit that ended in an extra pass, as that of "
                "StochasticWeightAveraging. To train on, pass its Model as model, in a new folder."
            )
        for each in self._trainer.lr_scheduler_configs:
            is_by_epoch = each.reduce_on_plateau and each.interval == "epoch"
            if is_by_epoch and each.scheduler.last_epoch < len(self._history) // each.frequency:
                last = self._history[-1]
                for name in {each.monitor, each.monitor.removesuffix("_epoch")} & last.keys():
                    each.scheduler.step(last[name])

    @property
    def _is_past_the_epochs(self) -> bool:
        """StochasticWeightAveraging adds a pass for BatchNorm's statistics, which is no epoch."""
        return len(self._history) == self._config.epochs

    def _begin_epoch(self) -> None:
        epoch = None if self._is_past_the_epochs else self._epochs.begin()
        torch.manual_seed(derive_seed(self._config.seed, self.replica, epoch or 0))

    def _begin_step(self) -> None:
        self._logged.rows, self._losses = self._rows, []
        if optimizers := self._trainer.optimizers:
            self.learning_rate = float(optimizers[0].param_groups[0]["lr"])

    def _end_step(self, index: int) -> None:
        if self._losses:
            loss = torch.stack([each.sum() for each in self._losses]).sum()
            if self._module.automatic_optimization:  # LBFGS calls it often, and this divides it.
                loss = self._losses[0] * self._trainer.accumulate_grad_batches
            self._logged.means.add(_RETURNED, loss, self._logged.rows)
            if index % STEPS_PER_SYNC == 0:
                self.running_loss = float(loss)
        self._logged.rows = 0

    def _end_validation_step(self, outputs: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and not loss.ndim and not self._trainer.sanity_checking:
            self._logged.means.add(f"val_{_RETURNED}", loss, self._logged.rows)
        self._logged.rows = 0

    def _end_epoch(self) -> None:
        logged = self._logged.finish()
        logged.pop("epoch", None)  # That is history's own.
        returned = {
            n.strip("*"): logged.pop(n) for n in (_RETURNED, f"val_{_RETURNED}") if n in logged
        }
        if not math.isfinite(loss := returned.get("loss", 0)):
            raise TrainingError(f"The loss became {loss} in epoch {len(self._history) + 1}.")
        unify_buffers(self._module, self._group, 1 / self._group.world)
        if self._is_past_the_epochs:
            return
        goes_on = self._epochs.end({"loss": math.nan} | returned | logged)
        if not goes_on and not self._is_past_the_epochs:  # After the last, it ends by itself.
            self._trainer.should_stop = True


class _Loader:
    """An epoch's batches. Lightning makes its iterator early, so that must start late."""

    def __init__(self, batches: Callable[[], Iterator[Any]], length: int) -> None:
        self._batches, self._length = batches, length

    def __iter__(self) -> Iterator[Any]:
        yield from self._batches()

    def __len__(self) -> int:
        return self._length
