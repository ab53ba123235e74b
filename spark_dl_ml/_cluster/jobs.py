"""Runs a function on each partition of a DataFrame, and brings back its results or its error.

A task returns an error as its result and does not raise it. So Spark does not retry what cannot
succeed, the Python worker stays warm, and the driver shows the error without a JVM stack trace.
"""

import math
import pickle
import re
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame

from spark_dl_ml._cluster import context, results, versions
from spark_dl_ml._cluster.results import Failure, root_cause
from spark_dl_ml._errors import Cancelled, ConfigError, DataError, PeerLost
from spark_dl_ml._storage import lazy_files
from spark_dl_ml._worker import channel, environment, memory

T = TypeVar("T")

# After a failure, the other tasks get this long to end by themselves before they are killed.
_GRACE_SECONDS = 1.5


@dataclass(frozen=True)
class Task:
    """What the function gets: a partition's rows, its number, and the ways to the driver."""

    batches: Iterator[pa.RecordBatch]
    partition: int
    driver: channel.Sender
    route: results.Route = results.THROUGH_SPARK
    id: int = 0
    """Spark's number for it, which no other task or attempt has."""
    is_retry: bool = False


def run(
    frame: DataFrame,
    work: Callable[[Task], T],
    *,
    final: tuple[type[Exception], ...] = (ConfigError, DataError),
    barrier: bool = False,
    profile: Any = None,
    timeout: float | None = None,
    reason_to_stop: Callable[[bool], Exception | None] = lambda has_started: None,
    receive: channel.Receiver = lambda message: None,
    merge: Callable[[Iterable[T]], T] | None = None,
) -> list[T]:
    """Return each partition's result, in order. Spark retries errors other than `final`.

    With `merge`, an executor combines them into one, since all might not fit on the driver.
    The job is cancelled if a task is silent for `timeout` seconds, or if `reason_to_stop` returns
    an error. That is called every second, with whether any task has started.
    """
    spark = frame.sparkSession
    versions.ship(spark)
    with _plain_ctrl_c(), context.cancellable(spark) as cancel, results.Uploads() as uploads:
        monitor = _JobMonitor(timeout or math.inf, reason_to_stop, receive, cancel, uploads)
        try:
            with (
                channel.listen(context.driver_host(spark), monitor.receive) as address,
                channel.every_second(monitor.poll),
            ):
                route = results.THROUGH_SPARK
                if timeout:  # Only ranks have one, and only they return weights.
                    route = results.Route.of(spark, address, timeout)
                size = lazy_files.SMALL_BYTES if merge else lazy_files.CHUNK_BYTES
                plan = _TaskPlan(work, final, address, route, barrier, bool(timeout), size)
                task = partial(_run_task, versions.SameRelease(), plan)
                options = {"profile": profile} if profile else {}
                chunked = frame.mapInArrow(task, results.SCHEMA, barrier, **options)
                if merge:
                    in_order = chunked.repartition(1).sortWithinPartitions("partition")
                    chunked = in_order.mapInArrow(
                        partial(_merge_task, merge, final), results.SCHEMA
                    )
                rows = chunked.collect()
        except BaseException as error:
            cancel()  # After Ctrl-C the job is still running.
            if isinstance(error, Exception):
                _raise_if_known(error, monitor.failures)
            raise
        returned = list(map(uploads.resolve, results.from_rows(sorted(rows))))
    if failures := [result for result in returned if isinstance(result, Failure)]:
        raise root_cause(failures)
    return returned


@contextmanager
def _plain_ctrl_c() -> Iterator[None]:
    """Set PySpark's handler aside: it calls the JVM during a read, and Py4J loses the interrupt."""
    handler = signal.getsignal(signal.SIGINT)
    is_sparks = str(getattr(handler, "__module__", "")).startswith("pyspark")
    replaces = is_sparks and threading.current_thread() is threading.main_thread()
    if replaces:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    except Exception as error:
        if _follows_ctrl_c(error):  # Py4J may raise an error of its own while it cleans up.
            raise KeyboardInterrupt from None
        raise
    finally:
        if replaces:
            signal.signal(signal.SIGINT, handler)


def _follows_ctrl_c(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _follows_ctrl_c(error.__context__)
    )


def _raise_if_known(error: Exception, reported: list[Failure]) -> None:
    """Raise our own error behind one that Spark raised, if there is any."""
    if failures := reported + Failure.quoted_in(error):
        raise root_cause(failures) from None
    if re.search(r"Job \d+ cancelled|SPARK_JOB_CANCELLED|OPERATION_CANCELED", str(error)):
        raise Cancelled("The Spark job was cancelled.") from None
    if explained := versions.explain(error):
        raise explained from error


@dataclass
class _JobMonitor:
    """On the driver: collects failures, and cancels a job that has had one."""

    _timeout: float
    _reason_to_stop: Callable[[bool], Exception | None]
    _receive: channel.Receiver
    _cancel: Callable[[], None]
    _uploads: results.Uploads

    def __post_init__(self) -> None:
        self._heartbeats = channel.HeartbeatMonitor(self._timeout)
        self._deadline = math.inf
        self.failures: list[Failure] = []

    def receive(self, message: channel.Message) -> Any:
        if "heartbeat" in message:
            self._heartbeats.receive(message)
        elif "upload" in message:
            return self._uploads.create(message["upload"])
        elif "failure" in message:
            self._fail(Failure(**message["failure"]), _GRACE_SECONDS)
        else:
            with suppress(Exception):  # Heartbeats must get through even if nothing can be shown.
                return self._receive(message)
        return None

    def poll(self) -> None:
        if silent := self._heartbeats.silent_task():
            task, seconds = silent
            lost = PeerLost(f"Rank {task} was silent for {seconds:g} seconds.")
            self._fail(Failure.of(lost, task), 0)
        elif reason := self._reason_to_stop(self._heartbeats.has_heard_any):
            self._fail(Failure.of(reason), 0)
        if time.monotonic() >= self._deadline:
            self._cancel()

    def _fail(self, failure: Failure, grace: float) -> None:
        self.failures.append(failure)
        self._deadline = min(self._deadline, time.monotonic() + grace)


@dataclass(frozen=True)
class _TaskPlan:
    work: Callable[[Task], Any]
    final: tuple[type[Exception], ...]
    address: channel.Address | None
    route: results.Route
    barrier: bool
    sends_heartbeats: bool
    chunk_bytes: int


def _run_task(
    _: versions.SameRelease, plan: _TaskPlan, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Run one task. Another release must find this name, to get as far as `SameRelease`."""
    environment.make_writable()
    memory.freeze_imports()
    in_spark = context.task()
    partition, is_retry = in_spark.partitionId(), in_spark.attemptNumber() > 0
    with closing(channel.Sender(plan.address)) as sender, ExitStack() as stack:
        if plan.sends_heartbeats and not is_retry:
            stack.enter_context(channel.beating(sender.send, partition))
        task = Task(batches, partition, sender, plan.route, in_spark.taskAttemptId(), is_retry)
        try:
            pickled = plan.route.pack(plan.work(task))
        except plan.final as error:
            pickled = pickle.dumps(failure := Failure.of(error, partition))
            if not sender.send({"failure": vars(failure)}) and plan.barrier:
                # Only Spark can stop the others now. It quotes the first error that it gets.
                time.sleep(_GRACE_SECONDS if failure.is_secondary else 0)
                raise failure.for_spark() from None
    # Spark reuses a Python worker only if its input was read to the end.
    deque(batches, maxlen=0)
    yield from results.to_rows(partition, pickled, plan.chunk_bytes)


def _merge_task(
    merge: Callable[[Iterable[Any]], Any],
    final: tuple[type[Exception], ...],
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    def parts() -> Iterator[Any]:
        rows = (tuple(row.values()) for batch in batches for row in batch.to_pylist())
        for each in results.from_rows(rows):
            if isinstance(each, Failure):
                raise each.error()
            yield each

    try:
        result = merge(parts())
    except final as error:
        result = Failure.of(error)
    deque(batches, maxlen=0)
    yield from results.to_rows(0, pickle.dumps(result), lazy_files.CHUNK_BYTES)
