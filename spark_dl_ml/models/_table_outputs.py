"""The `predictStep` of a tabular Model that adds each row's contributions or quantiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from spark_dl_ml.models._table import TabularEnsemble

_PATH_STEPS = 16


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
