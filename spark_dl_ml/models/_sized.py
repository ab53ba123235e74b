"""The ready-made networks for plain columns, which size themselves from the data.

A saved model holds only the public classes and torch's own layers, so the helpers are functions.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from spark_dl_ml._errors import ConfigError, warn

Summary = dict[str, Any]

_MANY_IDS = 100_000
_MOST_IDS = 50_000_000
_LINKS: dict[str, Any] = {
    "log_probabilities": lambda logits: logits.log_softmax(1),
    "probabilities": torch.sigmoid,
}
# A label continues a series if their means and spreads differ by less than this share of the
# spread, and every other series differs by so many times as much.
_NEAR, _FARTHER = 0.5, 3
# A window that hardly varies is scaled by this share of its level.
_LEAST_SPREAD = 1e-3


class Sized(nn.Module):
    """Standardizes its inputs, and gives an output for each label, on that label's scale."""

    center: Tensor
    spread: Tensor
    label_center: Tensor
    label_spread: Tensor

    def __init__(self, summary: Summary) -> None:
        super().__init__()
        self.widths = [label["outputs"] for label in summary["labels"]]
        self.links = [label["link"] for label in summary["labels"]]
        means, stds = list[float](), list[float]()
        for label in summary["labels"]:
            scaled = label["kind"] == "values"
            means += label["mean"] if scaled else [0.0] * label["outputs"]
            stds += label["std"] if scaled else [1.0] * label["outputs"]
        self.register_buffer("center", torch.tensor(_joined(summary, "mean")))
        self.register_buffer("spread", _spreads(_joined(summary, "std")))
        self.register_buffer("label_center", torch.tensor(means))
        self.register_buffer("label_spread", _spreads(stds))

    def _standardized(self, inputs: Sequence[Tensor]) -> Tensor:
        return (_side_by_side(inputs, self.center.dtype) - self.center) / self.spread

    def _by_label(self, output: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self._linked(output * self.label_spread + self.label_center)

    def _linked(self, output: Tensor) -> Tensor | tuple[Tensor, ...]:
        heads = output.split(self.widths, 1)
        linked = [_LINKS.get(k, Tensor.clone)(h) for k, h in zip(self.links, heads, strict=True)]
        return linked[0] if len(linked) == 1 else tuple(linked)


class MLP(Sized):
    """A multilayer perceptron over all the features, which it standardizes.

    >>> TorchEstimator(model=MLP, modelParams={"hidden": [64]}, loss="cross_entropy")
    """

    __module__ = "spark_dl_ml.models"

    def __init__(
        self, data_summary: Summary, hidden: int | Sequence[int] = (128, 64), dropout: float = 0.0
    ) -> None:
        super().__init__(data_summary)
        self.layers = _dense_layers(len(self.center), hidden, sum(self.widths), dropout)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self._by_label(self.layers(self._standardized(inputs)))


class TabularNet(Sized):
    """An MLP with an embedding for each categorical feature.

    Those are the ones that Spark's metadata marks, as `StringIndexer` and `VectorIndexer` do, also
    within an assembled Vector; and the columns of ids that `categorical` names.

    >>> TorchEstimator(model=TabularNet, featuresCols=["age", "city_index"], loss="mse")
    """

    __module__ = "spark_dl_ml.models"

    def __init__(
        self,
        data_summary: Summary,
        hidden: int | Sequence[int] = (128, 64),
        dropout: float = 0.0,
        embeddingSize: int = 8,
        categorical: Sequence[str] = (),
    ) -> None:
        super().__init__(data_summary)
        marked = [
            count or each["columns"][0] in categorical
            for each in data_summary["inputs"]
            for count in each["categories"]
        ]
        alone = [each["columns"][0] for each in data_summary["inputs"] if len(each["columns"]) == 1]
        if unknown := set(categorical) - set(alone):
            raise ConfigError(f"categorical has {sorted(unknown)}, but featuresCols has {alone}.")
        self.ids = [place for place, is_id in enumerate(marked) if is_id]
        self.numbers = [place for place, is_id in enumerate(marked) if not is_id]
        self.embeddings = nn.ModuleList(
            _embedding(data_summary, place, embeddingSize) for place in self.ids
        )
        width = len(self.numbers) + len(self.ids) * embeddingSize
        self.layers = _dense_layers(width, hidden, sum(self.widths), dropout)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        ids = _side_by_side(inputs, torch.int64)
        pairs = zip(self.embeddings, self.ids, strict=True)
        embedded = [_look_up(layer, ids[:, place]) for layer, place in pairs]
        # Slices, since a list as an index is copied from the CPU, which a CUDA graph cannot do.
        flat, edges = self._standardized(inputs), pairwise([-1, *self.ids, len(self.center)])
        numbers = [flat[:, before + 1 : after] for before, after in edges]
        return self._by_label(self.layers(torch.cat([*numbers, *embedded], 1)))


class NeuralCF(Sized):
    """Predicts a rating or a click from two features: a user's id and an item's.

    It adds a linear map of the two embeddings' product, as in matrix factorization, to an MLP over
    both. An id beyond those that training saw counts as an average one.

    >>> TorchEstimator(model=NeuralCF, featuresCols=["user", "item"], loss="mse")
    """

    __module__ = "spark_dl_ml.models"

    def __init__(
        self,
        data_summary: Summary,
        embeddingSize: int = 16,
        hidden: int | Sequence[int] = (32,),
        dropout: float = 0.2,
    ) -> None:
        super().__init__(data_summary)
        if len(self.center) != 2:
            raise ConfigError(
                f"NeuralCF takes a user's id and an item's, but the features have "
                f"{len(self.center)} values. Use TabularNet for more."
            )
        self.users, self.items = (_embedding(data_summary, i, embeddingSize) for i in (0, 1))
        self.product = nn.Linear(embeddingSize, sum(self.widths), bias=False)
        self.layers = _dense_layers(2 * embeddingSize, hidden, sum(self.widths), dropout)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        ids = _side_by_side(inputs, torch.int64)
        user, item = _look_up(self.users, ids[:, 0]), _look_up(self.items, ids[:, 1])
        return self._by_label(self.product(user * item) + self.layers(torch.cat([user, item], 1)))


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

        windows = self._windows(_side_by_side(inputs, self.center.dtype))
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


def _spreads(stds: list[float]) -> Tensor:
    return torch.tensor([std or 1.0 for std in stds])


def _joined(summary: Summary, name: str) -> list[Any]:
    """List an entry for each value of all inputs."""
    return [value for each in summary["inputs"] for value in each[name]]


def _side_by_side(inputs: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.cat([each.reshape(each.shape[0], -1).to(dtype) for each in inputs], 1)


def _dense_layers(
    inputs: int, hidden: int | Sequence[int], outputs: int, dropout: float
) -> nn.Sequential:
    sizes = [inputs, *([hidden] if isinstance(hidden, int) else hidden)]
    layers = [(nn.Linear(*pair), nn.ReLU(), nn.Dropout(dropout)) for pair in pairwise(sizes)]
    return nn.Sequential(
        *(each for three in layers for each in three), nn.Linear(sizes[-1], outputs)
    )


def _embedding(summary: Summary, place: int, size: int) -> nn.Embedding:
    """Make the embedding for the ids at this place. Its last row is for any that is out of range.

    All rows start as zeros, so an id that training never sees keeps zeros.
    """
    least, most = _joined(summary, "min")[place], _joined(summary, "max")[place]
    count = max(_joined(summary, "categories")[place], int(most) + 1)
    if least < 0 or most != int(most) or count > _MOST_IDS:
        raise ConfigError(
            f"Feature {place} has values from {least:g} to {most:g}, but ids are whole numbers "
            "that count from 0. Index the column with StringIndexer."
        )
    usual = _joined(summary, "mean")[place] + 20 * _joined(summary, "std")[place]
    if most > max(_MANY_IDS, min(10 * summary.get("rows", most), usual)):
        warn(
            f"Feature {place} has ids up to {most:,.0f}, of which few occur, and each number up to "
            "that gets an embedding. Index the column with StringIndexer to save memory and time."
        )
    zeros = torch.zeros(count + 1, size)
    return nn.Embedding.from_pretrained(zeros, freeze=False, padding_idx=count)


def _look_up(layer: Any, ids: Tensor) -> Tensor:
    unknown = layer.padding_idx
    return layer(torch.where((ids < 0) | (ids > unknown), unknown, ids))
