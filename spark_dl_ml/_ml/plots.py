"""Learning curves, importances and forecasts, with matplotlib."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import ConfigError, suggest

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_history(history: Sequence[dict[str, Any]], metric: str, ax: "Axes | None") -> "Axes":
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


def plot_importances(importances: pd.DataFrame, ax: "Axes | None") -> "Axes":
    if not {"feature", "importance", "std"} <= set(importances.columns):
        raise ConfigError("Pass a Spark DataFrame of rows, or what featureImportances returned.")
    ax, upwards = ax or _new_axes(), importances[::-1]
    ax.barh(upwards["feature"], upwards["importance"], xerr=upwards["std"])
    ax.set(xlabel="growth of the error when the column is shuffled")
    return ax


def plot_contributions(shares: pd.Series, base: float, top: int, ax: "Axes | None") -> "Axes":
    ax, shares = ax or _new_axes(), shares.sort_values(key=abs, ascending=False)
    rest = {f"the other {len(shares) - top}": shares[top:].sum()} if len(shares) > top else {}
    upwards = pd.Series(shares[:top].to_dict() | rest)[::-1]
    ax.barh(upwards.index, upwards, color=["C0" if each >= 0 else "C3" for each in upwards])
    ax.set(xlabel=f"contribution, from the base of {base:.4g} to {base + shares.sum():.4g}")
    return ax


def plot_forecast(past: pd.DataFrame, future: pd.DataFrame, ax: "Axes | None") -> "Axes":
    """Both frames begin with the time. Then come the label, or the forecast and its two bounds."""
    ax, (time, label) = ax or _new_axes(), past.columns
    ahead, forecast, low, high = (future[name] for name in future)
    ax.plot(past[time], past[label], color="0.3", label=label)
    ax.plot(ahead, forecast, color="C0", marker=".", label="forecast")
    ax.fill_between(ahead, low, high, color="C0", alpha=0.2, label="80% range")
    ax.set(xlabel=time)
    ax.legend()
    return ax


def _new_axes() -> "Axes":
    require("matplotlib", "A plot")
    from matplotlib import pyplot

    return pyplot.subplots()[1]


def _by_epoch(metric: str, ax: "Axes | None") -> "Axes":
    ax = ax or _new_axes()
    ax.set(xlabel="epoch", ylabel=metric)
    ax.locator_params(axis="x", integer=True)
    return ax
