"""Groups the rows of a padded batch by length, so that little of the arithmetic is on padding."""

import math
from collections.abc import Iterator

import numpy as np


def lengths_in(mask: np.ndarray) -> np.ndarray:
    """Return where each row's padding begins. It is at least 1, as no network takes less."""
    return np.maximum(1, ((mask != 0) * np.arange(1, mask.shape[1] + 1)).max(1))


def like_lengths(
    descending: np.ndarray, call_tokens: float, most_tokens: float = math.inf
) -> Iterator[slice]:
    """Cut rows that are sorted by length into groups, each to be padded to its first.

    A call of the network costs as much as `call_tokens`, so a group ends where the next would
    save more padding than that.
    """
    start = 0
    while start < len(descending):
        longest = descending[start]
        padding = np.cumsum(longest - descending[start:])
        rows = min(np.searchsorted(padding, call_tokens, "right"), most_tokens / longest)
        yield slice(start, start := start + max(1, int(rows)))
