"""How far a rank has trained, and how it saves that in a checkpoint and resumes from one."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from spark_dl_ml._train.checkpoints import Checkpoint
from spark_dl_ml._train.framework import load_training
from spark_dl_ml._train.job import TrainJob
from spark_dl_ml._train.trainer import EpochRecord, SavedState, Trainer
from spark_dl_ml._worker.rank import Rank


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
    """Reads and writes one rank's part of the checkpoints."""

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

    def _read(self, checkpoint: Checkpoint, part: int) -> Any:
        with self._job.checkpoints.open(checkpoint, part) as stream:
            return self._framework.read_state(stream)


class CheckpointTimer:
    """Says when a checkpoint is due within an epoch.

    All ranks go by rank 0's clock. Reading that costs a message, so they do it ever more rarely.
    """

    def __init__(self, seconds: float, broadcast: Callable[[float], float], step: int) -> None:
        self._seconds, self._broadcast = seconds, broadcast
        self._first = self._since = step
        self._next_look, self._started = step + 1, time.monotonic()

    def is_due(self, step: int) -> bool:
        if step < self._next_look:
            return False
        elapsed, steps = max(time.monotonic() - self._started, 1e-9), step - self._since
        steps_left = self._broadcast((self._seconds - elapsed) * steps / elapsed)
        self._next_look = step + max(1, int(min(steps_left, step - self._first)))
        return steps_left <= 0

    def restart(self, step: int) -> None:
        self._since, self._started = step, time.monotonic()
