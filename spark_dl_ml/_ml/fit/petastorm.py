"""A DataFrame as a source, materialized by Petastorm's Spark converter and read by its reader."""

import re
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._cluster import context
from spark_dl_ml._data.manifest import Manifest, RowGroup
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.spark_types import from_parquet, select
from spark_dl_ml._ml.fit.sources import FrameSource
from spark_dl_ml._ml.fit.transport import Rows, Transport
from spark_dl_ml._storage import petastorm
from spark_dl_ml._storage.dataset import Dataset, open_file
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._storage.store import FileStore

_SETTING = "petastorm.spark.converter.parentCacheDirUrl"
_SETTING_LOCK = threading.Lock()  # CrossValidator fits from several threads.
_GROUP_BYTES = 1 << 22  # Petastorm reads a row group whole.


class PetastormSource(FrameSource):
    def __init__(self, dataset: DataFrame, framework: str, has_storage_options: bool) -> None:
        super().__init__(dataset)
        petastorm.check_installed(framework)
        if not context.is_classic(dataset.sparkSession):
            raise _cannot("does not work with Spark Connect")
        if has_storage_options:
            raise _cannot("writes through Spark's own file systems, which take no storageOptions")

    @contextmanager
    def open(self, selection: Selection, transport: Transport) -> Iterator[Rows]:
        store = transport.store
        if not transport.is_shared:
            raise _cannot("needs a storePath on a cluster")
        for column in selection.columns:
            if column.kind == "free" and pa.types.is_nested(column.cleaned_type):
                raise _cannot(f"cannot give preprocess an array or struct such as {column.name!r}")
            if column.nullable:
                raise _cannot("cannot pass nulls on, as handleInvalid 'pass' asks")
        if re.search(r"[^\w/:@.+=-]", store.location.url, re.ASCII):
            raise _cannot("takes only plain letters and digits, and no space, in storePath")
        notes: dict[int, Manifest | Exception]
        with context.notes_by_partition(self.spark) as (notes, note):
            schema = from_parquet(petastorm.stored_schema(selection.columns))
            cleaned = select(self._dataset, selection.columns).mapInArrow(
                partial(_clean, selection, store, note), schema
            )
            converter = _convert(cleaned, f"{store.location.url}/{uuid.uuid4().hex}")
        try:
            parts = [notes[partition] for partition in sorted(notes)]
            for error in (part for part in parts if isinstance(part, Exception)):
                raise error
            manifest = Manifest.merged(
                selection.columns, (p for p in parts if isinstance(p, Manifest))
            )
            folder = replace(store.location, url=converter.cache_dir_url)
            yield Rows(manifest, _list_groups(folder, manifest, selection.validates))
        finally:
            converter.delete()


def _cannot(reason: str) -> ConfigError:
    return ConfigError(f"dataBackend 'petastorm' {reason}. Use dataBackend='arrow'.")


def _clean(
    selection: Selection,
    store: FileStore,
    note: Callable[[int, Any], None],
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    task, manifest = context.task(), Manifest(selection.columns)
    try:
        store.check_reachable()
        for held_out, table in selection.split(batches, (task.partitionId(),), manifest):
            yield from petastorm.to_stored(table, held_out, selection.columns, manifest.shapes)
        note(task.partitionId(), manifest)
    except (ConfigError, DataError) as error:
        note(task.partitionId(), error)


def _convert(frame: DataFrame, folder: str) -> Any:
    """Run Petastorm's converter. It caches by query plan and folder, so give it a new folder."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from petastorm.spark import make_spark_converter

        settings = SparkSession.builder.getOrCreate().conf  # The session that Petastorm asks.
        with _SETTING_LOCK:
            before = settings.get(_SETTING, None)
            settings.set(_SETTING, folder)
            try:
                return make_spark_converter(frame, _GROUP_BYTES, dtype=None)
            finally:
                settings.unset(_SETTING)
                if before is not None:
                    settings.set(_SETTING, before)


def _list_groups(
    folder: Location, manifest: Manifest, validates: bool
) -> petastorm.PetastormReader:
    """Adds the files' row groups to `manifest`, so that ranks can share them out by the row."""
    groups_in_file = {}
    numbers = [
        column for column in manifest.columns if column.kind != "free" and not column.is_text
    ]
    row_bytes = sum(prod(manifest.shapes.get(c.key, ())) * c.item_bytes for c in numbers)
    for name in Dataset.find(folder).files:
        with open_file(folder, name) as file:
            groups_in_file[name] = file.num_row_groups
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                size = max(row_bytes, group.total_byte_size // max(1, group.num_rows))
                held_out = _count_held_out(file, index) if validates else 0
                sides = {False: group.num_rows - held_out, True: held_out}
                manifest.add(RowGroup(name, index, n, n * size, h) for h, n in sides.items() if n)
    return petastorm.PetastormReader(folder.url, groups_in_file, manifest.columns)


def _count_held_out(file: pq.ParquetFile, index: int) -> int:
    return int(file.read_row_group(index, [petastorm.HELD_OUT])[0].to_numpy().sum())
