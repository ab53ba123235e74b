"""One rank's epochs: training, validation, early stopping, and checkpoints to go on from."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._core.framework import EpochRecord, Trainer
from spark_dl_ml._core.seeds import derive_seed, seed_python
from spark_dl_ml._errors import TrainingError
from spark_dl_ml._loader.shard import Shard
from spark_dl_ml._train.checkpoint_timer import CheckpointTimer
from spark_dl_ml._train.epoch_timer import EpochTimer

STEPS_PER_SYNC = 32
"""How often the loss is read, which waits for the device and for the other ranks."""


@dataclass(kw_only=True)
class TrainProgress:
    """How far training has come. A checkpoint holds these fields by name."""

    history: list[EpochRecord] = field(default_factory=list)
    best_score: float = -math.inf
    best_epoch: int = 0
    stopped: bool = False
    """Whether early stopping or a callback has ended training."""
    memory_limit: int
    """The limit in force, on which the order of rows within an epoch depends."""
    step: int = 0
    """The steps done in the next epoch. The fields below mean something only if this is not 0."""
    timings: EpochRecord = field(default_factory=dict)
    random: Any = None


@dataclass(kw_only=True)
class EpochLoop:
    trainer: Trainer
    config: TrainConfig
    train: Shard
    validation: Shard | None
    progress: TrainProgress
    report: Callable[[EpochRecord], object]
    checkpoint: Callable[[], None]
    checkpoint_seconds: float | None
    """The time between two checkpoints within an epoch. None if there are to be none."""

    def run(self, last: int) -> Iterator[None]:
        """Train up to epoch `last`, and yield after each."""
        progress, trainer = self.progress, self.trainer
        while len(progress.history) < last and not progress.stopped:
            record = self._epoch(len(progress.history) + 1)
            progress.history.append(record)
            progress.step, progress.timings, progress.random = 0, {}, None
            self.report(record)
            if trainer.hint:
                self.report({"hint": trainer.hint})
            out_of_patience = self._observe(record)
            progress.stopped = trainer.end_epoch(progress.history) or out_of_patience
            yield

    def _epoch(self, epoch: int) -> EpochRecord:
        progress, trainer, size = self.progress, self.trainer, self.config.batch_size
        seed_python(derive_seed(self.config.seed, trainer.replica, epoch))
        if progress.step:
            random.setstate(progress.random[0])
            np.random.set_state(progress.random[1])
        epoch_timer = EpochTimer(
            epoch, trainer, self.report, progress.step * size, progress.timings
        )
        checkpoint_timer = CheckpointTimer(
            self.checkpoint_seconds or 0, trainer.broadcast, progress.step
        )
        batches = epoch_timer.count(self.train.batches(epoch, size, skip=progress.step))
        scores = trainer.train(
            epoch, batches, partial(self._after_step, epoch_timer, checkpoint_timer)
        )
        if self.validation:
            held_out = trainer.validate(epoch_timer.time(self.validation.batches(epoch, size)))
            scores |= {f"val_{name}": value for name, value in held_out.items()}
        return {"epoch": epoch, **scores, **epoch_timer.read()}

    def _after_step(
        self, epoch_timer: EpochTimer, checkpoint_timer: CheckpointTimer, step: int
    ) -> None:
        is_last = step * self.config.batch_size >= self.train.total_rows
        if self.checkpoint_seconds is not None and not is_last and checkpoint_timer.is_due(step):
            self.progress.step, self.progress.timings = step, epoch_timer.read()
            name, keys, *rest = np.random.get_state()
            self.progress.random = random.getstate(), (name, np.asarray(keys).tolist(), *rest)
            self.checkpoint()
            checkpoint_timer.restart(step)

    def _observe(self, record: EpochRecord) -> bool:
        """Apply early stopping to an epoch's record, and return whether to stop."""
        progress, patience = self.progress, self.config.patience
        if patience is None:
            return False
        score = record[self.config.monitor] * (1 if self.config.greater_is_better else -1)
        if math.isnan(score):
            problem = (
                f"earlyStoppingMetric {self.config.monitor!r} is NaN, which is no improvement."
            )
            self.report({"warning": problem})
        if score > progress.best_score:
            progress.best_score, progress.best_epoch = score, record["epoch"]
            self.trainer.keep_weights()
            return False
        return record["epoch"] - progress.best_epoch >= patience


def check_finite(losses: np.ndarray, epoch: int, last_step: int) -> None:
    """Refuse a NaN or an infinity among the `losses` of the latest steps."""
    for index in np.flatnonzero(~np.isfinite(losses)).tolist():
        step = last_step - len(losses) + index + 1
        raise TrainingError(
            f"The loss became {losses[index]} in epoch {epoch}, step {step}. Lower learningRate, "
            "set maxGradNorm, or scale the features and labels."
        )


def plateau_loss(record: EpochRecord) -> float:
    return record["val_loss" if "val_loss" in record else "loss"]
