"""The networks of `TabularClassifier` and `TabularRegressor`, and their steps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional

from spark_dl_ml._errors import ConfigError
from spark_dl_ml.models._quantiles import Quantiles
from spark_dl_ml.models._sized import Summary

# A category of so many training rows is hidden half of the time, and a commoner one less often.
_HIDDEN_ROWS = 3
# The moving average reaches back over about this share of the steps so far.
_AVERAGED_SHARE = 1 / 8
_LEAST_RELATIVE_SPREAD = 1e-4
_HIDDEN_TERMS = 0.3
# Most terms say nothing of the label, so their prior is so many times narrower in variance.
_TERM_PRIOR = 4
_MEMBERS_FOR_ERRORS = 4

Weights = dict[str, Tensor]


_PATH_STEPS = 16


class TabularEnsemble(nn.Module):
    """Small MLPs side by side, over shared embeddings of what `EncodeTable` gives.

    A number's embedding is piecewise linear between its quantiles, and a text's is the sum of its
    terms', weighted by their rarity. Training hides some categories, which teaches it the unseen
    ones. Outside training it uses a moving average of its weights.

    >>> TorchEstimator(model=TabularEnsemble, preprocess=EncodeTable(), loss="mse")
    """

    __module__ = "spark_dl_ml.models"

    binned: Tensor
    plain: Tensor
    edges: Tensor
    widths: Tensor
    ends: Tensor
    usual: Tensor
    offsets: Tensor
    hiding: Tensor
    label_scale: Tensor
    updates: Tensor
    rarity: Tensor
    texts: Sequence[tuple[int, int]] = ()
    """For each column of text, the width of its input and where its terms' embeddings begin."""

    def __init__(
        self,
        data_summary: Summary,
        hidden: int | Sequence[int] = (32, 32),
        members: int = 8,
        embeddingSize: int = 8,
    ) -> None:
        super().__init__()
        if "quantiles" not in data_summary["inputs"][0] or len(data_summary["labels"]) != 1:
            raise ConfigError("TabularEnsemble needs one label, and preprocess=EncodeTable().")
        (numbers, categories, *texts), (label,) = data_summary["inputs"], data_summary["labels"]
        self.members, self.rows = members, data_summary["rows"]
        self.classifies = label["kind"] == "classes"
        self.is_scaled = label["kind"] == "values"
        scale = [label["mean"], [std or 1.0 for std in label["std"]]]
        self.register_buffer("label_scale", torch.tensor(scale))
        self._embed_numbers(numbers["quantiles"], embeddingSize)
        self._embed_categories(categories["counts"], embeddingSize)
        for each in texts:
            self._embed_terms(each["shares"], each["widths"], embeddingSize)

        embedded = len(self.binned) + len(self.offsets) + len(self.texts)
        width = embedded * embeddingSize + len(self.plain)
        sizes = [*([hidden] if isinstance(hidden, int) else hidden), label["outputs"]]
        self.first = nn.Linear(width, members * sizes[0])
        self.weights = nn.ParameterList(
            torch.empty(members, *pair).uniform_(-1, 1) / math.sqrt(pair[0])
            for pair in pairwise(sizes)
        )
        self.biases = nn.ParameterList(torch.zeros(members, 1, size) for size in sizes[1:])
        self.register_buffer("updates", torch.zeros(()))
        for name, parameter in self.named_parameters():
            self.register_buffer(_average_of(name), parameter.detach().clone())
        if self.is_scaled and any(map(_is_huge_offset, label["mean"], label["std"])):
            self.double()
            self.label_scale = torch.tensor(scale, dtype=torch.float64)

    def forward(
        self, numbers: Tensor, categories: Tensor, *terms: Tensor, with_members: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the mean output, and `with_members` also each one's: (members, rows, outputs)."""
        weights = self.weights_in_use()
        embedded = self.embed(weights, numbers, categories, *terms)
        mean, members = self.later_layers(weights, self.first_layer(weights, embedded))
        return (mean, members) if with_members else mean

    def first_layer(self, weights: Weights, embedded: Tensor) -> Tensor:
        """Return (units, rows). With the rows last, the members' small layers are quicker."""
        return torch.addmm(weights["first.bias"][:, None], weights["first.weight"], embedded.T)

    def later_layers(self, weights: Weights, values: Tensor) -> tuple[Tensor, Tensor]:
        given = values.relu().unflatten(0, (self.members, -1))
        for index in range(len(self.weights)):
            bias, weight = weights[f"biases.{index}"].mT, weights[f"weights.{index}"].mT
            values = torch.baddbmm(bias, weight, given)
            if index < len(self.weights) - 1:
                given = values.relu() + given if values.shape == given.shape else values.relu()
        values = values.to(self.label_scale.dtype)
        if self.classifies:  # The logarithm of the mean probability.
            return values.log_softmax(1).logsumexp(0).T - math.log(self.members), values.mT
        values = values.mT
        if self.is_scaled:
            values = values * self.label_scale[1] + self.label_scale[0]
        return values.mean(0), values

    def embed(
        self, weights: Weights, numbers: Tensor, categories: Tensor, *terms: Tensor
    ) -> Tensor:
        """Embed the numbers, the categories and the texts, and add the numbers that stay plain."""
        binned = numbers.index_select(1, self.binned).clamp(self.ends[0], self.ends[1])
        filled = (binned.T[:, None] - self.edges.mT).div_(self.widths.mT).clamp_(0, 1)
        steps = weights["embed_bins"]
        of_numbers = torch.baddbmm(-(self.usual @ steps).mT, steps.mT, filled).permute(2, 0, 1)
        of_numbers = of_numbers.addcmul(binned[:, :, None], weights["embed_slopes"])
        if self.training:
            chance = self.hiding[categories + self.offsets]
            categories = categories * (torch.rand_like(chance) > chance)
        of_categories = functional.embedding(categories + self.offsets, weights["embed_categories"])
        of_texts = self._of_texts(weights["terms"], *terms) if terms else []
        plain = numbers.index_select(1, self.plain)
        return torch.cat([of_numbers.flatten(1), of_categories.flatten(1), *of_texts, plain], 1)

    def by_embedded_value(self, numbers: Any, categories: Any, texts: Any) -> Tensor:
        """Given an index for each input, return that of each value that `embed` makes."""
        numbers, others = map(self.binned.new_tensor, (numbers, [*categories, *texts]))
        embedded = torch.cat([numbers[self.binned], others])
        size = self.embed_slopes.shape[1]
        return torch.cat([embedded.repeat_interleave(size), numbers[self.plain]])

    def typical(self, weights: Weights) -> Tensor:
        """Embed a row with the median numbers, each column's mean category, and empty texts."""
        rows = (1 / self.hiding - 1 + 1e-6)[:, None]
        tables = (weights["embed_categories"] * rows, rows)
        parts = (each.tensor_split(self.offsets[1:].tolist()) for each in tables)
        means = torch.stack([sums.sum(0) / n.sum() for sums, n in zip(*parts, strict=True)])
        numbers = means.new_zeros(1, len(self.binned) + len(self.plain))
        # Each column's category is then its own row of `means`.
        categories = torch.arange(len(means), device=means.device) - self.offsets[None]
        terms = [self.offsets.new_zeros(1, sum(width for width, _ in self.texts))]
        with_means = weights | {"embed_categories": means}
        return self.embed(with_means, numbers, categories, *terms * bool(self.texts))

    def prior(self) -> Tensor:
        """Return each row's part of a Gaussian prior on the embeddings."""
        squares = self.embed_bins.square().sum() + self.embed_categories.square().sum()
        return (
            squares + (_TERM_PRIOR * self.terms.square().sum() if self.texts else 0)
        ) / self.rows

    def _embed_numbers(self, quantiles: list[list[float]], size: int) -> None:
        binned = [place for place, edges in enumerate(quantiles) if edges]
        plain = [place for place, edges in enumerate(quantiles) if not edges]
        bins = torch.tensor([len(quantiles[place]) - 1.0 for place in binned]).reshape(-1, 1, 1)
        most = max([2, *map(len, quantiles)]) - 1
        # A bin that is only padding is infinitely wide, and so never begins to fill.
        widths = torch.full((len(binned), 1, most), math.inf)
        edges = torch.zeros(len(binned), 1, most)
        ends = torch.zeros(2, len(binned))
        for row, place in enumerate(binned):
            own = torch.tensor(quantiles[place], dtype=edges.dtype)
            edges[row, 0, : len(own) - 1], widths[row, 0, : len(own) - 1] = own[:-1], own.diff()
            ends[:, row] = own[[0, -1]]
        buffers = {"edges": edges, "widths": widths.clamp_min(1e-20), "ends": ends}
        buffers["usual"] = (1 - (torch.arange(most) + 0.5) / bins).clamp_min(0)
        buffers |= {"binned": torch.tensor(binned).long(), "plain": torch.tensor(plain).long()}
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)
        self.embed_bins = nn.Parameter(torch.randn(len(binned), most, size) / bins.sqrt())
        self.embed_slopes = nn.Parameter(torch.randn(len(binned), size) / 2)

    def _embed_categories(self, counts: list[list[int]], size: int) -> None:
        rows = torch.tensor([count for each in counts for count in each])
        self.register_buffer("offsets", torch.tensor([0, *accumulate(map(len, counts[:-1]))]))
        self.register_buffer("hiding", _HIDDEN_ROWS / (_HIDDEN_ROWS + rows))
        self.embed_categories = nn.Parameter(torch.randn(len(rows), size) / 10)

    def _embed_terms(self, shares: list[list[float]], widths: list[int], size: int) -> None:
        self.texts = list(zip(widths, accumulate(map(len, shares), initial=-1), strict=False))
        self.register_buffer("rarity", 1 - torch.cat([torch.tensor(s) for s in shares]).log())
        self.terms = nn.Parameter(torch.zeros(len(self.rarity), size))

    def _of_texts(self, table: Tensor, terms: Tensor) -> Iterator[Tensor]:
        by_column = terms.split([width for width, _ in self.texts], 1)
        for own, (_, offset) in zip(by_column, self.texts, strict=True):
            rows, places = own.nonzero(as_tuple=True)
            indices = own[rows, places] + offset
            rarity = self.rarity[indices]
            norms = rarity.new_zeros(len(own)).index_add_(0, rows, rarity.square()).sqrt()
            weight = functional.dropout(rarity / norms[rows], _HIDDEN_TERMS, self.training)
            parts = table.index_select(0, indices) * weight[:, None]
            yield parts.new_zeros(len(own), table.shape[1]).index_add(0, rows, parts)

    def weights_in_use(self) -> Weights:
        """In training, update the averages and return the parameters. Else return the averages."""
        named: Weights = dict(self.named_parameters())
        rate = 1 / (1 + _AVERAGED_SHARE * self.updates)
        averages = {name: self.get_buffer(_average_of(name)) for name in named}
        if not self.training:  # The last step has come after the last update.
            return {name: averages[name].lerp(each, rate) for name, each in named.items()}
        with torch.no_grad():
            for name, each in named.items():
                averages[name].lerp_(each, rate)
            self.updates += 1
        return named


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
        self.errors = TabularEnsemble(of_errors, **sizes | {"members": _MEMBERS_FOR_ERRORS})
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
    inputs, label, _ = _split(network, batch)
    mean, members = network(*inputs, with_members=True)
    return _point_losses(network, mean, members, label)


def ranges_train_step(network: Any, batch: tuple[Tensor, ...]) -> Tensor:
    """Return each row's loss: that of the prediction, plus the quantiles' pinball loss."""
    inputs, label, weight = _split(network.point, batch)
    mean, members = network(*inputs, with_members=True)
    offsets, spread = network.offsets(inputs)
    error = (label[:, None] - mean.detach()) / network.point.label_scale[1]
    errors = error - (offsets if network.training else offsets.mean(0, keepdim=True))
    network.quantiles.observe((errors[0] / spread)[:, None], weight[:, None])
    losses = network.quantiles.pinball(errors).mean((0, 2))
    if network.training:
        losses = losses + network.errors.prior() * losses.detach()
    return _point_losses(network.point, mean, members, label) + losses


def _split(network: Any, batch: tuple[Tensor, ...]) -> tuple[Sequence[Tensor], Tensor, Tensor]:
    """Return the inputs, the label and the weight."""
    label, *weight = batch[(count := 3 if network.texts else 2) :]
    return batch[:count], label, weight[0] if weight else torch.ones_like(label)


def _point_losses(network: Any, mean: Tensor, members: Tensor, label: Tensor) -> Tensor:
    """Return each row's loss. Members train each by itself, but only their mean is validated."""
    outputs = members if network.training else mean[None]
    if network.classifies:
        labels = label.expand(len(outputs), -1)
        losses = functional.cross_entropy(outputs.mT, labels, reduction="none").mean(0)
    else:
        losses = ((outputs[:, :, 0] - label) / network.label_scale[1]).square().mean(0)
    if not network.training:
        return losses
    # In a regression the prior weighs in relative to the noise.
    return losses + network.prior() * (1 if network.classifies else losses.detach())


def _is_huge_offset(mean: float, std: float) -> bool:
    """Whether float32 would round a label, such as a timestamp, by a part of its spread."""
    return std < _LEAST_RELATIVE_SPREAD * abs(mean)


def _average_of(name: str) -> str:
    return f"average_{name.replace('.', '_')}"


@dataclass(frozen=True, kw_only=True)
class TabularOutputs:
    """Returns the network's output, and then the contributions and the quantiles if asked.

    Contributions are integrated gradients (Sundararajan, Taly and Yan, 2017), along the straight
    path from a typical row's embeddings to this row's.

    >>> model.setContributionsCol("why").transform(rows)
    """

    __module__ = "spark_dl_ml.models"

    keys: Sequence[str]
    """The columns' names, and last the key of the base value. Empty for no contributions."""
    owners: Sequence[Sequence[int]]
    """The place in `keys` of each number, each category and each text."""
    thresholds: Sequence[float]
    probabilities: Sequence[float]

    def __call__(self, network: Any, inputs: tuple[Tensor, ...]) -> tuple[Any, ...]:
        results = [output := network(*inputs)]
        if self.keys:
            shares = self._shares(getattr(network, "point", network), inputs, output)
            results.append(_as_maps(self.keys, shares.cpu().numpy()))
        if self.probabilities:
            results.append(network.quantiles_around(output, inputs, self.probabilities))
        return tuple(results)

    def _shares(self, network: TabularEnsemble, inputs: Sequence[Tensor], output: Tensor) -> Tensor:
        score = self._predicted(output.double())
        weights = network.weights_in_use()
        typical, own = network.typical(weights), network.embed(weights, *inputs)
        # The first layer is linear. So the path can begin behind it, whatever the table's width.
        start, end = (network.first_layer(weights, each) for each in (typical, own))
        gradient = torch.zeros_like(end)
        with torch.enable_grad():
            for step in range(_PATH_STEPS):
                point = start.lerp(end, (step + 0.5) / _PATH_STEPS).requires_grad_()
                value = (network.later_layers(weights, point)[0] * score).sum()
                gradient += torch.autograd.grad(value, point)[0] / _PATH_STEPS
        by_value = (gradient.T @ weights["first.weight"] * (own - typical)).double()
        shares = by_value.new_zeros(len(own), len(self.keys) - 1)
        shares.index_add_(1, network.by_embedded_value(*self.owners), by_value)

        base = (network.later_layers(weights, start)[0] * score).sum(1, keepdim=True)
        # What a sum of few steps misses of the integral is spread by the shares' sizes.
        missed = (output * score).sum(1, keepdim=True) - base - shares.sum(1, keepdim=True)
        return torch.cat([shares + missed * functional.normalize(shares.abs(), 1), base], 1)

    def _predicted(self, output: Tensor) -> Tensor:
        """Mark the output that is each row's prediction, or its predicted class's score."""
        if self.thresholds:
            output = output - output.new_tensor(self.thresholds).log()
        return torch.zeros_like(output).scatter_(1, output.argmax(1, keepdim=True), 1)


def _as_maps(keys: Sequence[str], values: np.ndarray) -> pa.Array:
    starts = np.arange(0, values.size + 1, len(keys), dtype=np.int32)
    places = np.tile(np.arange(len(keys)), len(values))
    return pa.MapArray.from_arrays(starts, pa.array(keys).take(places), values.ravel())
