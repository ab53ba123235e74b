"""What the networks share. Saved models hold only torch's own layers beside the public classes."""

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
        self.register_buffer("center", torch.tensor(joined(summary, "mean")))
        self.register_buffer("spread", torch.tensor([std or 1.0 for std in joined(summary, "std")]))
        self.register_buffer("label_center", torch.tensor(means))
        self.register_buffer("label_spread", torch.tensor([std or 1.0 for std in stds]))

    def _standardized(self, inputs: Sequence[Tensor]) -> Tensor:
        return (side_by_side(inputs, self.center.dtype) - self.center) / self.spread

    def _by_label(self, output: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self._linked(output * self.label_spread + self.label_center)

    def _linked(self, output: Tensor) -> Tensor | tuple[Tensor, ...]:
        heads = output.split(self.widths, 1)
        linked = [_LINKS.get(k, Tensor.clone)(h) for k, h in zip(self.links, heads, strict=True)]
        return linked[0] if len(linked) == 1 else tuple(linked)


def joined(summary: Summary, name: str) -> list[Any]:
    """List an entry for each value of all inputs."""
    return [value for each in summary["inputs"] for value in each[name]]


def side_by_side(inputs: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.cat([each.reshape(each.shape[0], -1).to(dtype) for each in inputs], 1)


def dense_layers(
    inputs: int, hidden: int | Sequence[int], outputs: int, dropout: float
) -> nn.Sequential:
    sizes = [inputs, *([hidden] if isinstance(hidden, int) else hidden)]
    layers = [(nn.Linear(*pair), nn.ReLU(), nn.Dropout(dropout)) for pair in pairwise(sizes)]
    return nn.Sequential(
        *(each for three in layers for each in three), nn.Linear(sizes[-1], outputs)
    )


def embedding(summary: Summary, place: int, size: int) -> nn.Embedding:
    """Make the embedding for the ids at this place. Its last row is for any that is out of range.

    All rows start as zeros, so an id that training never sees keeps zeros.
    """
    least, most = joined(summary, "min")[place], joined(summary, "max")[place]
    count = max(joined(summary, "categories")[place], int(most) + 1)
    if least < 0 or most != int(most) or count > _MOST_IDS:
        raise ConfigError(
            f"Feature {place} has values from {least:g} to {most:g}, but ids are whole numbers "
            "that count from 0. Index the column with StringIndexer."
        )
    usual = joined(summary, "mean")[place] + 20 * joined(summary, "std")[place]
    if most > max(_MANY_IDS, min(10 * summary.get("rows", most), usual)):
        warn(
            f"Feature {place} has ids up to {most:,.0f}, of which few occur, and each number up to "
            "that gets an embedding. Index the column with StringIndexer to save memory and time."
        )
    zeros = torch.zeros(count + 1, size)
    return nn.Embedding.from_pretrained(zeros, freeze=False, padding_idx=count)


def look_up(layer: Any, ids: Tensor) -> Tensor:
    unknown = layer.padding_idx
    return layer(torch.where((ids < 0) | (ids > unknown), unknown, ids))
