"""Finds the cores that a fit has to itself, and keeps two fits from using the same ones."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, executors
from spark_dl_ml._worker.rank import physical_cores

_changed = threading.Condition()


@dataclass(eq=False)
class _Claim:
    cores: float
    is_beyond_sparks: bool


_claims: list[_Claim] = []


def has_spark_to_itself(spark: SparkSession) -> bool:
    """Whether a fit that starts now is alone. In another thread it is usually one of many."""
    is_main = threading.current_thread() is threading.main_thread()
    return context.is_classic(spark) and is_main and not _claims and not spark.streams.active


def count_running() -> int:
    """Count the stages of ranks that this process has started."""
    return len(_claims)


def can_reserve(spark: SparkSession) -> bool:
    """Whether a profile gets cores as they are. Under dynamic allocation it gets new executors."""
    return context.takes_profiles(spark) and not context.is_elastic(spark)


def for_each_rank(spark: SparkSession, workers: int, fits: int) -> int:
    """Return the most cores that a rank can take, while so many fits run side by side."""
    cores = executors.cores(spark)
    if context.is_local(spark):
        return min(cores, physical_cores()) // (workers * fits)
    if can_reserve(spark):
        return cores // math.ceil(workers * fits / max(1, executors.count(spark)))
    # Spark may put them all on one executor. Only the ranks of one fit can count each other there.
    return cores if fits == 1 else cores // (workers * fits)


@contextmanager
def claimed(spark: SparkSession, cores: float, is_beyond_sparks: bool) -> Iterator[None]:
    """Hold cores for a block. Spark queues tasks for those that it gives, and this for the rest."""
    claim = _Claim(cores, is_beyond_sparks)

    def must_wait() -> bool:
        together = [*_claims, claim]
        if len(together) == 1 or not any(each.is_beyond_sparks for each in together):
            return False
        slots = context.count_slots(spark) or math.inf
        return sum(each.cores for each in together) > slots * executors.task_core_amount(spark)

    with _changed:
        while must_wait():
            _changed.wait(1)  # Executors may be added too.
        _claims.append(claim)
    try:
        yield
    finally:
        with _changed:
            _claims.remove(claim)
            _changed.notify_all()
