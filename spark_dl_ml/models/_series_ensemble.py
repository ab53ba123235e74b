"""The network of `SeriesForecaster`, and its training step."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from spark_dl_ml.models._quantiles import Quantiles

CALENDAR = (24, 7, 31, 12)
"""The sizes of a period's hour, weekday, day of the month and month."""
_BLOCKS, _HIDDEN, _EFFECT_HIDDEN = 3, 128, 16
# A window is divided by its mean size, or by so many of its spreads if that is less.
_SPREADS = 30
# So many training windows lose their beginning, and as many a part of their labels.
_DAMAGED_SHARE = 0.1
# The held-out ends are one stretch of time, whose surprises only partly hold for the next.
_CARRIED_OVER = 0.6


class SeriesEnsemble(nn.Module):
    """Three N-BEATS networks (Oreshkin and others, 2020), each with another look-back.

    A period is its label, its known features and its `CALENDAR`, with NaN for what is unknown. The
    effect of the latter two is taken out of the past, and added to the forecast.

    >>> model.getModel().horizon
    """

    __module__ = "spark_dl_ml.models"

    visible: Tensor
    feature_scale: Tensor
    calendar_starts: Tensor

    def __init__(
        self,
        *,
        horizon: int,
        look_back: int,
        season: int,
        probabilities: Sequence[float],
        feature_scale: Sequence[Sequence[float]],
        draws: int,
    ) -> None:
        """`feature_scale` has each feature's mean and spread. A step `draws` windows a row."""
        super().__init__()
        self.horizon, self.look_back, self.season, self.draws = horizon, look_back, season, draws
        self.quantiles = Quantiles([*probabilities, 0.1, 0.5, 0.9])
        begins = look_back * torch.tensor([1 / 2, 1 / 4, 0])[:, None, None]
        self.register_buffer("visible", torch.arange(look_back) >= begins.floor())
        scale = torch.tensor(feature_scale, dtype=torch.float64).view(-1, 2).T.contiguous()
        self.register_buffer("feature_scale", scale)
        self.register_buffer("calendar_starts", torch.tensor([0, *CALENDAR[:-1]]).cumsum(0))
        outputs = look_back + horizon * len(self.quantiles.levels)
        sizes = len(begins), 2 * look_back + 1, _HIDDEN, _HIDDEN, outputs
        self.blocks = nn.ModuleList(_block(*sizes) for _ in range(_BLOCKS))
        self.calendar = nn.Parameter(torch.randn(sum(CALENDAR), _EFFECT_HIDDEN) / 4)
        self.features = nn.Parameter(torch.randn(2 * len(feature_scale), _EFFECT_HIDDEN) / 2)
        self.effect = nn.Parameter(torch.zeros(_EFFECT_HIDDEN))
        self.trust = nn.Parameter(torch.zeros(()))

    def forward(self, series: Tensor, floor: Tensor) -> Tensor:
        """Forecast the last `horizon` periods: (rows, periods, quantiles), none below `floor`."""
        members, _ = self.members(series[:, -self.look_back - self.horizon :])
        quantiles = members.mean(0).sort().values
        shifts = self.quantiles.shifts() * _CARRIED_OVER
        shifts = shifts - shifts[self.quantiles.probabilities.index(0.5)]  # The median stays.
        return (quantiles + shifts * self.spread(quantiles)).maximum(floor.view(-1, 1, 1))

    def spread(self, quantiles: Tensor) -> Tensor:
        return self.quantiles.pick(quantiles, [0.1, 0.9]).diff()

    def members(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Forecast each window's end: (members, rows, periods, quantiles). Also give its scale."""
        past = windows[:, : self.look_back, 0]
        known, past = ~past.isnan() & self.visible, past.nan_to_num()
        level = _mean(past[:, -self.season :], known[..., -self.season :])
        size, spread = _mean(past.abs(), known), _mean((past - level).abs(), known)
        is_telling = known.sum(2, keepdim=True) > 2
        scale = torch.where(is_telling, size.minimum(_SPREADS * spread), size) / 4
        rest, known = ((past - level) * known / (scale + 1e-300)).float(), known.float()
        roughness = (4 * spread / (size + 1e-300)).float()

        # All series share the effects. The window says how strongly this one has followed them.
        effects = self._effects(windows)
        before, after = effects.split([self.look_back, self.horizon], 1)
        centred = (before - _mean(before, known)) * known
        trust = 1 + self.trust.mul(4).exp() * _mean(rest.square(), known) * 10
        strength = ((centred * rest).sum(2, True) + trust) / (centred.square().sum(2, True) + trust)
        usual = _mean(before[:, -self.season :], known[..., -self.season :])
        rest = (rest - strength * (before - usual)) * known
        forecast = (strength * (after - usual))[..., None]
        for block in self.blocks:
            output = _run_block(block, torch.cat([rest, known, roughness], 2))
            rest = (rest - output[..., : self.look_back]) * known
            forecast = forecast + output[..., self.look_back :].unflatten(2, (self.horizon, -1))
        forecast = forecast + self.quantiles.levels.logit() * roughness[..., None] / 2
        return forecast * scale[..., None] + level[..., None], scale.amax(0)

    def _effects(self, windows: Tensor) -> Tensor:
        """Return each period's effect, which depends on no label and on no other future period."""
        features, calendar = windows[..., 1 : -len(CALENDAR)], windows[..., -len(CALENDAR) :]
        # Few periods differ in their calendar, so each of those is embedded once.
        digits = 32 ** torch.arange(len(CALENDAR), device=windows.device)
        keys, kinds = (calendar.long() * digits).sum(2).flatten().unique(return_inverse=True)
        hidden = self.calendar[keys[:, None] // digits % 32 + self.calendar_starts].sum(1)
        if not len(self.features):
            return (hidden.relu() @ self.effect).index_select(0, kinds).view(windows.shape[:2])
        past = features[:, : self.look_back].mT
        usual = _mean(past.nan_to_num(), ~past.isnan()).mT
        mean, std = self.feature_scale
        usual = usual.where(~past.isnan().all(2)[:, None], mean)
        features = features.where(~features.isnan(), usual)
        relative = (features - usual) / (features.abs() + usual.abs() + 1e-300)
        given = torch.cat([((features - mean) / std).asinh(), 2 * relative], 2).float()
        hidden = hidden.index_select(0, kinds).addmm(given.flatten(0, 1), self.features)
        return (hidden.relu() @ self.effect).view(windows.shape[:2])


def _block(members: int, *sizes: int) -> nn.ModuleDict:
    """Make an MLP for each member, side by side, whose output starts at 0.

    It is no class of ours, since a saved model may refer only to public ones.
    """
    shapes = [(members, *pair) for pair in pairwise(sizes)]
    drawn = [torch.empty(s).uniform_(-1, 1) / math.sqrt(s[1]) for s in shapes[:-1]]
    weights = nn.ParameterList([*drawn, torch.zeros(shapes[-1])])
    biases = nn.ParameterList(torch.zeros(members, 1, size) for size in sizes[1:])
    return nn.ModuleDict({"weights": weights, "biases": biases})


def _run_block(block: Any, values: Tensor) -> Tensor:
    for index, (weight, bias) in enumerate(zip(block.weights, block.biases, strict=True)):
        values = torch.baddbmm(bias, values.relu() if index else values, weight)
    return values


def _mean(values: Tensor, known: Tensor) -> Tensor:
    return (values * known).sum(-1, keepdim=True) / known.sum(-1, keepdim=True).clamp_min(1)


def train_step(network: Any, batch: tuple[Tensor, ...]) -> dict[str, Tensor]:
    """Cut windows from the series, and return their pinball loss over each series' usual error.

    Training draws where a forecast begins. Validation forecasts each series' last periods.
    """
    series, _ = batch
    horizon, look_back, device = network.horizon, network.look_back, series.device
    labels = series[:, :-horizon, 0]
    rows = torch.arange(len(series), device=device)
    origins = torch.full_like(rows, labels.shape[1] - horizon)
    if network.training:
        # A forecast begins after a label, as it will in use, and before another.
        are_known = ~labels[:, look_back - 1 :].isnan()
        chances = are_known & (are_known.cumsum(1) < are_known.sum(1, keepdim=True))
        rows = rows.repeat_interleave(network.draws)
        origins = look_back + torch.multinomial(chances + 1e-20, network.draws, True).flatten()
    periods = torch.arange(-look_back, horizon, device=device)
    windows = series[rows[:, None], origins[:, None] + periods]
    if network.training:  # This teaches it the series that have gaps, or have only just begun.
        damage, amount = torch.rand(2, len(rows), 1, device=device)
        is_cut = (damage < _DAMAGED_SHARE) & (periods < -(look_back**amount).ceil())
        is_gap = (torch.rand(windows.shape[:2], device=device) < amount / 2) & (periods < -1)
        windows[:, :, 0].masked_fill_(is_cut | (is_gap & (damage > 1 - _DAMAGED_SHARE)), torch.nan)

    members, scale = network.members(windows)
    members = members if network.training else members.mean(0, keepdim=True).sort().values
    wanted = windows[:, look_back:, 0]
    has_level = ~windows[:, look_back - network.season : look_back, 0].isnan().all(1, keepdim=True)
    counts = ~wanted.isnan() & has_level
    errors = wanted.nan_to_num()[..., None] - members
    spread = network.spread(members[0].detach())
    network.quantiles.observe(errors[0] / spread, counts & (spread[..., 0] > 0))
    # A series that hardly varies must not outweigh all others.
    unit = _usual_error(labels, network.season)[rows].maximum(scale / _SPREADS)
    errors = (errors / unit[..., None]).float()
    losses = network.quantiles.pinball(errors).mean((0, 3)) * counts
    return {"loss": losses.sum() / counts.sum().clamp_min(1), "count": counts.sum()}


def _usual_error(labels: Tensor, season: int) -> Tensor:
    """Return the error of repeating the last season, as MASE has it, but never nearly 0."""
    error = (labels[:, season:] - labels[:, :-season]).abs().nanmean(1, keepdim=True)
    spread = (labels - labels.nanmean(1, keepdim=True)).abs().nanmean(1, keepdim=True)
    least = (spread / 20).nan_to_num() + 1e-9 * labels.abs().nanmean(1, True).nan_to_num()
    return error.where(~error.isnan(), spread).nan_to_num().maximum(least) + 1e-30
