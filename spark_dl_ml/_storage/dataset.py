"""A Parquet data set that exists already, and is read where it is."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spark_dl_ml._data.arrays import plain
from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.manifest import Manifest, RowGroup
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import DataError, summarize
from spark_dl_ml._storage import codecs, listing
from spark_dl_ml._storage.locations import Location

_NULL = "__HIVE_DEFAULT_PARTITION__"
_BATCH_BYTES = 1 << 21
_BATCH_ROWS_TO_DECODE = 32  # No file says how large they are once decoded.


@dataclass(frozen=True)
class Dataset:
    location: Location
    files: tuple[str, ...]
    """The files in order, each as what follows the location's path: empty if that is a file."""
    stored: pa.Schema
    """The first file's schema."""
    partitions: dict[str, pa.DataType]
    codecs: dict[str, codecs.Codec]
    depth: int = 0
    """How many folders of each file's name a glob has matched. As in Spark, they are no columns."""

    @classmethod
    def find(cls, location: Location) -> "Dataset":
        everything = listing.list_files(location)
        if not everything and (matched := listing.expand_glob(location)):
            location, files, depth = matched
        else:
            files, depth = listing.data_files(location, everything), 0
        if not files:
            raise DataError(f"There are no Parquet files at {location.url!r}.")
        with open_file(location, files[0]) as file:
            stored = file.schema_arrow
        found = {}
        if everything.get("/_common_metadata"):
            with open_file(location, "/_common_metadata") as file:
                if pickled := (file.metadata.metadata or {}).get(codecs.SCHEMA_KEY):
                    found = codecs.read_codecs(pickled)
        values = [_partition_values(name, depth) for name in files]
        keys = dict.fromkeys(key for each in values for key in each if key not in stored.names)
        partitions = {key: _infer_type([each.get(key) for each in values]) for key in keys}
        return cls(location, tuple(files), stored, partitions, found, depth)

    @property
    def schema(self) -> pa.Schema:
        """The schema with the partition columns, and with encoded columns as decoded."""
        fields = [
            field.with_type(self.codecs[field.name].arrow_type)
            if field.name in self.codecs
            else field
            for field in self.stored
        ]
        return pa.schema([*fields, *self.partitions.items()], self.stored.metadata)

    def partition_value(self, file: str, column: str) -> pa.Scalar:
        text = pa.array([_partition_values(file, self.depth).get(column)], pa.string())
        return text.cast(self.partitions[column])[0]


@contextmanager
def open_file(location: Location, name: str) -> Iterator[pq.ParquetFile]:
    with (
        listing.explain_errors(location),
        location.filesystem.open_input_file(location.path + name) as stream,
    ):
        try:
            # With a buffer, a large row group is not read whole.
            yield pq.ParquetFile(
                stream, buffer_size=1 << 18, pre_buffer=False, coerce_int96_timestamp_unit="us"
            )
        except pa.ArrowInvalid as error:
            raise DataError(
                f"{location.url + name!r} cannot be read as Parquet. Remove or rewrite it. "
                + summarize(error)
            ) from None


def _partition_values(name: str, depth: int) -> dict[str, str | None]:
    pairs = (part.split("=", 1) for part in name.split("/")[1 + depth : -1] if "=" in part)
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}


def _infer_type(values: list[str | None]) -> pa.DataType:
    for candidate in (pa.int64(), pa.float64(), pa.bool_(), pa.date32()):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return pa.array(values, pa.string()).cast(candidate).type
    return pa.string()


@dataclass(frozen=True)
class Scan:
    """Reads a selection of columns from a data set: once to list its row groups, then to train."""

    dataset: Dataset
    selection: Selection

    @property
    def without_listing(self) -> "Scan":
        """A copy for a rank, without the list of all files: a rank is told its own."""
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
