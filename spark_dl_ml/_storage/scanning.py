"""Reads a `Dataset` where it is. One scan counts the valid rows, and another yields them."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spark_dl_ml._data.arrow_types import plain
from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.manifest import Manifest, RowGroup
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import DataError
from spark_dl_ml._storage.dataset import Dataset, open_file

_BATCH_BYTES = 1 << 21
_BATCH_ROWS_TO_DECODE = 32  # How large those become, no file says.


@dataclass(frozen=True)
class Scan:
    dataset: Dataset
    selection: Selection

    @property
    def without_listing(self) -> "Scan":
        """The same for a rank, which is told its own files and needs no others."""
        return replace(self, dataset=replace(self.dataset, files=()))

    def survey(self, files: Iterable[str]) -> Manifest:
        manifest = Manifest(self.selection.columns)
        for name in files:
            with open_file(self.dataset.location, name) as file:
                for index in range(file.num_row_groups):
                    rows, size = Counter[bool](), Counter[bool]()
                    for held_out, table in self._split(name, file, index, manifest):
                        rows[held_out] += len(table)
                        size[held_out] += table.nbytes
                    manifest.add(RowGroup(name, index, rows[h], size[h], h) for h in rows)
        return manifest

    def read(self, groups: Iterable[RowGroup]) -> Iterator[pa.Table]:
        unused = Manifest(self.selection.columns)
        split = replace(self, selection=self.selection.without_extras)._split
        for name, same_file in groupby(groups, key=lambda group: group.path):
            with open_file(self.dataset.location, name) as file:
                for group in same_file:
                    for held_out, table in split(name, file, group.index, unused):
                        if held_out == group.held_out:
                            yield table

    def first_batch(self) -> pa.RecordBatch | None:
        name = self.dataset.files[0]
        with open_file(self.dataset.location, name) as file:
            return next(self._batches(name, file, 0), None) if file.num_row_groups else None

    def _split(
        self, name: str, file: pq.ParquetFile, index: int, manifest: Manifest
    ) -> Iterator[tuple[bool, pa.Table]]:
        place = (zlib.crc32(name.encode()), index)
        return self.selection.split(self._batches(name, file, index), place, manifest)

    def _batches(self, name: str, file: pq.ParquetFile, index: int) -> Iterator[pa.RecordBatch]:
        """Read a row group in the layout in which Spark would hand it over."""
        dataset, columns = self.dataset, self.selection.columns
        stored = list(dict.fromkeys(c.name for c in columns if c.name not in dataset.partitions))
        self._check_types(name, file.schema_arrow, stored)
        rows = _rows_per_batch(file.metadata.row_group(index), stored)
        if dataset.codecs.keys() & stored:
            rows = min(rows, _BATCH_ROWS_TO_DECODE)
        for batch in file.iter_batches(rows, [index], stored, use_threads=False):
            arrays: dict[str, pa.Array] = {}
            for column in columns:
                if column.name in dataset.partitions:
                    values = pa.repeat(dataset.partition_value(name, column.name), len(batch))
                elif codec := dataset.codecs.get(column.name):
                    values = codec.decode(batch[column.name], self.selection.drop_invalid)
                else:
                    values = batch[column.name]
                arrays |= _by_key(column, values)
            yield pa.RecordBatch.from_pydict(arrays)

    def _check_types(self, name: str, schema: pa.Schema, columns: list[str]) -> None:
        for column in columns:
            expected = plain(self.dataset.stored.field(column).type)
            found = plain(schema.field(column).type) if column in schema.names else "missing"
            if str(found) != str(expected):
                raise DataError(
                    f"Column {column!r} is {expected} in the first file, but {found} in "
                    f"{name.lstrip('/')!r}. Read the files with Spark, and call fit."
                )


def _rows_per_batch(group: pq.RowGroupMetaData, columns: list[str]) -> int:
    chunks = (group.column(index) for index in range(group.num_columns))
    prefixes = tuple(f"{name}." for name in columns)
    size = sum(
        max(chunk.total_uncompressed_size, 4 * chunk.num_values)
        for chunk in chunks
        if f"{chunk.path_in_schema}.".startswith(prefixes)
    )
    return min(1 << 16, max(1, group.num_rows * _BATCH_BYTES // max(1, size)))


def _by_key(column: Column, values: pa.Array) -> dict[str, pa.Array]:
    if column.kind != "vector":
        return {column.key: values}
    fields = dict(zip((field.name for field in values.type), values.flatten(), strict=True))
    indices = fields["indices"].cast(pa.list_(pa.int32()))
    return {
        column.key: fields["values"],
        column.indices_key: pc.coalesce(indices, pa.scalar([], indices.type)),
        column.size_key: fields["size"],
    }
