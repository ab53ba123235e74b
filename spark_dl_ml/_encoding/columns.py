"""How one column of a raw table becomes numbers or a category. All fields are JSON values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from spark_dl_ml._encoding import text
from spark_dl_ml._errors import DataError, InvalidRows

# Beyond about this many spreads from the centre, a value grows only as its logarithm.
_SOFT_LIMIT = 5
_MANY_STRAYS = 32
_MICROS_PER_DAY = 86_400e6


@dataclass(frozen=True, kw_only=True)
class AsCategories:
    """Index 0 is for rare and unseen values, and the `values` count from 1."""

    name: str
    type: str
    values: list[Any]
    """None among them stands for null."""
    counts: list[int]
    """The training rows of each index."""
    indexed_as: str = ""
    """A digest of the labels that the values stand for, if they come from a `StringIndexer`."""

    def __call__(self, cells: Any) -> np.ndarray:
        if isinstance(cells, np.ndarray):
            cells = [cell if cell == cell else None for cell in cells.tolist()]  # NaN is a null.
        return np.fromiter(map(self._indices.get, cells, repeat(0)), np.int64)[:, None]

    @cached_property
    def _indices(self) -> dict[Any, int]:
        return {value: index for index, value in enumerate(self.values, start=1)}


@dataclass(frozen=True, kw_only=True)
class AsNumbers:
    """Gives a column's standardized values, and then a flag for each that was ever null."""

    name: str
    type: str
    holds: str
    """Whether the column holds "numbers" or "times"."""
    width: int
    places: list[int]
    """Which of the values that `read` gives are used."""
    center: list[float]
    spread: list[float]
    flagged: list[int]
    """The places whose nulls get a flag."""
    quantiles: list[list[float]]
    """For each result, increasing values that cut the training rows into bins. Empty if wide."""
    unreadable: list[str] = field(default_factory=list)
    """A few of the training rows' strings that were taken for nulls."""

    def __call__(self, cells: Any) -> np.ndarray:
        values = read(cells, self.name, self.type, self.holds, self.width)
        if self.type == "string":
            self._check_format(cells, values)
        scaled = standardize(values[:, self.places], self.center, self.spread)
        return np.concatenate([scaled, np.isnan(values[:, self.flagged])], 1, dtype=np.float32)

    def _check_format(self, cells: Any, values: np.ndarray) -> None:
        """Refuse a batch whose strings are mostly unreadable, beyond what a few strays explain."""
        lost = text.unreadable(cells, values)
        is_most = len(lost) > max(int(np.sum(~np.isnan(values[:, 0]))), len(values) // 10)
        if is_most and len(set(lost)) >= (_MANY_STRAYS if self.unreadable else 1):
            raise DataError(
                f"Column {self.name!r} held {self.holds} in fit, but now holds strings such as "
                f"{lost[0]!r:.40}. Write them as in fit, or make them null."
            )


def standardize(values: np.ndarray, center: Any, spread: Any) -> np.ndarray:
    """Scale the values so that none is huge. A null becomes the centre, which is 0."""
    with np.errstate(over="ignore"):
        scaled = np.nan_to_num((values - center) / spread).clip(-1e6, 1e6)
    return (_SOFT_LIMIT * np.arcsinh(scaled / _SOFT_LIMIT)).astype(np.float32)


def read(cells: Any, name: str, kind: str, holds: str, width: int) -> np.ndarray:
    """Return a row of doubles for each cell, with NaN for a null."""
    if holds == "times":
        return _calendar(text.to_times(cells) if kind == "string" else cells)
    if kind == "array":
        return _rows(cells, name, width)
    return (text.to_numbers(cells) if kind == "string" else np.asarray(cells, np.float64))[:, None]


def _calendar(cells: np.ndarray) -> np.ndarray:
    """Return the time in days, the day of the year, of the month and of the week, and the hour."""
    times = cells.astype("datetime64[us]")
    day = times.astype("datetime64[D]")
    parts = [
        times.astype(np.int64) / _MICROS_PER_DAY,
        *((day - day.astype(f"datetime64[{unit}]")).astype(np.int64) for unit in "YM"),
        (day.astype(np.int64) + 3) % 7,
        (times - day).astype(np.int64) / _MICROS_PER_DAY * 24,
    ]
    return np.where(np.isnat(times)[:, None], np.nan, np.column_stack(parts))


def _rows(cells: Sequence[Any], name: str, width: int) -> np.ndarray:
    wrong = [cell is not None and len(cell) != width for cell in cells]
    if any(wrong):
        found = len(cells[wrong.index(True)])
        raise InvalidRows(
            f"Column {name!r} had {width} values a row in fit, but has {found}.", wrong
        )
    null = np.full(width, np.nan)
    return np.array([null if cell is None else cell for cell in cells], np.float64)
