"""What is known about a fit's rows: where they are, their shapes, and their labels' range."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from math import prod
from operator import add
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_dl_ml._data.arrays import leaf_values, to_arrays
from spark_dl_ml._data.cleaning import ragged_error
from spark_dl_ml._data.columns import Column, Shape, Shapes
from spark_dl_ml._data.digest import Digest
from spark_dl_ml._data.profile import Profile

_DENSE_VALUES = 1 << 22
_MOST_DISTINCT = 1024


class RowGroup(NamedTuple):
    """The valid rows of one Parquet row group that are held out, or those that are not."""

    path: str
    index: int  # type: ignore[assignment]
    rows: int
    bytes: int
    """Their size in memory."""
    held_out: bool = False


def count_rows(groups: Iterable[RowGroup]) -> int:
    return sum(group.rows for group in groups)


@dataclass(frozen=True)
class Totals:
    rows: int
    bytes: int

    @classmethod
    def of(cls, groups: Sequence[RowGroup]) -> "Totals":
        return cls(count_rows(groups), sum(group.bytes for group in groups))


@dataclass(frozen=True)
class ValueRange:
    """Enough about a column's values to check them as classes or weights."""

    extremes: tuple[float, ...] = ()
    """The two lowest and two highest values: two, since one may be a label that a loss ignores."""
    fraction: float | None = None
    """One value that is not a whole number, if there is any."""
    distinct: frozenset[float] | None = frozenset()
    """All the values, unless they are many."""
    has_zero_row: bool = False

    @classmethod
    def of_column(cls, column: pa.ChunkedArray) -> "ValueRange":
        values = leaf_values(column)
        if not pa.types.is_nested(column.type):
            return cls.of(values)
        rows = pc.list_parent_indices(column.combine_chunks()).to_numpy()[values != 0]
        nonzeros_per_row = np.bincount(rows, minlength=len(column))
        return replace(cls.of(values), has_zero_row=not nonzeros_per_row.all())

    @classmethod
    def of(cls, values: np.ndarray) -> "ValueRange":
        distinct = np.unique(values).astype(np.float64)
        fractions = distinct[distinct != np.floor(distinct)]
        return cls(
            tuple(np.union1d(distinct[:2], distinct[-2:]).tolist()),
            float(fractions[0]) if fractions.size else None,
            frozenset(distinct.tolist()) if distinct.size <= _MOST_DISTINCT else None,
        )

    def spans(self, value: float | None) -> bool:
        return value is not None and self.extremes[0] <= value <= self.extremes[-1]

    def __or__(self, other: "ValueRange") -> "ValueRange":
        extremes = ValueRange.of(np.array(self.extremes + other.extremes)).extremes
        both = None
        if self.distinct is not None and other.distinct is not None:
            both = self.distinct | other.distinct
        zero_row = self.has_zero_row or other.has_zero_row
        few = both if both and len(both) <= _MOST_DISTINCT else None
        return ValueRange(extremes, self.fraction or other.fraction, few, zero_row)


@dataclass(frozen=True)
class Moments:
    """The mean, spread and extremes of each of a column's values. Those of parts add up."""

    rows: float
    """Their number, or their total weight."""
    mean: np.ndarray
    squares: np.ndarray
    """The sum of the squared distances from `mean`."""
    least: np.ndarray
    most: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray | None = None) -> "Moments":
        flat = values.reshape(len(values), -1).astype(np.float64)
        rows = len(flat) if weights is None else float(weights.sum())
        mean = np.average(flat, 0, weights)
        variance = np.average(np.square(flat - mean), 0, weights)
        return cls(rows, mean, variance * rows, flat.min(0), flat.max(0))

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.squares / self.rows)

    def __add__(self, other: "Moments") -> "Moments":
        rows, gap = self.rows + other.rows, other.mean - self.mean
        return Moments(
            rows,
            self.mean + gap * other.rows / rows,
            self.squares + other.squares + gap**2 * self.rows * other.rows / rows,
            np.minimum(self.least, other.least),
            np.maximum(self.most, other.most),
        )


def measure(
    table: pa.Table, columns: Iterable[Column], shapes: Shapes, weight: Column | None = None
) -> Iterator[tuple[str, Moments]]:
    """Measure the columns of numbers, a few rows at a time, since a sparse Vector becomes dense."""

    def of(rows: pa.Table, column: Column) -> Moments:
        weights = leaf_values(rows[weight.key]).astype(np.float64) if weight else None
        return Moments.of(to_arrays(rows, [column], shapes)[column.key], weights)

    table = table.filter(leaf_values(table[weight.key]) > 0) if weight else table
    for column in (each for each in columns if _is_measured(each) and len(table)):
        step = max(1, _DENSE_VALUES // prod(shapes[column.key]))
        slices = (table.slice(start, step) for start in range(0, len(table), step))
        yield column.key, reduce(add, (of(rows, column) for rows in slices))


def _is_measured(column: Column) -> bool:
    return not (column.kind == "free" or column.is_text or column.encoded_as)


@dataclass
class Manifest:
    """Describes a fit's rows. Each task fills one for its partition, and the driver merges them."""

    columns: tuple[Column, ...]
    train: list[RowGroup] = field(default_factory=list)
    validation: list[RowGroup] = field(default_factory=list)
    shapes: dict[str, Shape] = field(default_factory=dict)
    ranges: dict[str, ValueRange] = field(default_factory=dict)
    dropped: int = 0
    digest: Digest = field(default_factory=Digest)
    moments: dict[str, Moments] = field(default_factory=dict)
    """Statistics of the training rows. Like `digest`, they are there only if the selection asks."""
    class_counts: Counter[int] = field(default_factory=Counter)
    profile: Profile = field(default_factory=Profile)
    first_rows: pa.Table | None = None
    """A few training rows, where the driver cannot read any itself."""

    @classmethod
    def merged(cls, columns: tuple[Column, ...], parts: Iterable["Manifest"]) -> "Manifest":
        whole = cls(columns)
        for part in parts:
            whole.add(part.train + part.validation)
            whole.dropped += part.dropped
            whole.digest += part.digest
            whole.class_counts += part.class_counts
            whole.profile.add(part.profile)
            whole.first_rows = whole.first_rows or part.first_rows
            whole.note_shapes(part.shapes)
            whole.note_moments(part.moments.items())
            for key, values in part.ranges.items():
                whole.note_range(key, values)
        return whole

    @property
    def totals(self) -> dict[bool, Totals]:
        """How much is held out, and how much is not. Ranks need no more of the whole."""
        return {False: Totals.of(self.train), True: Totals.of(self.validation)}

    def add(self, groups: Iterable[RowGroup]) -> None:
        for group in groups:
            (self.validation if group.held_out else self.train).append(group)

    def note_shapes(self, shapes: Shapes) -> None:
        for column in self.columns:
            shape = shapes.get(column.key)
            if shape is not None and self.shapes.setdefault(column.key, shape) != shape:
                both = sorted([self.shapes[column.key], shape])
                raise ragged_error(column, ["x".join(map(str, each)) for each in both])

    def note_moments(self, more: Iterable[tuple[str, Moments]]) -> None:
        for key, moments in more:
            self.moments[key] = self.moments[key] + moments if key in self.moments else moments

    def note_range(self, key: str, values: ValueRange) -> None:
        self.ranges[key] = self.ranges.get(key, ValueRange()) | values
