"""The work that a fit gives to Spark."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._cluster import context, internals, jobs
from spark_dl_ml._cluster.launch import launch
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._data.cleaning import CleanedRows, clean
from spark_dl_ml._data.columns import Column
from spark_dl_ml._errors import WorkerLost
from spark_dl_ml._frames.spark_types import select
from spark_dl_ml._network.inputs import SAMPLE_ROWS
from spark_dl_ml._worker.channel import Receiver
from spark_dl_ml._worker.rank import Rank

T = TypeVar("T")

PartitionWork = Callable[[Iterator[pa.RecordBatch], int], T]
"""Takes a partition's rows and its number."""

# Operators that read all their input before they give a row, or that run the user's Python.
_COSTLY = re.compile(r"Exchange|Aggregate|Sort|TakeOrdered|Window|Join|Python|InPandas|InArrow")


class Engine:
    """Runs jobs on a session. On one machine, a fit needs no others than these."""

    def __init__(self, spark: SparkSession) -> None:
        self.spark = spark

    @staticmethod
    def of(spark: SparkSession) -> "Engine":
        """Return a session's engine. A stand-in for Spark, as the tests have, is its own."""
        return spark if isinstance(spark, Engine) else Engine(spark)

    @property
    def shares_machine(self) -> bool:
        return context.shares_machine(self.spark)

    def is_costly(self, dataset: DataFrame) -> bool:
        """Whether even its first rows take work that staging would then repeat."""
        # What lies below a cache is computed once, however often the cache is read.
        plan = internals.physical_plan(dataset).partition("InMemoryRelation")[0]
        return bool(_COSTLY.search(plan))

    def first_rows(self, dataset: DataFrame, columns: Sequence[Column]) -> CleanedRows | None:
        """Fetch the first few rows, and return those that are valid."""
        first = select(dataset, columns).limit(SAMPLE_ROWS)
        return next(filter(None, jobs.run(first, partial(_first_valid, columns))), None)

    def map_partitions(
        self,
        dataset: DataFrame,
        columns: Sequence[Column],
        work: PartitionWork[T],
        merge: Callable[[Iterable[T]], T] | None,
    ) -> list[T]:
        return jobs.run(select(dataset, columns), partial(_on_partition, work), merge=merge)

    def check(self, placement: Placement, packages: Sequence[str]) -> None:
        placement.check(self.spark, packages)

    def with_spare_cores(
        self, placement: Placement, useful: int, fits: int, wants_all: bool
    ) -> Placement:
        return placement.with_spare_cores(self.spark, useful, fits, wants_all)

    def after_losing(self, placement: Placement, lost: WorkerLost) -> Placement:
        return placement.after_losing(self.spark, lost)

    def launch(self, placement: Placement, main: Callable[[Rank], T], receive: Receiver) -> list[T]:
        return launch(self.spark, placement, main, receive)


def _first_valid(columns: Sequence[Column], task: jobs.Task) -> CleanedRows | None:
    cleaned = (clean(batch, columns, drop_invalid=True) for batch in task.batches)
    return next((each for each in cleaned if len(each.table)), None)


def _on_partition(work: PartitionWork[T], task: jobs.Task) -> T:
    return work(task.batches, task.partition)
