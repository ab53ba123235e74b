"""What is known about a fit's rows: where they are, their shapes, and their labels' range."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_dl_ml._data.arrays import leaf_values
from spark_dl_ml._data.cleaning import ragged
from spark_dl_ml._data.columns import Column, Shape, Shapes
from spark_dl_ml._data.digest import Digest
from spark_dl_ml._data.moments import Moments
from spark_dl_ml._data.profile import Profile

_MOST_DISTINCT = 1024


class RowGroup(NamedTuple):
    """The valid rows of one Parquet row group that are held out, or those that are not."""

    path: str
    index: int  # type: ignore[assignment]
    rows: int
    bytes: int
    """Their size in memory."""
    held_out: bool = False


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
                raise ragged(column, ["x".join(map(str, each)) for each in both])

    def note_moments(self, more: Iterable[tuple[str, Moments]]) -> None:
        for key, moments in more:
            self.moments[key] = self.moments[key] + moments if key in self.moments else moments

    def note_range(self, key: str, values: ValueRange) -> None:
        self.ranges[key] = self.ranges.get(key, ValueRange()) | values


def count_rows(groups: Iterable[RowGroup]) -> int:
    return sum(group.rows for group in groups)
