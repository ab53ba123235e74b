"""One rank's epochs: training, validation, early stopping, and checkpoints to go on from."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any

import numpy as np

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._errors import TrainingError
from spark_dl_ml._network.seeds import derive_seed, seed_python
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.shard import Passes, Shard
from spark_dl_ml._train.timers import CheckpointTimer, EpochTimer
from spark_dl_ml._train.trainer import EpochRecord, Trainer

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
    """The `Epochs` of one rank."""

    trainer: Trainer
    config: TrainConfig
    train: Shard
    validation: Shard | None
    progress: TrainProgress
    last: int
    """The epoch after which to end, or to pause."""
    report: Callable[[EpochRecord], object]
    checkpoint: Callable[[], None]
    checkpoint_seconds: float | None
    """The time between two checkpoints within an epoch. None if there are to be none."""

    def __post_init__(self) -> None:
        self._batches = Passes(self.train, self.config.batch_size)
        self._owes_checkpoint = False

    @property
    def steps(self) -> int:
        return self.config.epoch_steps or self.train.count_steps(self.config.batch_size)

    @property
    def validation_steps(self) -> int:
        steps = self.validation.count_steps(self.config.batch_size) if self.validation else 0
        return min(steps, self.config.validation_steps or steps)

    def begin(self) -> int | None:
        if not self._goes_on:
            if self._owes_checkpoint:
                self.checkpoint()
            return None
        progress, trainer = self.progress, self.trainer
        self._epoch = len(progress.history) + 1
        seed_python(derive_seed(self.config.seed, trainer.replica, self._epoch))
        if progress.step:
            random.setstate(progress.random[0])
            np.random.set_state(progress.random[1])
        self._timer = EpochTimer(self._epoch, trainer, self.report, progress.timings)
        self._checkpoint_timer = CheckpointTimer(
            self.checkpoint_seconds or 0, trainer.broadcast, progress.step
        )
        return self._epoch

    def training_batches(self) -> Iterator[Batch]:
        first = (self._epoch - 1) * self.steps
        batches = self._batches.take(first + self.progress.step, first + self.steps)
        if self.config.augment:
            batches = map(self._augment, batches, count(first + self.progress.step))
        return self._timer.count(batches)

    def after_step(self, step: int) -> None:
        is_wanted = self.checkpoint_seconds is not None and step < self.steps
        if is_wanted and self._checkpoint_timer.is_due(step):
            self.progress.step, self.progress.timings = step, self._timer.read()
            name, keys, *rest = np.random.get_state()
            self.progress.random = random.getstate(), (name, np.asarray(keys).tolist(), *rest)
            self.checkpoint()
            self._checkpoint_timer.restart(step)

    def validation_batches(self) -> Iterator[Batch]:
        assert self.validation is not None
        # Only some of the rows are a fair measure if they are the same in every epoch.
        order = 1 if self.config.validation_steps else self._epoch
        batches = self.validation.batches(order, self.config.batch_size)
        return self._timer.time(islice(batches, self.validation_steps))

    def end(self, scores: dict[str, float]) -> bool:
        progress, trainer = self.progress, self.trainer
        record = {"epoch": self._epoch, **scores, **self._timer.read()}
        if trainer.learning_rate is not None:
            record.setdefault("learning_rate", trainer.learning_rate)
        progress.history.append(record)
        progress.step, progress.timings, progress.random = 0, {}, None
        self.report(record)
        if trainer.hint:
            self.report({"hint": trainer.hint})
        out_of_patience = self._observe(record)
        progress.stopped = trainer.end_epoch(progress.history) or out_of_patience
        # The last waits until the trainer asks for another epoch: it may yet change the weights.
        self._owes_checkpoint = progress.stopped or self._epoch == self.config.epochs
        if not self._owes_checkpoint:
            self.checkpoint()
        elif self.config.monitor in record and self.config.patience is not None:
            self._check_best()
        return self._goes_on

    def close(self) -> None:
        self._batches.close()

    @property
    def _goes_on(self) -> bool:
        return len(self.progress.history) < self.last and not self.progress.stopped

    def _augment(self, batch: Batch, step: int) -> Batch:
        """Seed each call by its step, since a trainer may read ahead of a checkpoint."""
        seeds = (derive_seed(self.config.seed, self.trainer.replica, step, n) for n in count(1))

        def augment(inputs: Inputs) -> Inputs:
            seed_python(seed := next(seeds))
            return self.trainer.augment(inputs, seed)

        return batch.with_inputs(augment) if batch.rows else batch

    def _observe(self, record: EpochRecord) -> bool:
        """Apply early stopping to an epoch's record, and return whether to stop."""
        progress, patience = self.progress, self.config.patience
        if patience is None or self.config.monitor not in record:
            return False
        score = record[self.config.monitor] * (1 if self.config.greater_is_better else -1)
        if score > progress.best_score:
            progress.best_score, progress.best_epoch = score, record["epoch"]
            self.trainer.keep_weights()
            return False
        return record["epoch"] - progress.best_epoch >= patience

    def _check_best(self) -> None:
        if not self.progress.best_epoch:
            raise TrainingError(
                f"earlyStoppingMetric {self.config.monitor!r} was NaN or infinite in every epoch, "
                "so none is the best. Hold out more rows, or choose another metric."
            )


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
