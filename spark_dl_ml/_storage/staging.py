"""Staged Parquet files: writing one partition's rows, and reading row groups back."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq

from spark_dl_ml._data.manifest import Manifest, RowGroup
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._storage.store import FileStore

# A row group is the least that a worker can read, so it is small; but each of its columns has a
# fixed cost, so it grows with their number.
_GROUP_BYTES = 1 << 20
_GROUP_BYTES_PER_COLUMN = 1 << 15

FOLDERS = {False: "train", True: "validation"}
"""The folders by whether their rows are held out. Each is a plain Parquet data set."""


def stage_partition(
    batches: Iterable[pa.RecordBatch], partition: int, selection: Selection, store: FileStore
) -> Manifest:
    """Write a partition's rows. Only files in the manifest count, so a retry adds no row twice."""
    store.check_reachable()
    manifest = Manifest(selection.columns)
    attempt = f"{partition:05}-{uuid.uuid4().hex[:12]}.parquet"
    with closing(RowGroupWriter(store, selection)) as writer:
        for held_out, table in selection.split(batches, (partition,), manifest):
            writer.write(f"{FOLDERS[held_out]}/{attempt}", table, held_out)
    manifest.add(group for groups in writer.groups.values() for group in groups)
    return manifest


def in_groups(table: pa.Table) -> Iterator[pa.Table]:
    """Cut a table as its row groups are cut."""
    group_bytes = max(_GROUP_BYTES, _GROUP_BYTES_PER_COLUMN * table.num_columns)
    step = max(1, table.num_rows * group_bytes // max(1, table.nbytes))
    return (table.slice(start, step) for start in range(0, table.num_rows, step))


def read_staged(store: FileStore, groups: Iterable[RowGroup]) -> Iterator[pa.Table]:
    for name, same_file in groupby(groups, key=lambda group: group.path):
        with store.open(name) as stream:
            file = pq.ParquetFile(stream)
            for group in same_file:
                # A rank has only the cores that Spark gave it.
                yield file.read_row_group(group.index, use_threads=False)


class RowGroupWriter:
    """Appends rows to Parquet files in a store, and lists each file's row groups."""

    def __init__(self, store: FileStore, selection: Selection) -> None:
        self._store = store
        self._nullable = {column.key for column in selection.columns if column.nullable}
        self._open = ExitStack()
        self._files: dict[str, pq.ParquetWriter] = {}
        self.groups: dict[str, list[RowGroup]] = {}

    def write(self, name: str, table: pa.Table, held_out: bool) -> None:
        fields = (f if f.name in self._nullable else _required(f) for f in table.schema)
        table = table.cast(pa.schema(fields))
        groups = self.groups.setdefault(name, [])
        with self._store.explain_errors("write to"):
            if name not in self._files:
                self._files[name] = self._create(name, table.schema)
            for rows in in_groups(table):
                self._files[name].write_table(rows, row_group_size=len(rows))
                groups.append(RowGroup(name, len(groups), len(rows), rows.nbytes, held_out))

    def close(self) -> None:
        self._open.close()

    def _create(self, name: str, schema: pa.Schema) -> pq.ParquetWriter:
        stream = self._open.enter_context(self._store.create(name))
        # These files live for one fit: making them smaller costs more time than it saves.
        plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        return self._open.enter_context(pq.ParquetWriter(stream, schema, **plain))


def _required(field: pa.Field) -> pa.Field:
    """Mark a field as without nulls, which reads faster. Cleaning leaves none outside a struct."""
    if pa.types.is_list(field.type):
        field = field.with_type(pa.list_(_required(field.type.value_field)))
    return field.with_nullable(False)
