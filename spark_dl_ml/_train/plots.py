"""Learning curves, with matplotlib."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from spark_dl_ml._core.framework import EpochRecord
from spark_dl_ml._errors import ConfigError, require, suggest

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_history(history: Sequence[EpochRecord], metric: str, ax: "Axes | None") -> "Axes":
    if not history:
        raise ConfigError("This model has no history, as it was not fitted here.")
    if metric not in history[0]:
        raise ConfigError(f"history has no {metric!r}. {suggest(metric, history[0])}")
    ax = _by_epoch(metric, ax)
    for name in filter(history[0].__contains__, (metric, f"val_{metric}")):
        epochs = [each["epoch"] for each in history]
        ax.plot(epochs, [each.get(name, math.nan) for each in history], marker=".", label=name)
    ax.legend()
    return ax


def plot_trials(scores: Sequence[list[float]], best: int, metric: str, ax: "Axes | None") -> "Axes":
    ax = _by_epoch(metric, ax)
    for index, curve in enumerate(scores):
        epochs = range(1, len(curve) + 1)
        if index == best:
            ax.plot(
                epochs, curve, marker=".", linewidth=2, zorder=3, label=f"trial {best}, the best"
            )
        else:
            ax.plot(epochs, curve, marker=".", linewidth=1, color="0.65")
    ax.legend()
    return ax


def _by_epoch(metric: str, ax: "Axes | None") -> "Axes":
    if ax is None:
        require("matplotlib", "A plot")
        from matplotlib import pyplot

        ax = pyplot.subplots()[1]
    ax.set(xlabel="epoch", ylabel=metric)
    ax.locator_params(axis="x", integer=True)
    return ax
