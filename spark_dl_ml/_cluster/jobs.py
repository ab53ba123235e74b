"""Runs a function on each partition of a DataFrame, and brings back its results or its error.

A task returns an error as its result and does not raise it. So Spark does not retry what cannot
succeed, the Python worker stays warm, and the driver shows the error without a JVM stack trace.
"""

import pickle
import re
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame

from spark_dl_ml._cluster import channel, context, memory
from spark_dl_ml._errors import ConfigError, DataError, PeerLost, TrainingError

T = TypeVar("T")

# After a failure, the other tasks get this long to end by themselves before they are killed.
_GRACE_SECONDS = 2


@dataclass(frozen=True)
class Task:
    batches: Iterator[pa.RecordBatch]
    partition: int
    send: Callable[[channel.Message], None]


@dataclass(frozen=True)
class _Failure:
    kind: str
    message: str
    traceback: str
    partition: int
    time: float

    def error(self) -> Exception:
        for ours in (ConfigError, DataError):
            if self.kind == ours.__name__:
                return ours(self.message)
        summary = f"Rank {self.partition} failed. {self.kind}: {self.message}"
        if self.kind == TrainingError.__name__:
            summary = self.message
        return TrainingError(summary, self.partition, self.traceback)


def run(
    frame: DataFrame,
    work: Callable[[Task], T],
    *,
    final: tuple[type[Exception], ...] = (ConfigError, DataError),
    barrier: bool = False,
    receive: Callable[[channel.Message], None] = lambda message: None,
) -> list[T]:
    """Each partition's result, in order. Errors other than `final` are left to Spark to retry."""
    spark = frame.sparkSession
    failures: list[_Failure] = []
    results: list[Any] = []
    with context.cancellable(spark) as cancel:
        countdown = threading.Timer(_GRACE_SECONDS, cancel)

        def route(message: channel.Message) -> None:
            if "failure" not in message:
                return receive(message)
            failures.append(_Failure(**message["failure"]))
            if len(failures) == 1:
                countdown.start()

        try:
            with channel.listen(context.driver_host(spark), route) as address:
                task = partial(_run_task, work, final, address)
                rows = frame.mapInArrow(task, "partition int, result binary", barrier).collect()
            results = [pickle.loads(row.result) for row in sorted(rows)]
        except BaseException as error:
            cancel()  # After Ctrl-C the job is still running.
            if not (failures and isinstance(error, Exception)):
                _explain_missing_module(error)
                raise
        finally:
            countdown.cancel()
    failures += [result for result in results if isinstance(result, _Failure)]
    if failures:
        first = min(failures, key=lambda failure: (failure.kind == PeerLost.__name__, failure.time))
        raise first.error()
    return results


def _run_task(
    work: Callable[[Task], Any],
    final: tuple[type[Exception], ...],
    address: channel.Address | None,
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    memory.freeze_imports()
    task_context = TaskContext.get()
    assert task_context is not None
    partition = task_context.partitionId()
    with closing(channel.Sender(address)) as sender:
        try:
            result = work(Task(batches, partition, sender.send))
        except final as error:
            message, trace = str(error)[:2000], traceback.format_exc()[-8000:]
            result = _Failure(type(error).__name__, message, trace, partition, time.time())
            sender.send({"failure": vars(result)})
    # Spark reuses a Python worker only if its input was read to the end.
    deque(batches, maxlen=0)
    yield pa.RecordBatch.from_arrays(
        [pa.array([partition], pa.int32()), pa.array([pickle.dumps(result)], pa.binary())],
        names=["partition", "result"],
    )


def _explain_missing_module(error: BaseException) -> None:
    missing = re.search(r"No module named '(spark_dl_ml|pyarrow|pandas|numpy)", str(error))
    if missing:
        raise ConfigError(
            f"Spark's Python workers cannot import {missing[1]}. Install spark_dl_ml on the "
            "executors, or point PYSPARK_PYTHON at a Python that has it before Spark starts."
        ) from error
