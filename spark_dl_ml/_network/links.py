"""Finds whether an output holds logits or probabilities, from the activations of a trial call."""

from collections import deque
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from spark_dl_ml._network.heads import Link

_MOST_ACTIVATIONS = 32

# A much larger activation is a gate or an attention map, and not the source of this output.
_LARGEST_RATIO = 16


class Activations:
    """The latest results of sigmoids and softmaxes, and of arithmetic on probabilities alone."""

    def __init__(self, copy: Callable[[Any], Any] = lambda tensor: tensor) -> None:
        self.found = deque[tuple[Any, Link]](maxlen=_MOST_ACTIVATIONS)
        self._copy, self._probabilities = copy, deque[Any](maxlen=_MOST_ACTIVATIONS)

    def note(self, tensor: Any, link: Link) -> None:
        self.found.append((self._copy(tensor), link))
        if link == "probabilities":
            self._probabilities.append(tensor)

    def note_arithmetic(self, tensor: Any, operands: Sequence[Any]) -> None:
        """Note a mean, product or complement, if all its `operands` are probabilities."""
        if operands and {*map(id, operands)} <= {*map(id, self._probabilities)}:
            self.note(tensor, "probabilities")


def link_of(
    output: np.ndarray, recorded: Activations, to_numpy: Callable[[Any], np.ndarray]
) -> Link | None:
    activations = recorded.found
    if output.dtype.kind != "f" or not output.size:
        return None
    for link in dict.fromkeys(link for _, link in activations):
        sources = [
            to_numpy(tensor).ravel()
            for tensor, its_link in activations
            if its_link == link and prod(tensor.shape) <= _LARGEST_RATIO * output.size
        ]
        is_in_range = link != "probabilities" or 0 <= output.min() <= output.max() <= 1
        if sources and is_in_range and _is_taken_from(output.ravel(), sources):
            return link
    return _link_by_sums(output)


def _is_taken_from(values: np.ndarray, sources: list[np.ndarray]) -> bool:
    """Whether the values are the sources reshaped, sliced or joined. 0 and 1 prove little."""
    if any(np.array_equal(values, source) for source in sources):
        return True
    inner = (values != 0) & (values != 1)
    return bool(inner.any() and np.isin(values, np.concatenate(sources)).all())


def _link_by_sums(output: np.ndarray) -> Link | None:
    """Recognize a softmax that is written by hand. Keras has its classes last, and torch first."""
    for axis in (axis for axis in (-1, 1) if output.ndim > 1 and output.shape[axis] > 1):
        if (output >= 0).all() and np.allclose(output.sum(axis), 1, atol=1e-5):
            return "probabilities"
        if (output < 1e-4).all() and np.allclose(np.exp(output).sum(axis), 1, atol=1e-3):
            return "log_probabilities"
    return None
