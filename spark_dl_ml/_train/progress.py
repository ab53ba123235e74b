"""How far a rank has trained, and how it saves that in a checkpoint and resumes from one."""

import math
import time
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
