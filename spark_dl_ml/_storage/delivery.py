"""Takes rows to their ranks where machines share no folder.

A first pass only lists the row groups that staging would write. A second cuts each partition into
a Parquet file for each rank, and sends the files as rows of a DataFrame. So a rank trains on the
very rows, in the very order, that it would have read from a store.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spark_dl_ml._data import sharding
from spark_dl_ml._data.manifest import Manifest, RowGroup
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import DataError
from spark_dl_ml._storage.lazy_files import SMALL_BYTES, join, split
from spark_dl_ml._storage.staging import FOLDERS, RowGroupWriter, in_groups
from spark_dl_ml._storage.store import FileStore, temporary_store

CHUNKS = "key long, name string, position long, content binary"
_CHUNKS = pa.schema(
    {"key": pa.int64(), "name": pa.string(), "position": pa.int64(), "content": pa.binary()}
)

_CHUNKS_PER_BATCH = 512
_CHANGED = (
    "The DataFrame gave other rows when Spark computed it again. Write it to a table first, or set "
    "storePath."
)


def survey(
    batches: Iterable[pa.RecordBatch], partition: int, selection: Selection, sample_rows: int
) -> Manifest:
    """List a partition's row groups, and note its first training rows for the dry run."""
    manifest = Manifest(selection.columns)
    for held_out, table in selection.split(batches, (partition,), manifest):
        name = _file_name(partition, held_out)
        manifest.add(RowGroup(name, 0, len(g), g.nbytes, held_out) for g in in_groups(table))
        if manifest.first_rows is None and not held_out:
            manifest.first_rows = table.take(np.arange(min(sample_rows, len(table))))
    return manifest


@dataclass(frozen=True)
class ShardAssignment:
    """Says which rank gets which rows, and cuts a partition accordingly."""

    selection: Selection
    keys: Sequence[Sequence[int]]
    """For each shard, the values that Spark's shuffle takes to the ranks which train on it."""
    groups: dict[str, list[tuple[int, list[tuple[int, sharding.Piece]]]]]
    """By file: each row group's size, and its pieces with their ranks."""

    @classmethod
    def of(
        cls,
        selection: Selection,
        manifest: Manifest,
        keys: Sequence[Sequence[int]],
        seed: int | None,
    ) -> "ShardAssignment":
        groups = defaultdict(list)
        for side in (manifest.train, manifest.validation):
            sizes, pieces = [group.rows for group in side], defaultdict(list)
            for rank, shard in enumerate(sharding.assign(sizes, len(keys), seed)):
                for piece in shard:
                    pieces[piece.group].append((rank, piece))
            for index, group in enumerate(side):
                groups[group.path].append((group.rows, pieces[index]))
        return cls(selection, keys, dict(groups))

    def chunks(self, batches: Iterable[pa.RecordBatch], partition: int) -> Iterator[pa.RecordBatch]:
        if partition == 0:  # Spark may run no task for a rank that gets nothing.
            yield from (_chunks(key, "", 0, b" ") for keys in self.keys for key in keys)
        with temporary_store(None) as store:
            with closing(RowGroupWriter(store, self.selection)) as writer:
                self._cut(batches, partition, writer)
            for file in writer.groups:
                rank, _, name = file.partition("-")
                with store.open(file) as stream:
                    while content := stream.read(SMALL_BYTES * _CHUNKS_PER_BATCH):
                        start = stream.tell() - len(content)
                        for key in self.keys[int(rank)]:
                            yield _chunks(key, name, start, content)

    def _cut(
        self, batches: Iterable[pa.RecordBatch], partition: int, writer: RowGroupWriter
    ) -> None:
        """Write each rank's rows to files whose names begin with that rank."""
        left = {held_out: self._owners(_file_name(partition, held_out)) for held_out in FOLDERS}
        for held_out, table in self.selection.split(batches, (partition,), Manifest(())):
            owners, left[held_out] = np.split(left[held_out], [len(table)])
            if len(owners) < len(table):
                raise DataError(_CHANGED)
            for rank in np.unique(owners).tolist():
                file = f"{rank}-{_file_name(partition, held_out)}"
                writer.write(file, table.filter(owners == rank), held_out)
        if any(map(len, left.values())):
            raise DataError(_CHANGED)

    def _owners(self, name: str) -> np.ndarray:
        """Return the rank that gets each row of a file."""
        owners = [np.empty(0, np.uint16)]
        for rows, pieces in self.groups.get(name, ()):
            owners.append(np.empty(rows, np.uint16))
            for rank, piece in pieces:
                owners[-1][piece.row_numbers(rows)] = rank
        return np.concatenate(owners)


def receive(chunks: Iterable[pa.RecordBatch], store: FileStore) -> None:
    """Write this rank's files into a local store. Their chunks may come in any order."""
    for batch in chunks:
        by_name = defaultdict(list)
        for row in batch.to_pylist():
            by_name[row["name"]].append((row["position"], row["content"]))
        for name in filter(None, by_name):
            with store.explain_errors("write to"):
                join(by_name[name], Path(store.location.path, name))


def read_received(store: FileStore, held_out: bool, rank: int) -> Iterator[pa.Table]:
    """Read the received files, as a `ShardReader`. They hold this rank's rows and no others."""
    names = filter(re.compile(rf"{FOLDERS[held_out]}-\d+\.parquet").fullmatch, store.names())
    for name in sorted(names, key=lambda name: (len(name), name)):
        with store.open(name) as stream:
            file = pq.ParquetFile(stream)
            for index in range(file.num_row_groups):
                yield file.read_row_group(index, use_threads=False)


def _file_name(partition: int, held_out: bool) -> str:
    return f"{FOLDERS[held_out]}-{partition:05}.parquet"


def _chunks(key: int, name: str, position: int, content: bytes) -> pa.RecordBatch:
    starts, chunks = zip(*split(content, SMALL_BYTES), strict=True)
    columns = [[key] * len(starts), [name] * len(starts), [position + s for s in starts], chunks]
    return pa.RecordBatch.from_arrays(columns, schema=_CHUNKS)
