"""Existing Parquet as a source: one Spark job that checks the rows and writes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import jobs
from spark_dl_ml._data.cleaning import CleanedRows, clean
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._schema.lookup import Schema
from spark_dl_ml._schema.spark_types import from_parquet
from spark_dl_ml._sources.source import Source
from spark_dl_ml._storage.dataset import Dataset
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._storage.scanning import Scan
from spark_dl_ml._transport.transport import Rows, Transport

_MOST_TASKS = 256


class ParquetSource(Source):
    def __init__(self, spark: SparkSession, location: Location) -> None:
        self._dataset, self.spark, self.location = Dataset.find(location), spark, location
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
