"""The metric names that all frameworks know, and which head each entry of `metrics` measures."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from spark_dl_ml._errors import ConfigError, suggest
from spark_dl_ml._network.heads import Head, prefix
from spark_dl_ml._train.objectives import Objective
from spark_dl_ml._train.trainer import TrainSetup

CLASSIFICATION = ("accuracy", "precision", "recall", "f1", "auc", "pr_auc")
NAMES = (*CLASSIFICATION, "mae", "mse", "rmse", "r2")


def classifies(head: Head, objective: Objective) -> bool:
    by_loss = objective.family in ("classes", "binary")
    return by_loss or head.task in ("classification", "multilabel")


def assign_metrics(setup: TrainSetup, objectives: Sequence[Objective]) -> list[tuple[int, Any]]:
    """Pair each metric with its label's index. A name goes to the labels whose task it suits."""
    asked = [(i, given) for i in range(len(objectives)) for given in setup.config.metrics_for(i)]
    pairs = [
        (index, given)
        for index, given in asked
        if not isinstance(given, str)
        or (given in CLASSIFICATION) == classifies(setup.heads[index], objectives[index])
    ]
    if unused := _names(asked) - _names(pairs):
        raise ConfigError(
            f"metrics has {sorted(unused)}, which do not apply to task "
            f"{setup.heads[0].task!r}. Choose other metrics, or set task."
        )
    return pairs


def unique_name(setup: TrainSetup, label: int, metric: str, taken: Collection[str]) -> str:
    """Make a metric's key in `history`."""
    name = prefix(setup.heads[label], setup.heads) + metric
    return f"{name}_{len(taken)}" if name in taken else name


def direction_by_name(name: str) -> bool:
    """Whether greater is better, for a loss or one of `NAMES`."""
    return name in (*CLASSIFICATION, "acc", "r2")


def greater_is_better(
    param: str, name: str, directions: Mapping[str, bool | None], given: bool | None
) -> bool:
    """Decide which way the entry that `param` names improves. `given` is `greaterIsBetter`."""
    if name not in directions:
        raise ConfigError(
            f"{param} is {name!r}, which this fit does not compute. {suggest(name, directions)} "
            "A metric must be listed in metrics."
        )
    if (answer := directions[name] if given is None else given) is None:
        raise ConfigError(
            f"{param} is {name!r}, which does not say whether greater is better. Set "
            "greaterIsBetter to True or False."
        )
    return answer


def _names(pairs: list[tuple[int, Any]]) -> set[str]:
    return {given for _, given in pairs if isinstance(given, str)}
