"""What `EncodeTable` learns from. Staging gathers it, and its size does not grow with the rows."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from spark_dl_ml._data.arrays import is_list
from spark_dl_ml._data.columns import Column
from spark_dl_ml._errors import DataError

MOST_CATEGORIES = 50_000
MOST_CLASSES = 10_000
LONGEST_CELL = 1000
"""The characters of a feature that are read, so that one cell cannot crowd out the others."""

_CATEGORY_BYTES = 1 << 22
_SAMPLE_ROWS = 20_000
_SAMPLE_BYTES = 1 << 24
_DRAW = "draw"


@dataclass(frozen=True)
class Extent:
    """What a sample could miss of a column."""

    nulls: int
    extremes: pa.Array
    """The least and the greatest value. Of arrays, the least and the greatest length."""

    @classmethod
    def of(cls, values: pa.ChunkedArray) -> "Extent":
        nulls = pc.sum(pc.is_null(values, nan_is_null=True)).as_py()
        compared = pc.list_value_length(values) if is_list(values.type) else values
        return cls(nulls, _extremes(compared))

    @property
    def is_one_value(self) -> bool:
        return bool(self.extremes[0] == self.extremes[1])

    def __or__(self, other: "Extent") -> "Extent":
        both = pa.concat_arrays([self.extremes, other.extremes])
        return Extent(self.nulls + other.nulls, _extremes(both))


@dataclass
class Profile:
    """Describes training rows by `Column.key`. The profiles of any parts add up to the whole's."""

    sample: pa.Table | None = None
    """The rows whose random draw is below `cutoff`."""
    cutoff: float = 1.0
    extents: dict[str, Extent] = field(default_factory=dict)
    counts: dict[str, pa.Table] = field(default_factory=dict)
    """The commonest `values` of categories and classes, with their `counts`."""
    classes: set[Any] = field(default_factory=set)
    """All values of a label that is to be indexed, those of held-out rows too."""

    def note(self, table: pa.Table, columns: Iterable[Column], draws: np.ndarray) -> None:
        """Add training rows, each with a uniform random number."""
        encoded = [column for column in columns if column.encoded_as]
        for key in (c.key for c in encoded if c.is_text and c.encoded_as == "categories"):
            cut = pc.utf8_slice_codeunits(table[key], 0, LONGEST_CELL)
            table = table.set_column(table.schema.get_field_index(key), key, cut)
        counts = {c.key: _count(table[c.key]) for c in encoded if c.encoded_as != "numbers"}
        extents = {column.key: Extent.of(table[column.key]) for column in encoded}
        sample = table.append_column(_DRAW, pa.array(draws)).filter(draws < self.cutoff)
        self.add(Profile(sample, self.cutoff, extents, counts))

    def note_classes(self, table: pa.Table, label: Column) -> None:
        self.classes.update(pc.unique(table[label.key]).to_pylist())
        self.check_classes(label)

    def check_classes(self, label: Column) -> None:
        if len(self.classes) > MOST_CLASSES:
            raise DataError(
                f"Label column {label.name!r} has more than {MOST_CLASSES:,} different values, "
                "which is too many classes. To predict a number, use TabularRegressor."
            )

    def add(self, other: "Profile") -> None:
        self.classes |= other.classes
        for key, extent in other.extents.items():
            self.extents[key] = self.extents[key] | extent if key in self.extents else extent
        for key, counts in other.counts.items():
            self.counts[key] = _add_counts([self.counts.get(key, counts[:0]), counts])
        if samples := [each.sample for each in (self, other) if each.sample is not None]:
            self._keep_lowest(pa.concat_tables(samples), min(self.cutoff, other.cutoff))

    def _keep_lowest(self, rows: pa.Table, cutoff: float) -> None:
        most = min(_SAMPLE_ROWS, max(100, len(rows) * _SAMPLE_BYTES // max(1, rows.nbytes)))
        draws = rows[_DRAW].to_numpy()
        if len(rows) > most:
            cutoff = min(cutoff, np.partition(draws, most)[most])
        self.sample, self.cutoff = rows.filter(draws < cutoff).combine_chunks(), cutoff


def _extremes(values: Any) -> pa.Array:
    return pa.array(pc.min_max(values).values(), values.type)


def _count(values: pa.ChunkedArray) -> pa.Table:
    present = values.filter(pc.invert(pc.is_null(values, nan_is_null=True)))
    return pa.Table.from_batches([pa.RecordBatch.from_struct_array(pc.value_counts(present))])


def _add_counts(parts: list[pa.Table]) -> pa.Table:
    """Add up counts, and forget the rarest values once there are far too many."""
    by_value = pa.concat_tables(parts).group_by("values", use_threads=False)
    sums = by_value.aggregate([("counts", "sum")])
    # The chunks are slices of one buffer, which a pickle would hold once for each.
    counts = pa.table({"values": sums["values"], "counts": sums["counts_sum"]}).combine_chunks()
    most = min(MOST_CATEGORIES, len(counts) * _CATEGORY_BYTES // max(1, counts.nbytes))
    if len(counts) <= 2 * most:
        return counts
    # Among equals the same values stay each time, so that their counts can grow.
    hashes = pd.util.hash_array(counts["values"].to_numpy(), categorize=False)
    return counts.take(np.lexsort([hashes, -counts["counts"].to_numpy()])[:most])
