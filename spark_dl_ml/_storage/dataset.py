"""A Parquet data set that exists already: which files hold its rows, and how they are read."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs

from spark_dl_ml._data.arrays import plain
from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.manifest import Manifest, RowGroup
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import DataError, summarize
from spark_dl_ml._storage import codecs
from spark_dl_ml._storage.locations import Location

_NULL = "__HIVE_DEFAULT_PARTITION__"
_BATCH_BYTES = 1 << 21
_BATCH_ROWS_TO_DECODE = 32  # No file says how large they are once decoded.

# Such a table's folder also holds the files of rows that were deleted or replaced.
_TABLE_LOGS = {
    "a Delta": r"/_delta_log/",
    "a Hudi": r"/\.hoodie/",
    "an Iceberg": r"/metadata/[^/]*metadata\.json",
}
_LOG_FOLDERS = ("_delta_log", ".hoodie", "metadata")
_REMEDY = "Read it with Spark, and call fit."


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
        everything = list_files(location)
        if not everything and (matched := expand_glob(location)):
            location, files, depth = matched
        else:
            files, depth = data_files(location, everything), 0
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
        explain_errors(location),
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


def explain_errors(location: Location) -> AbstractContextManager[None]:
    remedy = "The driver and all executors must reach it. Check the path, and storageOptions."
    return location.explain_errors("read", remedy)


def list_files(location: Location) -> dict[str, int]:
    """Return the files' sizes, by what follows the location's path, which is empty for a file."""
    with explain_errors(location):
        root = location.filesystem.get_file_info(location.path)
        if root.type != fs.FileType.Directory:
            return {"": root.size} if root.is_file else {}
        found = location.filesystem.get_file_info(fs.FileSelector(location.path, recursive=True))
    return {each.path.removeprefix(location.path): each.size for each in found if each.is_file}


def data_files(location: Location, sizes: dict[str, int]) -> list[str]:
    """List the files with rows, in order. Refuse a folder whose rows only a table format knows."""
    names = [*sizes, *(_logs_above(location) if "" not in sizes else ())]
    for kind, log in _TABLE_LOGS.items():
        if any(re.search(log, name) for name in names):
            raise DataError(
                f"{location.url!r} is {kind} table or a part of one, whose files are not its "
                f"rows. {_REMEDY}"
            )
    files = sorted(name for name, size in sizes.items() if size and not _is_hidden(name))
    if any(name.startswith("/_spark_metadata/") for name in sizes):
        committed = _committed_by_stream(location, list(sizes))
        files = [name for name in files if PurePosixPath(name).name in committed]
    if not files:
        return []
    keys = _partition_keys(files[0])
    misplaced = next((name for name in files if _partition_keys(name) != keys), None)
    if stray := _uncommitted(location, list(sizes), files) or misplaced:
        raise DataError(
            f"{location.url!r} has files that Spark may not read with the others, such as "
            f"{stray.lstrip('/')!r}. {_REMEDY}"
        )
    if None in keys:
        raise DataError(
            f"{location.url!r} has subfolders that are no partitions, as for {files[0][1:]!r}. "
            "Name the one to train on, or end the path in '/*' to train on all of them."
        )
    return files


def _is_hidden(name: str) -> bool:
    """Whether Spark passes over this file."""
    parts = name.split("/")
    hidden = any(part[:1] == "." or (part[:1] == "_" and "=" not in part) for part in parts)
    return hidden or name.endswith("._COPYING_")


def _logs_above(location: Location) -> list[str]:
    """List the log files of a table of which this folder is a partition, or Iceberg's `data`."""
    folder, found = PurePosixPath(location.path), list[str]()
    while "=" in folder.name or folder.name == "data":
        folder = folder.parent
        for log in _LOG_FOLDERS:
            with suppress(OSError):  # The user's keys may end at the folder that they named.
                selector = fs.FileSelector(str(folder / log), allow_not_found=True)
                listed = location.filesystem.get_file_info(selector)
                found += [f"/{log}/{each.base_name}" for each in listed]
    return found


def _committed_by_stream(location: Location, names: Sequence[str]) -> set[str]:
    """Read the file names in a streaming sink's log. A `.compact` entry repeats all before it."""
    entries = (re.fullmatch(r"/_spark_metadata/(\d+)(\.compact)?", name) for name in names)
    committed: set[str] = set()
    for entry in sorted(filter(None, entries), key=lambda each: -int(each[1])):
        _version, *lines = _read(location, entry[0]).splitlines()
        committed |= {unquote(json.loads(line)["path"].rpartition("/")[2]) for line in lines}
        if entry[2]:
            break
    return committed


def _uncommitted(location: Location, names: Sequence[str], files: Sequence[str]) -> str | None:
    """Find a file that Databricks' commit markers hide, or a marker that cannot be read."""
    started, added, removed = set[str](), set[str](), set[str]()
    for marker in filter(None, (re.fullmatch(r"(.*)/_(started|committed)_(.*)", n) for n in names)):
        folder, kind, transaction = marker.groups()
        started.add(transaction)
        if kind == "committed":
            try:
                commit = json.loads(_read(location, marker[0]))
                added |= {f"{folder}/{name}" for name in commit["added"]}
                removed |= {f"{folder}/{name}" for name in commit["removed"]}
            except (KeyError, TypeError, ValueError):
                return marker[0]
    for name in files:
        transaction = re.search(r"-tid-(\d+)-", name)
        if name in removed or (transaction and transaction[1] in started and name not in added):
            return name
    return None


def _partition_keys(name: str) -> list[str | None]:
    """List the column that each of a file's folders stands for, or None if it is no partition."""
    return [part.partition("=")[0] if "=" in part else None for part in name.split("/")[1:-1]]


def _read(location: Location, name: str) -> str:
    with (
        explain_errors(location),
        location.filesystem.open_input_file(location.path + name) as stream,
    ):
        return stream.read().decode()


def expand_glob(pattern: Location) -> tuple[Location, list[str], int] | None:
    """Return the last folder before any wildcard, the data files below it, and the glob's depth.

    None if nothing matches. Spark's `inputFiles()` would list by Hadoop's file systems, which lack
    `storageOptions` and fsspec's schemes.
    """
    if not (parts := re.fullmatch(r"(\w+:/+[^*?[{]*?|file://)/([^/]*[*?[{].*)", pattern.url)):
        return None
    base, levels = replace(pattern, url=parts[1]), parts[2].split("/")
    with explain_errors(pattern):
        found = [fs.FileInfo(base.path, fs.FileType.Directory)]
        for level in levels:
            folders = (
                fs.FileSelector(f.path, allow_not_found=True) for f in found if not f.is_file
            )
            below = [each for folder in folders for each in base.filesystem.get_file_info(folder)]
            found = [each for each in below if _matches(each.base_name, level)]
    matches = {each.path.removeprefix(base.path): each.is_file for each in found}
    files = [name for match in matches if not matches[match] for name in _files_in(base, match)]
    # A file's folder tells whether a table format or a writer has withdrawn it.
    for folder in sorted({match.rpartition("/")[0] for match in matches if matches[match]}):
        files += filter(matches.get, _files_in(base, folder, recursive=False))
    return (base, sorted(files), len(levels)) if found else None


def _files_in(base: Location, below: str, recursive: bool = True) -> list[str]:
    folder = replace(base, url=base.url + below)
    sizes = list_files(folder)
    if not recursive:
        sizes = {n: size for n, size in sizes.items() if n.count("/") == 1 or _is_hidden(n)}
    return [below + name for name in data_files(folder, sizes)]


def _matches(name: str, pattern: str) -> bool:
    if choice := re.search(r"\{([^{}]*)\}", pattern):
        before, after = pattern[: choice.start()], pattern[choice.end() :]
        return any(_matches(name, before + each + after) for each in choice[1].split(","))
    return name == pattern or (
        fnmatchcase(name, pattern.replace("[^", "[!")) and not _is_hidden(name)
    )
