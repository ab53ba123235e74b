"""The training step of a `TabularEnsemble`."""

from typing import Any

from torch import Tensor
from torch.nn import functional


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
