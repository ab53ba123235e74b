"""A Parquet data set that exists already: its files, its partition folders and its schema."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from spark_dl_ml._errors import DataError, summarize
from spark_dl_ml._storage import codecs, globs, listing
from spark_dl_ml._storage.locations import Location

_NULL = "__HIVE_DEFAULT_PARTITION__"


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
        if not everything and (matches := globs.expand(location)):
            location, files, depth = matches.base, matches.data_files(), matches.depth
        else:
            files, depth = listing.data_files(location, everything), 0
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
        return cls(location, files, stored, partitions, found, depth)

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
