"""Finds the rows for which a user's function raises `InvalidRow`, by splitting its batch."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from spark_dl_ml._errors import InvalidRow, InvalidRows

T = TypeVar("T")

REMEDY = "Filter such rows out, or set handleInvalid to 'skip' or 'keep'."

Reasons = dict[int, str]
"""Why rows are invalid, by their numbers."""


def renumbered(reasons: Reasons, numbers: np.ndarray) -> Reasons:
    """Take the reasons of some chosen rows to the `numbers` that those have among all."""
    return {int(numbers[row]): reason for row, reason in reasons.items()}


def without_invalid(
    function: Callable[[np.ndarray], T], rows: np.ndarray, reasons: Reasons | None = None
) -> Iterator[tuple[np.ndarray, T]]:
    """Yield the groups of `rows` that it takes, with their results. The rest go to `reasons`."""
    try:
        result = function(rows)
    except InvalidRow as error:
        if len(rows) == 1:
            if reasons is not None:
                reasons[rows.item()] = str(error)
            return
        groups = np.array_split(rows, 2)
        named = np.array(error.invalid if isinstance(error, InvalidRows) else (), bool)
        if len(named) == len(rows) and named.any():
            # Its message is about one of them, so each is asked for its own.
            groups = [rows[~named], *(() if reasons is None else rows[named, None])]
    else:
        yield rows, result
        return
    for group in filter(len, groups):
        yield from without_invalid(function, group, reasons)
