"""Networks for rows of numbers and categories."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from spark_dl_ml._errors import ConfigError
from spark_dl_ml.models import _parts as parts


class MLP(parts.Sized):
    """A multilayer perceptron over all the features, which it standardizes.

    >>> TorchEstimator(model=MLP, modelParams={"hidden": [64]}, loss="cross_entropy")
    """

    __module__ = "spark_dl_ml.models"

    def __init__(
        self,
        data_summary: parts.Summary,
        hidden: int | Sequence[int] = (128, 64),
        dropout: float = 0.0,
    ) -> None:
        super().__init__(data_summary)
        self.layers = parts.dense_layers(len(self.center), hidden, sum(self.widths), dropout)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self._by_label(self.layers(self._standardized(inputs)))


class TabularNet(parts.Sized):
    """An MLP with an embedding for each categorical feature.

    Those are the ones that Spark's metadata marks, as `StringIndexer` and `VectorIndexer` do, also
    within an assembled Vector; and the columns of ids that `categorical` names.

    >>> TorchEstimator(model=TabularNet, featuresCols=["age", "city_index"], loss="mse")
    """

    __module__ = "spark_dl_ml.models"

    def __init__(
        self,
        data_summary: parts.Summary,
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
            parts.embedding(data_summary, place, embeddingSize) for place in self.ids
        )
        width = len(self.numbers) + len(self.ids) * embeddingSize
        self.layers = parts.dense_layers(width, hidden, sum(self.widths), dropout)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        ids = parts.side_by_side(inputs, torch.int64)
        pairs = zip(self.embeddings, self.ids, strict=True)
        embedded = [parts.look_up(layer, ids[:, place]) for layer, place in pairs]
        # Slices, since a list as an index is copied from the CPU, which a CUDA graph cannot do.
        flat, edges = self._standardized(inputs), pairwise([-1, *self.ids, len(self.center)])
        numbers = [flat[:, before + 1 : after] for before, after in edges]
        return self._by_label(self.layers(torch.cat([*numbers, *embedded], 1)))
