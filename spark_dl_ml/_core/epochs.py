"""One rank's epochs: training, validation, early stopping, and checkpoints to go on from."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from spark_dl_ml._core.building import derive_seed, seed_python
from spark_dl_ml._core.framework import Learner, Record
from spark_dl_ml._core.meter import Meter
from spark_dl_ml._core.pacing import Pacer
from spark_dl_ml._core.recipe import Recipe
from spark_dl_ml._data.batches import Shard
from spark_dl_ml._errors import TrainingError

STEPS_PER_LOOK = 32
"""Reading the loss waits for the device and for the other ranks, so it is done this seldom."""


@dataclass(kw_only=True)
class Standing:
    """How far training has come. A checkpoint holds these fields by name."""

    history: list[Record] = field(default_factory=list)
    best_score: float = -math.inf
    best_epoch: int = 0
    stopped: bool = False
    """By early stopping or a callback."""
    memory_limit: int
    """The order of rows within an epoch depends on it."""
    step: int = 0
    """Within the next epoch. The fields below mean something only if this is not 0."""
    timings: Record = field(default_factory=dict)
    random: Any = None


@dataclass(kw_only=True)
class Epochs:
    learner: Learner
    recipe: Recipe
    greater_is_better: bool
    train: Shard
    validation: Shard | None
    standing: Standing
    report: Callable[[Record], object]
    checkpoint: Callable[[], None]
    checkpoint_seconds: float | None
    """Between two within an epoch. None if there are to be none."""

    def run(self, last: int) -> Iterator[None]:
        """Up to that epoch. Yields after each."""
        standing, learner = self.standing, self.learner
        while len(standing.history) < last and not standing.stopped:
            record = self._epoch(len(standing.history) + 1)
            standing.history.append(record)
            standing.step, standing.timings, standing.random = 0, {}, None
            self.report(record)
            if learner.hint:
                self.report({"hint": learner.hint})
            out_of_patience = self._observe(record)
            standing.stopped = learner.end_epoch(standing.history) or out_of_patience
            yield

    def _epoch(self, epoch: int) -> Record:
        standing, learner, size = self.standing, self.learner, self.recipe.batch_size
        seed_python(derive_seed(self.recipe.seed, learner.replica, epoch))
        if standing.step:
            random.setstate(standing.random[0])
            np.random.set_state(standing.random[1])
        meter = Meter(epoch, learner, self.report, standing.step * size, standing.timings)
        pacer = Pacer(self.checkpoint_seconds or 0, learner.from_first_rank, standing.step)
        batches = meter.count(self.train.batches(epoch, size, skip=standing.step))
        scores = learner.train(epoch, batches, partial(self._after_step, meter, pacer))
        if self.validation:
            held_out = learner.validate(meter.time(self.validation.batches(epoch, size)))
            scores |= {f"val_{name}": value for name, value in held_out.items()}
        return {"epoch": epoch, **scores, **meter.read()}

    def _after_step(self, meter: Meter, pacer: Pacer, step: int) -> None:
        is_last = step * self.recipe.batch_size >= self.train.total_rows
        if self.checkpoint_seconds is not None and not is_last and pacer.is_due(step):
            self.standing.step, self.standing.timings = step, meter.read()
            name, keys, *rest = np.random.get_state()
            self.standing.random = random.getstate(), (name, np.asarray(keys).tolist(), *rest)
            self.checkpoint()
            pacer.restart(step)

    def _observe(self, record: Record) -> bool:
        """Early stopping. Returns whether to stop."""
        standing, patience = self.standing, self.recipe.patience
        if patience is None:
            return False
        score = record[self.recipe.monitor] * (1 if self.greater_is_better else -1)
        if math.isnan(score):
            problem = (
                f"earlyStoppingMetric {self.recipe.monitor!r} is NaN, which is no improvement."
            )
            self.report({"warning": problem})
        if score > standing.best_score:
            standing.best_score, standing.best_epoch = score, record["epoch"]
            self.learner.keep_weights()
            return False
        return record["epoch"] - standing.best_epoch >= patience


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
