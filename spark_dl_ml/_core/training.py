"""What each rank does, from reading its shard to handing back the weights."""

import math
import pickle
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from spark_dl_ml._cluster.child import as_rank_in_child
from spark_dl_ml._cluster.memory import reusing_memory
from spark_dl_ml._cluster.rank import Rank
from spark_dl_ml._core.framework import Course, Files, Learner, Record, load_framework
from spark_dl_ml._core.meter import Meter
from spark_dl_ml._data.batches import Reader, Shard
from spark_dl_ml._data.feed import Feed
from spark_dl_ml._data.manifest import Manifest, RowGroup, count_rows
from spark_dl_ml._data.store import Store
from spark_dl_ml._errors import TrainingError

STEPS_PER_LOOK = 32
"""Reading the loss waits for the device and for the other ranks, so it is done this seldom."""

_PAUSED_FILE = "paused.pkl"


@dataclass(frozen=True)
class State:
    """Where training starts from, and what it returns."""

    network: dict[str, str]
    """A receipt from the store."""
    history: tuple[Record, ...] = ()
    kept_epoch: int = 0
    """The one whose weights the fit returns, or would if it ended now."""
    paused: dict[str, str] | None = None
    """A receipt for the optimizer's state and the like, if training began and has not ended."""

    @property
    def has_ended(self) -> bool:
        return bool(self.history) and self.paused is None


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that the driver tells a rank."""

    name: str
    """It tells this trial's files from the others' in the store."""
    framework: str
    variant: str | None
    sets_up_once: bool
    device: str
    course: bytes
    """Still pickled, so that a worker which lacks the user's modules can say so."""
    greater_is_better: bool
    feed: Feed
    manifest: Manifest
    read: Reader
    store: Store
    state: State
    pause_after: int | None = None
    """An epoch."""


def train_rank(job: Job, rank: Rank) -> State | None:
    """Rank 0 returns the result."""
    if job.sets_up_once and (
        rank.world > 1 or load_framework(job.framework, job.variant).gpu_count()
    ):
        return as_rank_in_child(partial(_join_and_train, job), rank)
    return _join_and_train(job, rank)


def _join_and_train(job: Job, rank: Rank) -> State | None:
    framework = load_framework(job.framework, job.variant)
    try:
        # Joining comes first, so that the others notice at once if this rank fails.
        with framework.join(rank, job.device) as make_learner:
            return _train(job, rank, make_learner)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They hold the network.
        if framework.is_out_of_memory(error):
            raise TrainingError(
                f"Rank {rank.index} ran out of memory on its device. Lower batchSize, or keep it "
                "and raise accumulationSteps. precision='bf16' also saves memory."
            ) from error
        raise
    finally:
        framework.release()


def _train(job: Job, rank: Rank, make_learner: Callable[[Files, Course], Learner]) -> State | None:
    with ExitStack() as stack:
        job.store.check_reachable()
        course: Course = load_framework(job.framework, job.variant).unpickler.loads(job.course)
        learner = make_learner(job.store.get(job.state.network), course)
        recipe = course.recipe
        limit = recipe.memory_limit or rank.resources.default_memory_limit()
        all_rows = count_rows(job.manifest.train + job.manifest.validation)

        def open_shard(groups: list[RowGroup], shuffle: bool) -> Shard:
            shard = Shard(
                groups,
                job.read,
                job.feed,
                rank=rank.index,
                world=rank.world,
                shuffle=shuffle,
                seed=recipe.seed,
                memory_limit=limit * count_rows(groups) // all_rows,
                accelerator=learner.accelerator,
            )
            return stack.enter_context(closing(shard))

        train = open_shard(job.manifest.train, recipe.shuffle)
        held_out = job.manifest.validation
        validation = open_shard(held_out, recipe.shuffle) if held_out else None
        report = rank.send if rank.index == 0 else lambda message: None

        history = list(job.state.history)
        best = _Best(recipe.monitor, job.greater_is_better, recipe.patience)
        saved = None
        if job.state.paused:
            saved, watched = pickle.loads(job.store.get(job.state.paused)[_PAUSED_FILE])
            best = _Best(**watched)
        stack.enter_context(reusing_memory())
        learner.begin(history, saved)
        paused = None
        for epoch in range(len(history) + 1, recipe.epochs + 1):
            meter = Meter(epoch, learner, report)
            batches = meter.count(train.batches(epoch, recipe.batch_size))
            record: Record = {"epoch": epoch, **learner.train(epoch, batches)}
            if validation:
                scores = learner.validate(meter.time(validation.batches(epoch, recipe.batch_size)))
                record |= {f"val_{name}": value for name, value in scores.items()}
            record |= meter.read()
            history.append(record)
            report(record)
            if learner.hint:
                report({"hint": learner.hint})
            out_of_patience = best.observe(record, learner)
            if learner.end_epoch(history) or out_of_patience:
                break
            if epoch == job.pause_after and epoch < recipe.epochs:
                paused = {_PAUSED_FILE: pickle.dumps((learner.save(), vars(best)))}
                break
        if paused is None:
            if best.weights is not None:
                learner.restore(best.weights)
            learner.end(history)
        if rank.index > 0:
            return None
        prefix = f"{job.name}-epoch-{len(history)}"
        return State(
            network=job.store.put(prefix, learner.pack()),
            history=tuple(history),
            kept_epoch=learner.kept_epoch() or best.epoch or len(history),
            paused=job.store.put(prefix, paused) if paused else None,
        )


def check_finite(losses: np.ndarray, epoch: int, last_step: int) -> None:
    """`losses` are those of the latest steps."""
    for index in np.flatnonzero(~np.isfinite(losses)).tolist():
        step = last_step - len(losses) + index + 1
        raise TrainingError(
            f"The loss became {losses[index]} in epoch {epoch}, step {step}. Lower learningRate, "
            "set maxGradNorm, or scale the features and labels."
        )


def plateau_loss(record: Record) -> float:
    return record["val_loss" if "val_loss" in record else "loss"]


@dataclass
class _Best:
    """Early stopping: the best epoch so far."""

    metric: str
    greater_is_better: bool
    patience: int | None
    score: float = -math.inf
    epoch: int = 0
    weights: Any = None

    def observe(self, record: Record, learner: Learner) -> bool:
        """Returns whether to stop."""
        if self.patience is None:
            return False
        score = record[self.metric] if self.greater_is_better else -record[self.metric]
        if score > self.score:
            self.score, self.epoch, self.weights = score, record["epoch"], learner.snapshot()
            return False
        return record["epoch"] - self.epoch >= self.patience
