"""Resumes one rank from a checkpoint, and writes its part of the next ones."""

from functools import partial
from typing import Any

from spark_dl_ml._core.framework import load_framework
from spark_dl_ml._core.trainer import SavedState, Trainer
from spark_dl_ml._train.checkpoints import Checkpoint
from spark_dl_ml._train.epochs import TrainProgress
from spark_dl_ml._train.job import TrainJob
from spark_dl_ml._worker.rank import Rank


class CheckpointManager:
    def __init__(self, job: TrainJob, rank: Rank, trainer: Trainer) -> None:
        self._job, self._rank, self._trainer, self._latest = job, rank, trainer, job.resume
        self._framework = load_framework(job.framework, job.variant)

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
        if not resume.step and whole_passes:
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
