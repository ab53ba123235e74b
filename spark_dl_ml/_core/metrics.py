"""The metric names that all frameworks know, and which head each entry of `metrics` measures."""

from collections.abc import Collection, Sequence
from typing import Any

from spark_dl_ml._core.framework import Course
from spark_dl_ml._core.heads import Head, prefix
from spark_dl_ml._core.objectives import Objective
from spark_dl_ml._errors import ConfigError

CLASSIFICATION = ("accuracy", "precision", "recall", "f1", "auc")
NAMES = (*CLASSIFICATION, "mae", "mse", "rmse", "r2")


def classifies(head: Head, objective: Objective) -> bool:
    by_loss = objective.family in ("classes", "binary")
    return by_loss or head.task in ("classification", "multilabel")


def assign_metrics(course: Course, objectives: Sequence[Objective]) -> list[tuple[int, Any]]:
    """Pairs of a label's index and a metric. A name goes to the labels whose task it suits."""
    asked = [(i, given) for i in range(len(objectives)) for given in course.recipe.metrics_for(i)]
    pairs = [
        (index, given)
        for index, given in asked
        if not isinstance(given, str)
        or (given in CLASSIFICATION) == classifies(course.heads[index], objectives[index])
    ]
    if unused := _names(asked) - _names(pairs):
        raise ConfigError(
            f"metrics has {sorted(unused)}, which do not apply to task "
            f"{course.heads[0].task!r}. Choose other metrics, or set task."
        )
    return pairs


def unique_name(course: Course, label: int, metric: str, taken: Collection[str]) -> str:
    """A metric's key in `history`."""
    name = prefix(course.heads[label], course.heads) + metric
    return f"{name}_{len(taken)}" if name in taken else name


def _names(pairs: list[tuple[int, Any]]) -> set[str]:
    return {given for _, given in pairs if isinstance(given, str)}
