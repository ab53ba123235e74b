"""The network of `TabularClassifier` and `TabularRegressor`, and its training step."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from spark_dl_ml._errors import ConfigError
from spark_dl_ml.models._dense import Summary

# A category of so many training rows is hidden half of the time, and a commoner one less often.
_HIDDEN_ROWS = 3
# The moving average reaches back over about this share of the steps so far.
_AVERAGED_SHARE = 1 / 8
_LEAST_RELATIVE_SPREAD = 1e-4


class TabularEnsemble(nn.Module):
    """Small MLPs side by side, over shared embeddings of what `EncodeTable` gives.

    A number's embedding is piecewise linear between its quantiles. Training hides some categories,
    which teaches it the unseen ones. Outside training it uses a moving average of its weights.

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
        (numbers, categories), (label,) = data_summary["inputs"], data_summary["labels"]
        self.members, self.rows = members, data_summary["rows"]
        self.classifies = label["kind"] == "classes"
        self.is_scaled = label["kind"] == "values"
        scale = [label["mean"], [std or 1.0 for std in label["std"]]]
        self.register_buffer("label_scale", torch.tensor(scale))
        self._embed_numbers(numbers["quantiles"], embeddingSize)
        self._embed_categories(categories["counts"], embeddingSize)

        width = (len(self.binned) + len(self.offsets)) * embeddingSize + len(self.plain)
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
        self, numbers: Tensor, categories: Tensor, *, with_members: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the mean output, and `with_members` also each one's: (members, rows, outputs)."""
        weights = self._weights()
        embedded = self._embedded(numbers, categories, weights)
        values = functional.linear(embedded, weights["first.weight"], weights["first.bias"])
        values = values.unflatten(1, (self.members, -1)).transpose(0, 1)
        for index in range(len(self.weights)):
            given = values.relu() if index == 0 else values
            values = torch.baddbmm(weights[f"biases.{index}"], given, weights[f"weights.{index}"])
            if index < len(self.weights) - 1:
                values = values.relu() + given if values.shape == given.shape else values.relu()
        values = values.to(self.label_scale.dtype)
        if self.is_scaled:
            values = values * self.label_scale[1] + self.label_scale[0]
        if self.classifies:  # The logarithm of the mean probability.
            mean = values.log_softmax(2).logsumexp(0) - math.log(self.members)
        else:
            mean = values.mean(0)
        return (mean, values) if with_members else mean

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

    def _embedded(self, numbers: Tensor, categories: Tensor, weights: dict[str, Tensor]) -> Tensor:
        binned = numbers.index_select(1, self.binned).clamp(self.ends[0], self.ends[1])
        filled = (binned.T[:, :, None] - self.edges).div_(self.widths).clamp(0, 1).sub_(self.usual)
        of_numbers = torch.bmm(filled, weights["embed_bins"]).transpose(0, 1)
        of_numbers = of_numbers + binned[:, :, None] * weights["embed_slopes"]
        if self.training:
            chance = self.hiding[categories + self.offsets]
            categories = categories * (torch.rand_like(chance) > chance)
        of_categories = functional.embedding(categories + self.offsets, weights["embed_categories"])
        plain = numbers.index_select(1, self.plain)
        return torch.cat([of_numbers.flatten(1), of_categories.flatten(1), plain], 1)

    def _weights(self) -> dict[str, Tensor]:
        """In training, update the averages and return the parameters. Else return the averages."""
        named: dict[str, Tensor] = dict(self.named_parameters())
        rate = 1 / (1 + _AVERAGED_SHARE * self.updates)
        averages = {name: self.get_buffer(_average_of(name)) for name in named}
        if not self.training:  # The last step has come after the last update.
            return {name: averages[name].lerp(each, rate) for name, each in named.items()}
        with torch.no_grad():
            for name, each in named.items():
                averages[name].lerp_(each, rate)
            self.updates += 1
        return named


def train_step(network: Any, batch: tuple[Tensor, ...]) -> Tensor:
    """Return each row's loss. Members train each by itself, but only their mean is validated."""
    numbers, categories, label = batch[:3]
    mean, members = network(numbers, categories, with_members=True)
    outputs = members if network.training else mean[None]
    if network.classifies:
        labels = label[:, None].expand(-1, len(outputs))
        by_member = functional.cross_entropy(outputs.permute(1, 2, 0), labels, reduction="none")
        losses = by_member.mean(1)
    else:
        losses = ((outputs[:, :, 0] - label) / network.label_scale[1]).square().mean(0)
    if not network.training:
        return losses
    # A Gaussian prior on the embeddings. In a regression it weighs in relative to the noise.
    squares = network.embed_bins.square().sum() + network.embed_categories.square().sum()
    prior = squares / network.rows
    return losses + prior * (1 if network.classifies else losses.detach())


def _is_huge_offset(mean: float, std: float) -> bool:
    """Whether float32 would round a label, such as a timestamp, by a part of its spread."""
    return std < _LEAST_RELATIVE_SPREAD * abs(mean)


def _average_of(name: str) -> str:
    return f"average_{name.replace('.', '_')}"
