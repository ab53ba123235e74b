"""Fits and scores without Spark, for tests of arithmetic.

A `Table` stands where a DataFrame would, and its session is an `Engine` that needs no Spark.
Staging, shards, collectives and restarts are the real ones.
"""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Row

from spark_dl_ml._data.cleaning import clean
from spark_dl_ml._frames.spark_types import from_parquet
from spark_dl_ml._ml.engine import Engine
from spark_dl_ml._network.inputs import SAMPLE_ROWS
from spark_dl_ml._predict.predictor import open_predictor
from spark_dl_ml._worker.rank import Resources
from tests import processes

HERE = Resources(cores=0, gpu_address=None, local=True)


class NoSpark(Engine):
    """Works on a `Table` in this process, and starts ranks as plain processes."""

    shares_machine = True

    def __init__(self):
        super().__init__(self)
        self.conf = {}

    def is_costly(self, dataset):
        return False

    def first_rows(self, dataset, columns):
        first = next(filter(len, dataset.select(columns)))
        return clean(first.slice(0, SAMPLE_ROWS), columns, drop_invalid=True)

    def map_partitions(self, dataset, columns, work, merge):
        return [work(filter(len, [each]), i) for i, each in enumerate(dataset.select(columns))]

    def check(self, placement, packages):
        pass

    def with_spare_cores(self, placement, *_):
        return placement

    def after_losing(self, placement, lost):
        return placement

    def launch(self, placement, main, receive):
        return processes.launch(placement, main, receive)

    def score(self, dataset, scoring):
        with open_predictor(scoring, HERE, turn=0) as predict:
            results = list(predict(filter(len, dataset.select(scoring.columns))))
        valid, *outputs = map(pa.concat_arrays, zip(*results, strict=True))
        assert all(valid.to_pylist()), "Spark handles invalid rows, so test those on a DataFrame."
        scored = dataset.rows
        for output, values in zip(scoring.outputs, outputs, strict=True):
            scored = scored.append_column(output.name, values)
        return Table(scored, dataset.partitions, dataset.vectors)


NO_SPARK = NoSpark()


@dataclass(eq=False)
class Table:
    rows: pa.Table
    partitions: list[int]
    vectors: set[str] = field(default_factory=set)

    sparkSession = NO_SPARK
    isStreaming = False

    @property
    def schema(self):
        schema = from_parquet(self.rows.schema)
        for name in self.vectors:
            schema[name].dataType = VectorUDT()
        return schema

    def collect(self):
        return [Row(**row) for row in self.rows.to_pylist()]

    def select(self, columns):
        """A batch for each partition, as `expressions` would give it."""
        arrays, count = {}, len(self.rows)
        for column in columns:
            arrays[column.key] = self.rows[column.name].combine_chunks()
            if column.kind == "vector":
                arrays[column.indices_key] = pa.array([[]] * count, pa.list_(pa.int32()))
                arrays[column.size_key] = pa.nulls(count, pa.int32())
        whole, ends = pa.RecordBatch.from_pydict(arrays), np.cumsum(self.partitions)
        return [whole.slice(end - n, n) for n, end in zip(self.partitions, ends, strict=True)]


def table(partitions=None, **columns):
    """As `dataframes.frame`."""
    arrays = {name: each for name, each in columns.items() if isinstance(each, np.ndarray)}
    vectors = {name for name, a in arrays.items() if a.ndim == 2 and a.dtype.kind == "f"}
    rows = pa.table(columns | {name: each.tolist() for name, each in arrays.items()})
    return Table(rows, partitions or [len(rows) // 2, len(rows) - len(rows) // 2], vectors)
