"""Neural collaborative filtering."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from spark_dl_ml._errors import ConfigError
from spark_dl_ml.models import _parts as parts


class NeuralCF(parts.Sized):
    """Predicts a rating or a click from two features: a user's id and an item's.

    It adds a linear map of the two embeddings' product, as in matrix factorization, to an MLP over
    both. An id beyond those that training saw counts as an average one.

    >>> TorchEstimator(model=NeuralCF, featuresCols=["user", "item"], loss="mse")
    """

    __module__ = "spark_dl_ml.models"

    def __init__(
        self,
        data_summary: parts.Summary,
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
        self.users, self.items = (parts.embedding(data_summary, i, embeddingSize) for i in (0, 1))
        self.product = nn.Linear(embeddingSize, sum(self.widths), bias=False)
        self.layers = parts.dense_layers(2 * embeddingSize, hidden, sum(self.widths), dropout)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        ids = parts.side_by_side(inputs, torch.int64)
        user, item = parts.look_up(self.users, ids[:, 0]), parts.look_up(self.items, ids[:, 1])
        return self._by_label(self.product(user * item) + self.layers(torch.cat([user, item], 1)))
