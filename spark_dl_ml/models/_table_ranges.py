"""The network of a `TabularRegressor` that also predicts quantiles, and its training step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spark_dl_ml.models._dense import Summary
from spark_dl_ml.models._quantiles import Quantiles
from spark_dl_ml.models._table import TabularEnsemble, point_losses, split_batch

_MEMBERS = 4


class TabularRanges(nn.Module):
    """A `TabularEnsemble` that predicts as it would alone, and a second that learns its errors.

    >>> TabularRegressor(quantilesCol="range").fit(sales).getModel().point
    """

    __module__ = "spark_dl_ml.models"

    def __init__(self, data_summary: Summary, probabilities: Sequence[float], **sizes: Any) -> None:
        super().__init__()
        self.point = TabularEnsemble(data_summary, **sizes)
        self.quantiles = Quantiles(probabilities)
        outputs = {"kind": "errors", "outputs": 1 + len(self.quantiles.levels)}
        of_errors = {**data_summary, "labels": [data_summary["labels"][0] | outputs]}
        self.errors = TabularEnsemble(of_errors, **sizes | {"members": _MEMBERS})
        self.to(self.point.label_scale.dtype)

    def forward(self, *inputs: Tensor, with_members: bool = False) -> Any:
        return self.point(*inputs, with_members=with_members)

    def offsets(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return each member's quantiles around the prediction, and the row's spread."""
        # Its draws leave the other ensemble's as they would be without it.
        with torch.random.fork_rng([inputs[0].device] * inputs[0].is_cuda):
            _, members = self.errors(*inputs, with_members=True)
        spread = members[:, :, :1].clamp(-12, 6).exp()
        offsets = spread * (self.quantiles.levels.logit() / 2 + members[:, :, 1:])
        return offsets, spread.mean(0)

    def quantiles_around(
        self, prediction: Tensor, inputs: Sequence[Tensor], probabilities: list[float]
    ) -> Tensor:
        offsets, spread = self.offsets(inputs)
        calibrated = offsets.mean(0) + spread * self.quantiles.shifts()
        values = prediction + calibrated * self.point.label_scale[1]
        return self.quantiles.pick(values, probabilities)


def train_step(network: Any, batch: tuple[Tensor, ...]) -> Tensor:
    """Return each row's loss: that of the prediction, plus the quantiles' pinball loss."""
    inputs, label, weight = split_batch(network.point, batch)
    mean, members = network(*inputs, with_members=True)
    offsets, spread = network.offsets(inputs)
    error = (label[:, None] - mean.detach()) / network.point.label_scale[1]
    errors = error - (offsets if network.training else offsets.mean(0, keepdim=True))
    network.quantiles.observe((errors[0] / spread)[:, None], weight[:, None])
    losses = network.quantiles.pinball(errors).mean((0, 2))
    if network.training:
        losses = losses + network.errors.prior() * losses.detach()
    return point_losses(network.point, mean, members, label) + losses
