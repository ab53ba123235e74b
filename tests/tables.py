"""Fits and scores without Spark, for tests of arithmetic.

A `Table` stands where a DataFrame would. All that needs Spark is replaced: selecting the columns,
starting the ranks, and the UDF. Staging, shards, collectives and restarts are the real ones.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Row

from spark_dl_ml._cluster import context
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._data.cleaning import clean
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._frames import transport as shared_store
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._frames.sources import Source
from spark_dl_ml._frames.spark_types import from_parquet
from spark_dl_ml._frames.transport import Rows
from spark_dl_ml._ml import udf
from spark_dl_ml._ml.estimator import BaseEstimator
from spark_dl_ml._network.inputs import SAMPLE_ROWS
from spark_dl_ml._predict.predictor import open_predictor
from spark_dl_ml._storage.staging import FOLDERS, read_staged, stage_partition
from spark_dl_ml._worker.rank import Resources
from spark_dl_ml.horovod import _translation
from tests import processes


class NoSpark:
    """Has the settings that a session would."""

    def __init__(self):
        self.conf = {}


NO_SPARK = NoSpark()
HERE = Resources(cores=0, gpu_address=None, local=True)


@dataclass(eq=False)
class Table:
    rows: pa.Table
    partitions: list[int]
    vectors: set[str] = field(default_factory=set)

    sparkSession = NO_SPARK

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


class _TableSource(Source):
    def __init__(self, rows):
        self._rows, self.spark, self.schema = rows, NO_SPARK, Schema(rows.schema, NO_SPARK)

    def first_rows(self, selection):
        first = next(filter(len, self._rows.select(selection.columns)))
        return clean(first.slice(0, SAMPLE_ROWS), selection.columns, drop_invalid=True)

    @contextmanager
    def open(self, selection, transport):
        store = transport.store
        for folder in FOLDERS.values():
            store.make_folder(folder)
        batches = enumerate(self._rows.select(selection.columns))
        parts = [stage_partition(filter(len, [b]), i, selection, store) for i, b in batches]
        yield Rows(Manifest.merged(selection.columns, parts), partial(read_staged, store))


def _score(rows, scoring):
    with open_predictor(scoring, HERE, turn=0) as predict:
        results = list(predict(filter(len, rows.select(scoring.columns))))
    valid, *outputs = map(pa.concat_arrays, zip(*results, strict=True))
    assert all(valid.to_pylist()), "Spark handles invalid rows, so test those on a DataFrame."
    scored = rows.rows
    for output, values in zip(scoring.outputs, outputs, strict=True):
        scored = scored.append_column(output.name, values)
    return Table(scored, rows.partitions, rows.vectors)


def install(patch):
    """Calls that have a `Table` or its session go to the stand-ins, and others go on as before."""

    def divert(owner, name, stand_in):
        real = getattr(owner, name)

        @wraps(real)
        def either(*arguments):
            is_ours = any(isinstance(each, Table | NoSpark) for each in arguments)
            return (stand_in if is_ours else real)(*arguments)

        patch.setattr(owner, name, either)

    def conf(_, name):
        return NO_SPARK.conf.get(name)

    divert(BaseEstimator, "_source", lambda _, rows: _TableSource(rows))
    divert(_translation, "FrameSource", _TableSource)
    divert(context, "setting", conf)
    divert(context, "shares_machine", lambda _: True)
    divert(Placement, "check", lambda *_: None)
    divert(Placement, "after_losing", lambda placement, *_: placement)
    divert(Placement, "with_spare_cores", lambda placement, *_: placement)
    divert(context, "is_classic", lambda _: False)
    divert(context, "hadoop_settings", lambda *_: {})
    divert(shared_store, "launch", lambda _, *rest: processes.launch(*rest))
    divert(udf, "score", _score)
