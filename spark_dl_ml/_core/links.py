"""Tells from a trial batch whether an output is probabilities, or their logarithms."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from spark_dl_ml._core.heads import Link

Activation = tuple[Any, Link]
"""The tensor that a sigmoid or a softmax gave during the trial, and what it holds."""

MOST_ACTIVATIONS = 32
"""Only the last so many of a trial are kept."""

# A much larger activation is a gate or an attention map, and not the source of this output.
_LARGEST_RATIO = 16


def link_of(
    output: np.ndarray, activations: Sequence[Activation], to_numpy: Callable[[Any], np.ndarray]
) -> Link | None:
    if output.dtype.kind != "f" or not output.size:
        return None
    for link in dict.fromkeys(link for _, link in activations):
        sources = [
            to_numpy(tensor).ravel()
            for tensor, its_link in activations
            if its_link == link and prod(tensor.shape) <= _LARGEST_RATIO * output.size
        ]
        if sources and _is_taken_from(output.ravel(), sources):
            return link
    return _link_by_sums(output)


def _is_taken_from(values: np.ndarray, sources: list[np.ndarray]) -> bool:
    """Whether they were only reshaped, sliced, joined or cast. Zeros and ones prove little."""
    if any(np.array_equal(values, source) for source in sources):
        return True
    inner = (values != 0) & (values != 1)
    return bool(inner.any() and np.isin(values, np.concatenate(sources)).all())


def _link_by_sums(output: np.ndarray) -> Link | None:
    """For a softmax that is written by hand. Keras has its classes last, and torch first."""
    for axis in (axis for axis in (-1, 1) if output.ndim > 1 and output.shape[axis] > 1):
        if (output >= 0).all() and np.allclose(output.sum(axis), 1, atol=1e-5):
            return "probabilities"
        if (output < 1e-4).all() and np.allclose(np.exp(output).sum(axis), 1, atol=1e-3):
            return "log_probabilities"
    return None
