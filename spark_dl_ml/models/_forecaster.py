"""Forecasts from a window of the past."""

import torch
from torch import Tensor, nn

from spark_dl_ml._errors import ConfigError
from spark_dl_ml.models import _parts as parts


class Forecaster(parts.Sized):
    """A GRU over a window, plus a linear map of that window, which carries levels and trends.

    Each feature column holds a window, oldest step first, of shape (steps,) or (steps, series).
    The label is the next value, or an array of the next few.

    >>> TorchEstimator(model=Forecaster, featuresCol="last_28_days", loss="mse")
    """

    __module__ = "spark_dl_ml.models"

    def __init__(self, data_summary: parts.Summary, hidden: int = 32, layers: int = 1) -> None:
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

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        flat = self._standardized(inputs)
        windows = [each.unflatten(1, (self.steps, -1)) for each in flat.split(self.sizes, 1)]
        states, _ = self.recurrent(torch.cat(windows, 2))
        return self._by_label(self.head(states[:, -1]) + self.linear(flat))
