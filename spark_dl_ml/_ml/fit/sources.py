"""Where a fit's rows come from: a DataFrame, which is staged, or Parquet that exists already."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._cluster import jobs
from spark_dl_ml._data.arrays import is_list
from spark_dl_ml._data.cleaning import CleanedRows, clean
from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._frames.spark_types import from_parquet
from spark_dl_ml._ml.engine import Engine
from spark_dl_ml._ml.fit.transport import Rows, Transport
from spark_dl_ml._storage.dataset import Dataset, Scan
from spark_dl_ml._storage.locations import Location

_MOST_TASKS = 256


class Source(ABC):
    engine: Engine
    schema: Schema
    location: Location | None = None
    """Where the rows are, if we read them and Spark does not."""

    @property
    def spark(self) -> SparkSession:
        return self.engine.spark

    @property
    def identity(self) -> object:
        """A value that is equal for two sources only if one can stand for the other."""
        return self

    @property
    def is_costly(self) -> bool:
        """Whether even its first rows take work that staging would then repeat."""
        return False

    def distinct(self, column: Column, most: int) -> set[Any]:
        """Read a column's values, or its arrays' entries, until there are more than `most`."""
        raise ConfigError(
            f"fitOnParquet cannot find the classes of column {column.name!r}. Call fit, with "
            "spark.read.parquet(path)."
        )

    @abstractmethod
    def first_rows(self, selection: Selection) -> CleanedRows | None:
        """Fetch a few valid rows, for a dry run before staging."""

    @abstractmethod
    def open(self, selection: Selection, transport: Transport) -> AbstractContextManager[Rows]:
        """Check and count all rows, and keep them ready for the workers within this block."""


class FrameSource(Source):
    def __init__(self, dataset: DataFrame) -> None:
        self.schema = Schema.of(dataset)
        if dataset.isStreaming:
            raise DataError("fit cannot read a streaming DataFrame. Write it to a table first.")
        self._dataset, self.engine = dataset, Engine.of(dataset.sparkSession)

    @property
    def identity(self) -> object:
        return type(self), self._dataset

    @property
    def is_costly(self) -> bool:
        return self.engine.is_costly(self._dataset)

    def distinct(self, column: Column, most: int) -> set[Any]:
        work = partial(_distinct_in_partition, column.key, most)
        return set().union(*self.engine.map_partitions(self._dataset, [column], work, None))

    def first_rows(self, selection: Selection) -> CleanedRows | None:
        return self.engine.first_rows(self._dataset, selection.columns)

    def open(self, selection: Selection, transport: Transport) -> AbstractContextManager[Rows]:
        return transport.stage(self._dataset, selection)


def _distinct_in_partition(
    key: str, most: int, batches: Iterator[pa.RecordBatch], _: int
) -> set[Any]:
    found = set[Any]()
    for batch in batches:
        if len(found) <= most:
            values = batch[key].flatten() if is_list(batch[key].type) else batch[key]
            present = values.filter(pc.invert(values.is_null(nan_is_null=True)))
            found.update(present.unique()[: most + 1].to_pylist())
    return found


class ParquetSource(Source):
    def __init__(self, spark: SparkSession, location: Location) -> None:
        self._dataset, self.engine, self.location = Dataset.find(location), Engine(spark), location
        self.schema = Schema(from_parquet(self._dataset.schema), spark)

    def first_rows(self, selection: Selection) -> CleanedRows | None:
        batch = Scan(self._dataset, selection).first_batch()
        return None if batch is None else clean(batch, selection.columns, drop_invalid=True)

    @contextmanager
    def open(self, selection: Selection, transport: Transport) -> Iterator[Rows]:
        scan, tasks = Scan(self._dataset, selection), min(len(self._dataset.files), _MOST_TASKS)
        parts = jobs.run(
            self.spark.range(0, tasks, 1, tasks),
            partial(_survey_task, scan, tasks),
            merge=selection.merge,
        )
        yield Rows(Manifest.merged(selection.columns, parts), scan.without_listing.read)


def _survey_task(scan: Scan, tasks: int, task: jobs.Task) -> Manifest:
    files = scan.dataset.files
    start, stop = (len(files) * (task.partition + edge) // tasks for edge in (0, 1))
    return scan.survey(files[start:stop])
