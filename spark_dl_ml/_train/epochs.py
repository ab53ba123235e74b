"""One rank's epochs: training, validation, early stopping, and its progress in a checkpoint."""

import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._errors import TrainingError
from spark_dl_ml._network.seeds import derive_seed, seed_python
from spark_dl_ml._train.checkpoints import Checkpoint
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.framework import load_training
from spark_dl_ml._train.job import TrainJob
from spark_dl_ml._train.shard import Passes, Shard
from spark_dl_ml._train.trainer import (
    EpochRecord,
    LoopingTrainer,
    SavedState,
    SteppingTrainer,
    Trainer,
)
from spark_dl_ml._worker.rank import Rank

_REPORT_SECONDS = 0.25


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


class Checkpointer:
    """Reads and writes one rank's part of the checkpoints, and says when the next is due."""

    def __init__(self, job: TrainJob, rank: Rank, trainer: Trainer) -> None:
        self._job, self._rank, self._trainer, self._latest = job, rank, trainer, job.resume
        self._framework = load_training(job.framework, job.variant)

    def begin(self, memory_limit: int, whole_passes: bool) -> TrainProgress:
        """Start the trainer, from the checkpoint that the driver chose if there is one."""
        if (resume := self._job.resume) is None:
            progress = TrainProgress(memory_limit=memory_limit)
            self._trainer.begin(progress.history, None)
            return progress
        first = self._read(resume, 0)
        own = self._read(resume, self._rank.index) if resume.step and self._rank.index else first
        progress = TrainProgress(**own["standing"])
        if progress.stopped and self._job.checkpoints_for == "new drivers":
            self._rank.warn(
                "checkpointPath holds a fit that early stopping or a callback ended, so this one "
                "trains no epoch and returns those weights. Choose another folder to start anew."
            )
        if not resume.step and whole_passes:  # No pass is under way, so the order may change.
            progress.memory_limit = memory_limit
        saved = SavedState(
            first=first["learner"],
            others=(self._read(resume, part)["learner"] for part in range(1, resume.parts)),
            own=own["learner"] if resume.step else None,
        )
        self._trainer.begin(progress.history, saved)
        return progress

    def start_clock(self, step: int) -> None:
        """Start timing an epoch, of which so many steps are done."""
        self._first_step, self._next_look = step, step + 1
        self._since_step, self._since_time = step, time.monotonic()

    def is_due(self, step: int) -> bool:
        """Whether to write a checkpoint after this step.

        All ranks go by rank 0's clock. Reading it costs a message, so they do so ever more rarely.
        """
        if step < self._next_look:
            return False
        elapsed = max(time.monotonic() - self._since_time, 1e-9)
        pace = (step - self._since_step) / elapsed
        steps_left = self._trainer.broadcast((self._job.checkpoint_seconds - elapsed) * pace)
        self._next_look = step + max(1, int(min(steps_left, step - self._first_step)))
        return steps_left <= 0

    def write(self, progress: TrainProgress) -> None:
        rank, checkpoints = self._rank, self._job.checkpoints
        parts = rank.world if progress.step or self._trainer.is_sharded else 1
        checkpoint = Checkpoint(len(progress.history), progress.step, self._job.attempt, parts)
        if rank.index < parts:
            # The format fixes these two keys.
            state = {"standing": vars(progress), "learner": self._trainer.save(bool(progress.step))}
            checkpoints.write(checkpoint, rank.index, partial(self._framework.write_state, state))
        if rank.index == 0:
            checkpoints.prune(checkpoint, self._latest)
        self._latest = checkpoint
        self._since_step, self._since_time = progress.step, time.monotonic()

    def _read(self, checkpoint: Checkpoint, part: int) -> Any:
        with self._job.checkpoints.open(checkpoint, part) as stream:
            return self._framework.read_state(stream)


@dataclass(kw_only=True)
class EpochLoop:
    job: TrainJob
    trainer: Trainer
    config: TrainConfig
    train: Shard
    validation: Shard | None
    progress: TrainProgress
    checkpointer: Checkpointer
    report: Callable[[EpochRecord], object]

    def __post_init__(self) -> None:
        self.last_epoch = min(self.job.pause_after or self.config.epochs, self.config.epochs)
        self._batches = Passes(self.train, self.config.batch_size)
        self._checkpoints_regularly = self.job.checkpoints_for != "pauses"
        self._owes_checkpoint = False

    def run(self) -> None:
        """Train until the fit ends or pauses."""
        trainer = self.trainer
        if isinstance(trainer, LoopingTrainer):  # It makes the calls below from its own loop.
            return trainer.fit(self)
        assert isinstance(trainer, SteppingTrainer)
        while epoch := self.begin():
            scores = trainer.train(epoch, self.training_batches(), self._after_step)
            if self.validation_steps:
                held_out = trainer.validate(self.validation_batches())
                scores |= {f"val_{name}": value for name, value in held_out.items()}
            self.end(scores)

    @property
    def steps(self) -> int:
        return self.config.epoch_steps or self.train.count_steps(self.config.batch_size)

    @property
    def validation_steps(self) -> int:
        steps = self.validation.count_steps(self.config.batch_size) if self.validation else 0
        return min(steps, self.config.validation_steps or steps)

    @property
    def has_ended(self) -> bool:
        """Whether the fit is over, and not just paused."""
        done = len(self.progress.history)
        return done <= self.last_epoch and (self.progress.stopped or done == self.config.epochs)

    def begin(self) -> int | None:
        if not self._goes_on:
            if self._owes_checkpoint:
                self._checkpoint_epoch()
            return None
        progress, trainer = self.progress, self.trainer
        self._epoch = len(progress.history) + 1
        seed_python(derive_seed(self.config.seed, trainer.replica, self._epoch))
        if progress.step:
            random.setstate(progress.random[0])
            np.random.set_state(progress.random[1])
        self._timer = _EpochTimer(self._epoch, trainer, self.report, progress.timings)
        self.checkpointer.start_clock(progress.step)
        return self._epoch

    def training_batches(self) -> Iterator[Batch]:
        first = (self._epoch - 1) * self.steps
        batches = self._batches.take(first + self.progress.step, first + self.steps)
        if self.config.augment:
            batches = map(self._augment, batches, count(first + self.progress.step))
        return self._timer.count(batches)

    def validation_batches(self) -> Iterator[Batch]:
        assert self.validation is not None
        # If only some rows are validated, epochs can be compared only on the same ones.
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
        is_monitored = self.config.patience is not None and self.config.monitor in record
        out_of_patience = is_monitored and self._apply_early_stopping(record)
        progress.stopped = trainer.end_epoch(progress.history) or out_of_patience
        # The last checkpoint waits for the next `begin`, as Lightning may yet change the weights.
        self._owes_checkpoint = progress.stopped or self._epoch == self.config.epochs
        if not self._owes_checkpoint:
            self._checkpoint_epoch()
        elif is_monitored and not progress.best_epoch:
            raise TrainingError(
                f"earlyStoppingMetric {self.config.monitor!r} was NaN or infinite in every epoch, "
                "so none is the best. Hold out more rows, or choose another metric."
            )
        return self._goes_on

    def close(self) -> None:
        self._batches.close()

    @property
    def _goes_on(self) -> bool:
        return len(self.progress.history) < self.last_epoch and not self.progress.stopped

    def _after_step(self, step: int) -> None:
        is_wanted = self._checkpoints_regularly and step < self.steps
        if is_wanted and self.checkpointer.is_due(step):
            self.progress.step, self.progress.timings = step, self._timer.read()
            name, keys, *rest = np.random.get_state()
            self.progress.random = random.getstate(), (name, np.asarray(keys).tolist(), *rest)
            self.checkpointer.write(self.progress)

    def _checkpoint_epoch(self) -> None:
        """Write a checkpoint between epochs, if anything may resume from it."""
        pauses = len(self.progress.history) == self.last_epoch
        goes_on_later = not self.has_ended and (self._checkpoints_regularly or pauses)
        if goes_on_later or self.job.checkpoints_for == "new drivers":
            self.checkpointer.write(self.progress)

    def _augment(self, batch: Batch, step: int) -> Batch:
        """Seed each call by its step, since a trainer may read ahead of a checkpoint."""
        seeds = (derive_seed(self.config.seed, self.trainer.replica, step, n) for n in count(1))

        def augment(inputs: Inputs) -> Inputs:
            seed_python(seed := next(seeds))
            return self.trainer.augment(inputs, seed)

        return batch.with_inputs(augment) if batch.rows else batch

    def _apply_early_stopping(self, record: EpochRecord) -> bool:
        """Keep the weights if this epoch is the best so far, and return whether to stop."""
        progress = self.progress
        score = record[self.config.monitor] * (1 if self.config.greater_is_better else -1)
        if score > progress.best_score:
            progress.best_score, progress.best_epoch = score, record["epoch"]
            self.trainer.keep_weights()
            return False
        return record["epoch"] - progress.best_epoch >= self.config.patience


class _EpochTimer:
    """Counts an epoch's rows and seconds, and reports them as it goes."""

    def __init__(
        self,
        epoch: int,
        trainer: Trainer,
        report: Callable[[EpochRecord], object],
        earlier: EpochRecord,
    ) -> None:
        """Start timing. For a resumed epoch, `earlier` holds its rows and timings so far."""
        self._epoch, self._trainer, self._report = epoch, trainer, report
        self._rows = earlier.get("rows", 0)
        self._started = time.perf_counter() - earlier.get("seconds", 0)
        self._communication = trainer.communication_seconds()
        self._communication -= earlier.get("communication_seconds", 0)
        self._waited = earlier.get("data_seconds", 0.0)

    def count(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Pass the training batches on and count their rows, as a callback may stop early."""
        last = self._started
        for batch in self.time(batches):
            self._rows += batch.total_rows
            yield batch
            if (now := time.perf_counter()) - last > _REPORT_SECONDS:
                last, so_far = now, {"rows": self._rows, "seconds": now - self._started}
                loss = self._trainer.running_loss
                self._report({"epoch": self._epoch, "partial": True, "loss": loss} | so_far)

    def time(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def read(self) -> EpochRecord:
        communicated = self._trainer.communication_seconds() - self._communication
        seconds = time.perf_counter() - self._started
        return {
            "rows": self._rows,
            "seconds": seconds,
            "data_seconds": self._waited,
            "compute_seconds": max(0.0, seconds - self._waited - communicated),
            "communication_seconds": communicated,
            "compile": self._trainer.compiled_as,
        }
