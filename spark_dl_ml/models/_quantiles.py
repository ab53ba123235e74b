"""What networks that predict quantiles share: their loss, and calibration on held-out rows."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from spark_dl_ml._torch.gathering import gather

# An error goes into the bin asinh(error * _SHARPNESS) * _DENSITY, so bins are finest around 0.
_BINS, _DENSITY, _SHARPNESS = 2000, 200, 20
# Coverage that is off by so many standard errors is corrected by half: it may be chance.
_DOUBTED_ERRORS = 2


class Quantiles(nn.Module):
    """The probabilities of some quantiles, and how far held-out rows say that each must move.

    This is conformalized quantile regression (Romano, Patterson and Candès, 2019). Validation adds
    its errors to a histogram, which is saved with that epoch's weights.

    >>> Quantiles([0.1, 0.9]).pinball(label[:, None] - predicted).mean()
    """

    __module__ = "spark_dl_ml.models"

    levels: Tensor
    histogram: Tensor
    rows: Tensor

    def __init__(self, probabilities: Sequence[float]) -> None:
        super().__init__()
        self.probabilities = sorted(set(probabilities))
        self.register_buffer("levels", torch.tensor(self.probabilities))
        self.register_buffer("histogram", torch.zeros(len(self.levels), 2 * _BINS + 1))
        self.register_buffer("rows", torch.zeros(()))

    def pinball(self, errors: Tensor) -> Tensor:
        """Return the loss of each error, which is a label minus a quantile."""
        return torch.maximum(self.levels * errors, (self.levels - 1) * errors)

    @torch.no_grad()
    def observe(self, errors: Tensor, weights: Tensor) -> None:
        """Note a step's errors, in units of each row's spread: (rows, labels, quantiles).

        A training step changes the network, and so ends what validation has noted.
        """
        if self.training:
            self.histogram.zero_()
            self.rows.zero_()
            return
        errors, weights = gather(errors.float()), gather(weights.float())
        bins = (errors.nan_to_num() * _SHARPNESS).asinh().mul(_DENSITY).round().clamp(-_BINS, _BINS)
        each = weights.flatten().expand(len(self.levels), -1)
        self.histogram.scatter_add_(1, bins.flatten(0, 1).T.long() + _BINS, each)
        self.rows += (weights > 0).sum(1).pow(0.75).sum()  # One row's labels err alike.

    def shifts(self) -> Tensor:
        """Return what to add to each quantile, in the unit of the errors."""
        below = self.histogram.cumsum(1)
        below = below / below[:, -1:].clamp_min(1e-30)
        missed = self.levels - self.levels.clamp(below[:, _BINS - 1], below[:, _BINS])
        by_chance = _DOUBTED_ERRORS**2 * self.levels * (1 - self.levels) / self.rows
        wanted = self.levels - missed * by_chance / (missed.square() + by_chance)
        bins = torch.searchsorted(below, wanted[:, None])[:, 0] - _BINS
        return ((bins / _DENSITY).sinh() / _SHARPNESS).where(self.rows > 0, 0)

    def pick(self, quantiles: Tensor, probabilities: Sequence[float]) -> Tensor:
        """Undo any crossing along the last axis, and return the quantiles that are asked for."""
        return quantiles.sort().values[..., list(map(self.probabilities.index, probabilities))]
