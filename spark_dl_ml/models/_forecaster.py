"""Forecasts from a window of the past."""

import torch
from torch import Tensor, nn

from spark_dl_ml._errors import ConfigError
from spark_dl_ml.models._dense import Sized, Summary, side_by_side

# A label continues a series if their means and spreads differ by less than this share of the
# spread, and every other series differs by so many times as much.
_NEAR, _FARTHER = 0.5, 3
# A window that hardly varies is scaled by this share of its level.
_LEAST_SPREAD = 1e-3


class Forecaster(Sized):
    """A GRU over a window, plus a linear map of that window, which carries seasons and trends.

    Each feature column holds a window, oldest step first, of shape (steps,) or (steps, series).
    The label is the next value, or an array of the next few. Each window is scaled by its own mean
    and spread, so series of any size train together. A label that continues no series, such as a
    class, has all windows scaled alike.

    >>> TorchEstimator(model=Forecaster, featuresCol="last_28_days", loss="mse")
    """

    __module__ = "spark_dl_ml.models"

    continued: Tensor

    def __init__(self, data_summary: Summary, hidden: int = 32, layers: int = 1) -> None:
        super().__init__(data_summary)
        shapes = [each["shape"] for each in data_summary["inputs"]]
        if len({tuple(shape[:1]) for shape in shapes}) > 1 or not all(shapes):
            raise ConfigError(f"Forecaster takes windows of one length, but got shapes {shapes}.")
        self.steps = shapes[0][0]
        self.sizes = [len(each["mean"]) for each in data_summary["inputs"]]
        self.recurrent = nn.GRU(len(self.center) // self.steps, hidden, layers, batch_first=True)
        self.head = nn.Linear(hidden, sum(self.widths))
        self.linear = nn.Linear(len(self.center), sum(self.widths), bias=False)
        nn.init.zeros_(self.linear.weight)
        if continued := _continued_series(data_summary, self.steps):
            self.register_buffer("continued", torch.tensor(continued), persistent=False)
            # The weights say which scaling they are for, so those of a stored fit keep theirs.
            self.label_spread.zero_()

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        flat = self._standardized(inputs)
        if not hasattr(self, "continued"):
            return self._by_label(self._forecast(self._windows(flat), flat))

        def own_or(own: Tensor, shared: Tensor) -> Tensor:
            return torch.where(self.label_spread[0] == 0, own, shared)  # An `if` waits for a GPU.

        windows = self._windows(side_by_side(inputs, self.center.dtype))
        spread, level = torch.std_mean(windows, 1, correction=0)
        spread = torch.maximum(spread, _LEAST_SPREAD * level.abs()).clamp(min=1e-20)
        own = (windows - level[:, None]) / spread[:, None]
        output = self._forecast(own_or(own, self._windows(flat)), own_or(own.flatten(1), flat))
        output = output * own_or(spread[:, self.continued], self.label_spread)
        return self._linked(output + own_or(level[:, self.continued], self.label_center))

    def _windows(self, flat: Tensor) -> Tensor:
        """Arrange the inputs' values as (rows, steps, series)."""
        return torch.cat([x.unflatten(1, (self.steps, -1)) for x in flat.split(self.sizes, 1)], 2)

    def _forecast(self, windows: Tensor, flat: Tensor) -> Tensor:
        states, _ = self.recurrent(windows)
        return self.head(states[:, -1]) + self.linear(flat)


def _continued_series(summary: Summary, steps: int) -> list[int]:
    """Find for each of the labels' values the series that it continues. Empty if one has none."""
    last_steps = [
        pair
        for each in summary["inputs"]
        for pair in list(zip(each["mean"], each["std"], strict=True))[-len(each["mean"]) // steps :]
    ]
    found = []
    for label in summary["labels"]:
        for mean, std in zip(label["mean"], label["std"], strict=True):
            gaps = [abs(mean - theirs) + abs(std - spread) for theirs, spread in last_steps]
            nearest, *others = sorted(gaps)
            is_clear = all(other > _FARTHER * nearest for other in others)
            if label["kind"] != "values" or nearest >= _NEAR * std or not is_clear:
                return []
            found.append(gaps.index(nearest))
    return found
