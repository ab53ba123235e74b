"""A DataFrame's rows, kept by Spark until its shuffle takes them to the ranks."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import pyarrow as pa
from pyspark import StorageLevel, TaskContext
from pyspark.sql import DataFrame, functions

from spark_dl_ml._cluster import jobs
from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._network.inputs import SAMPLE_ROWS
from spark_dl_ml._sources.source import Rows
from spark_dl_ml._storage import delivery


@contextmanager
def deliverable(selected: DataFrame, selection: Selection) -> Iterator[Rows]:
    # Both passes must see the same partitions, which a sort, for one, draws anew each time. Spark
    # caches by query plan, so a column of its own keeps this fit's rows from any other's.
    own = selected.withColumn(f"fit_{uuid.uuid4().hex}", functions.lit(uuid.uuid4().hex[:12]))
    kept = own.persist(StorageLevel.DISK_ONLY)
    try:
        parts = jobs.run(kept, partial(_survey_task, selection))
        manifest = Manifest.merged(selection.columns, (part for part, _ in parts))
        samples = [sample for _, sample in parts if sample is not None][:1]
        deliver = partial(_deliver, kept, selection.without_extras, manifest)
        yield Rows(manifest, lambda groups: iter(samples), deliver)
    finally:
        with suppress(Exception):  # Spark may have stopped.
            kept.unpersist()


def _survey_task(selection: Selection, task: jobs.Task) -> tuple[Manifest, pa.Table | None]:
    return delivery.survey(task.batches, task.partition, selection, SAMPLE_ROWS)


def _deliver(
    kept: DataFrame, selection: Selection, manifest: Manifest, config: TrainConfig, workers: int
) -> DataFrame:
    candidates = kept.sparkSession.range(0, 64 * workers, 1, 1)
    keys = {r[0]: r[1] for r in candidates.selectExpr(f"pmod(hash(id), {workers})", "id").collect()}
    size = config.parallelism.tensor_ranks(workers)
    by_replica = [[keys[first + i] for i in range(size)] for first in range(0, workers, size)]
    deal = delivery.ShardAssignment.of(
        selection, manifest, by_replica, config.seed if config.shuffle else None
    )
    return kept.mapInArrow(partial(_deal_task, deal), delivery.CHUNKS).repartition(workers, "key")


def _deal_task(
    deal: delivery.ShardAssignment, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    task = TaskContext.get()
    assert task is not None
    return deal.chunks(batches, task.partitionId())
