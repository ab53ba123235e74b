"""What each rank does, from reading its shard to handing back the weights."""

import math
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from spark_dl_ml._cluster.rank import Rank
from spark_dl_ml._core.framework import Course, Files, Learner, Record, load_framework
from spark_dl_ml._core.pickling import Unpickler
from spark_dl_ml._data.batches import Batch, Feed, Shard
from spark_dl_ml._data.manifest import Manifest, RowGroup, count_rows
from spark_dl_ml._data.reading import read_groups
from spark_dl_ml._data.store import Store
from spark_dl_ml._errors import TrainingError

_REPORT_SECONDS = 0.25


@dataclass(frozen=True)
class State:
    """Where training starts from, and what it returns."""

    network: dict[str, str]
    """A receipt from the store."""
    history: tuple[Record, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that the driver tells a rank."""

    framework: str
    device: str
    course: bytes
    """Still pickled, so that a worker which lacks the user's modules can say so."""
    greater_is_better: bool
    feed: Feed
    manifest: Manifest
    store: Store
    state: State


def train_rank(job: Job, rank: Rank) -> State | None:
    """Rank 0 returns the result."""
    framework = load_framework(job.framework)
    try:
        # Joining comes first, so that the others notice at once if this rank fails.
        with framework.join(rank, job.device) as make_learner:
            return _train(job, rank, make_learner)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They hold the network.
        raise
    finally:
        framework.release()


def _train(job: Job, rank: Rank, make_learner: Callable[[Files, Course], Learner]) -> State | None:
    with ExitStack() as stack:
        job.store.check_reachable()
        course: Course = Unpickler.loads(job.course)
        learner = make_learner(job.store.get(job.state.network), course)
        recipe = course.recipe
        limit = recipe.memory_limit or rank.resources.default_memory_limit()
        all_rows = count_rows(job.manifest.train + job.manifest.validation)

        def open_shard(groups: list[RowGroup], shuffle: bool) -> Shard:
            shard = Shard(
                groups,
                partial(read_groups, job.store),
                job.feed,
                rank=rank.index,
                world=rank.world,
                shuffle=shuffle,
                seed=recipe.seed,
                memory_limit=limit * count_rows(groups) // all_rows,
            )
            return stack.enter_context(closing(shard))

        train = open_shard(job.manifest.train, recipe.shuffle)
        held_out = job.manifest.validation
        validation = open_shard(held_out, recipe.shuffle) if held_out else None
        report = rank.send if rank.index == 0 else lambda message: None

        history = list(job.state.history)
        best = _Best(recipe.monitor, job.greater_is_better, recipe.patience)
        learner.begin(history)
        for epoch in range(len(history) + 1, recipe.epochs + 1):
            started = time.perf_counter()
            batches = _reported(train.batches(epoch, recipe.batch_size), epoch, learner, report)
            record: Record = {"epoch": epoch, **learner.train(epoch, batches)}
            if validation:
                scores = learner.validate(validation.batches(epoch, recipe.batch_size))
                record |= {f"val_{name}": value for name, value in scores.items()}
            record |= {"rows": train.total_rows, "seconds": time.perf_counter() - started}
            history.append(record)
            report(record)
            out_of_patience = best.observe(record, learner)
            if learner.end_epoch(history) or out_of_patience:
                break
        if best.weights is not None:
            learner.restore(best.weights)
        learner.end(history)
        if rank.index > 0:
            return None
        return State(job.store.put(f"epoch-{len(history)}", learner.pack()), tuple(history))


def diverged(loss: float, epoch: int, step: int) -> TrainingError:
    return TrainingError(
        f"The loss became {loss} in epoch {epoch}, step {step}. Lower learningRate, set "
        "maxGradNorm, or scale the features and labels."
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


def _reported(
    batches: Iterator[Batch], epoch: int, learner: Learner, report: Callable[[Record], None]
) -> Iterator[Batch]:
    started = last = time.perf_counter()
    rows = 0
    for batch in batches:
        yield batch
        rows += batch.total_rows
        if (now := time.perf_counter()) - last > _REPORT_SECONDS:
            last = now
            so_far = {"loss": learner.running_loss, "rows": rows, "seconds": now - started}
            report({"epoch": epoch, "partial": True, **so_far})
