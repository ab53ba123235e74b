"""One partition's share of staging: check its rows, write them as Parquet, and describe them."""

import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spark_dl_ml._data.arrays import leaf_values
from spark_dl_ml._data.cleaning import clean
from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.manifest import Manifest, RowGroup, ValueRange
from spark_dl_ml._data.store import Store

# A row group is the least that a worker can read, so it is small; but each of its columns has a
# fixed cost, so it grows with their number.
_GROUP_BYTES = 1 << 20
_GROUP_BYTES_PER_COLUMN = 1 << 15


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The columns that a fit reads, and which rows it holds out or drops."""

    features: tuple[Column, ...]
    labels: tuple[Column, ...]
    weight: Column | None
    indicator: Column | None
    validation_fraction: float | None
    drop_invalid: bool
    seed: int

    @property
    def targets(self) -> tuple[Column, ...]:
        return self.labels + ((self.weight,) if self.weight else ())

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.features + self.targets + ((self.indicator,) if self.indicator else ())

    @property
    def validates(self) -> bool:
        return self.indicator is not None or self.validation_fraction is not None

    def is_wider_than(self, other: "Selection") -> bool:
        pairs = zip(self.columns, other.columns, strict=True)
        return any((mine.dtype, theirs.dtype) == ("float64", "float32") for mine, theirs in pairs)


def stage_partition(
    batches: Iterable[pa.RecordBatch], partition: int, selection: Selection, store: Store
) -> Manifest:
    """Only files in the manifest count, so what a lost or duplicate attempt wrote is never read."""
    store.check_reachable()
    manifest = Manifest(selection.columns)
    random = np.random.default_rng([selection.seed, partition])
    attempt = f"{partition:05}-{uuid.uuid4().hex[:12]}.parquet"
    with ExitStack() as stack:
        train = _Writer(stack, store, f"train-{attempt}", manifest.train)
        validation = _Writer(stack, store, f"validation-{attempt}", manifest.validation)
        for batch in batches:
            cleaned = clean(batch, selection.columns, drop_invalid=selection.drop_invalid)
            table = cleaned.table
            manifest.dropped += batch.num_rows - table.num_rows
            if not table.num_rows:
                continue
            manifest.note_shapes(cleaned.shapes)
            for column in selection.targets:
                manifest.note_range(column.key, ValueRange.of(leaf_values(table[column.key])))
            if selection.validates:
                held_out = _held_out(table, selection, random)
                validation.write(table.filter(held_out))
                table = table.filter(~held_out)
            train.write(table)
    return manifest


def _held_out(table: pa.Table, selection: Selection, random: np.random.Generator) -> np.ndarray:
    if selection.indicator:
        return leaf_values(table[selection.indicator.key]) != 0
    return random.random(table.num_rows) < (selection.validation_fraction or 0)


class _Writer:
    """A Parquet file that comes to exist with its first row, and lists its row groups."""

    def __init__(self, stack: ExitStack, store: Store, name: str, groups: list[RowGroup]) -> None:
        self._stack, self._store, self._name, self._groups = stack, store, name, groups
        self._file: pq.ParquetWriter | None = None

    def write(self, table: pa.Table) -> None:
        if not table.num_rows:
            return
        if self._file is None:
            stream = self._stack.enter_context(self._store.create(self._name))
            # These files live for one fit: making them smaller costs more time than it saves.
            plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
            self._file = self._stack.enter_context(pq.ParquetWriter(stream, table.schema, **plain))
        group_bytes = max(_GROUP_BYTES, _GROUP_BYTES_PER_COLUMN * table.num_columns)
        step = max(1, table.num_rows * group_bytes // max(1, table.nbytes))
        for start in range(0, table.num_rows, step):
            group = table.slice(start, step)
            self._file.write_table(group, row_group_size=group.num_rows)
            path = self._store.path(self._name)
            self._groups.append(RowGroup(path, len(self._groups), group.num_rows, group.nbytes))
