"""Runs a function on each partition of a DataFrame, and brings back its results or its error.

A task returns an error as its result and does not raise it. So Spark does not retry what cannot
succeed, the Python worker stays warm, and the driver shows the error without a JVM stack trace.
"""

import json
import math
import pickle
import re
import signal
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame

from spark_dl_ml._cluster import context, heartbeat, versions
from spark_dl_ml._errors import (
    Cancelled,
    ConfigError,
    Crashed,
    DataError,
    PeerLost,
    SlotsLost,
    TrainingError,
    WorkerLost,
)
from spark_dl_ml._worker import channel, memory

T = TypeVar("T")

CRASHED = "A worker crashed or ran out of memory. The executors' logs say more."

# After a failure, the other tasks get this long to end by themselves before they are killed.
_GRACE_SECONDS = 1.5
_CHUNK_BYTES = 1 << 20
_RESULTS = "partition int, position long, content binary"


@dataclass(frozen=True)
class Task:
    batches: Iterator[pa.RecordBatch]
    partition: int
    send: Callable[[channel.Message], object]


@dataclass(frozen=True, kw_only=True)
class Watchdog:
    """For a job that is not to hang."""

    timeout: float
    """The longest that a task may be silent."""
    reason_to_stop: Callable[[], str | None] = lambda: None


@dataclass(frozen=True)
class _Failure:
    kind: str
    message: str
    traceback: str = ""
    partition: int | None = None
    time: float = field(default_factory=time.time)

    @classmethod
    def of(cls, error: Exception, partition: int) -> "_Failure":
        trace = "".join(traceback.format_exception(error))
        return cls(type(error).__name__, str(error)[:2000], trace[-8000:], partition)

    def error(self) -> Exception:
        for ours in (ConfigError, DataError):
            if self.kind == ours.__name__:
                return ours(self.message)
        if self.kind == SlotsLost.__name__:
            return SlotsLost(self.message)
        if self.kind in (PeerLost.__name__, Crashed.__name__):
            return WorkerLost(self.message, self.partition, self.traceback)
        summary = f"Rank {self.partition} failed. {self.kind}: {self.message}"
        if self.kind == TrainingError.__name__:
            summary = self.message
        return TrainingError(summary, self.partition, self.traceback)

    def as_exception(self) -> Exception:
        """In a form that survives Spark's quoting."""
        encoded = json.dumps(vars(self)).encode().hex()
        return RuntimeError(f"{self.kind}: {self.message} failure:{encoded};")

    @classmethod
    def quoted_in(cls, error: BaseException) -> list["_Failure"]:
        found = re.findall(r"failure:([0-9a-f]+);", str(error))
        return [cls(**json.loads(bytes.fromhex(each))) for each in found]


def run(
    frame: DataFrame,
    work: Callable[[Task], T],
    *,
    final: tuple[type[Exception], ...] = (ConfigError, DataError),
    barrier: bool = False,
    profile: Any = None,
    watch: Watchdog | None = None,
    receive: Callable[[channel.Message], None] = lambda message: None,
) -> list[T]:
    """Each partition's result, in order. Errors other than `final` are left to Spark to retry."""
    spark, results = frame.sparkSession, list[Any]()
    with _plain_ctrl_c(), context.cancellable(spark) as cancel:
        monitor = _JobMonitor(watch, receive, cancel)
        failures = monitor.failures
        try:
            with (
                channel.listen(context.driver_host(spark), monitor.receive) as address,
                heartbeat.every_second(monitor.look),
            ):
                task = partial(
                    _run_task, versions.SameRelease(), work, final, address, barrier, bool(watch)
                )
                options = {"profile": profile} if profile else {}
                results = _join(frame.mapInArrow(task, _RESULTS, barrier, **options).collect())
        except BaseException as error:
            cancel()  # After Ctrl-C the job is still running.
            if isinstance(error, Exception) and _follows_ctrl_c(error):
                raise KeyboardInterrupt from None
            failures += _Failure.quoted_in(error)
            if not (failures and isinstance(error, Exception)):
                if re.search(
                    r"Job \d+ cancelled|SPARK_JOB_CANCELLED|OPERATION_CANCELED", str(error)
                ):
                    raise Cancelled("The Spark job was cancelled.") from None
                if explained := versions.explain(error):
                    raise explained from error
                raise
        else:
            failures = [result for result in results if isinstance(result, _Failure)]
    if failures:
        first = min(failures, key=lambda failure: (failure.kind == PeerLost.__name__, failure.time))
        raise first.error()
    return results


@contextmanager
def _plain_ctrl_c() -> Iterator[None]:
    """PySpark's handler calls the JVM in the midst of a read, and Py4J then loses the interrupt."""
    handler = signal.getsignal(signal.SIGINT)
    is_sparks = str(getattr(handler, "__module__", "")).startswith("pyspark")
    if not is_sparks or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _follows_ctrl_c(error: BaseException | None) -> bool:
    """Py4J may raise an error of its own while it cleans up after it."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _follows_ctrl_c(error.__context__)
    )


class _JobMonitor:
    """On the driver: collects failures, and cancels a job that has had one."""

    def __init__(
        self,
        watch: Watchdog | None,
        receive: Callable[[channel.Message], None],
        cancel: Callable[[], None],
    ) -> None:
        self._watch, self._receive, self._cancel = (
            watch or Watchdog(timeout=math.inf),
            receive,
            cancel,
        )
        self._monitor = heartbeat.HeartbeatMonitor(self._watch.timeout)
        self._deadline = math.inf
        self.failures: list[_Failure] = []

    def receive(self, message: channel.Message) -> None:
        if "heartbeat" in message:
            if self._monitor.is_a_retry(message):  # It would start from a stale checkpoint.
                self._fail(_Failure(Crashed.__name__, CRASHED, partition=message["heartbeat"]), 0)
            self._monitor.receive(message)
        elif "failure" in message:
            self._fail(_Failure(**message["failure"]), _GRACE_SECONDS)
        else:
            with suppress(Exception):  # Heartbeats must get through even if nothing can be shown.
                self._receive(message)

    def look(self) -> None:
        if (silent := self._monitor.silent_task()) is not None:
            problem = f"Rank {silent} was silent for {self._watch.timeout:g} seconds."
            self._fail(_Failure(PeerLost.__name__, problem, partition=silent), 0)
        elif reason := self._watch.reason_to_stop():
            kind = PeerLost if self._monitor.has_heard_any else SlotsLost
            self._fail(_Failure(kind.__name__, reason), 0)
        if time.monotonic() >= self._deadline:
            self._cancel()

    def _fail(self, failure: _Failure, grace: float) -> None:
        self.failures.append(failure)
        self._deadline = min(self._deadline, time.monotonic() + grace)


def _run_task(
    _: versions.SameRelease,
    work: Callable[[Task], Any],
    final: tuple[type[Exception], ...],
    address: channel.Address | None,
    barrier: bool,
    watched: bool,
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    memory.freeze_imports()
    task_context = TaskContext.get()
    assert task_context is not None
    partition = task_context.partitionId()
    with closing(channel.Sender(address)) as sender, ExitStack() as stack:
        if watched:
            stack.enter_context(
                heartbeat.beating(sender.send, partition, task_context.taskAttemptId())
            )
        try:
            result = work(Task(batches, partition, sender.send))
        except final as error:
            result = _Failure.of(error, partition)
            if not sender.send({"failure": vars(result)}) and barrier:
                # Only Spark can stop the others now. It quotes the first error that it gets.
                time.sleep(_GRACE_SECONDS if result.kind == PeerLost.__name__ else 0)
                raise result.as_exception() from None
    # Spark reuses a Python worker only if its input was read to the end.
    deque(batches, maxlen=0)
    content = pickle.dumps(result)
    for start in range(0, len(content), _CHUNK_BYTES):
        yield pa.RecordBatch.from_pydict(
            {
                "partition": pa.array([partition], pa.int32()),
                "position": [start],
                "content": [content[start : start + _CHUNK_BYTES]],
            }
        )


def _join(rows: list[Any]) -> list[Any]:
    chunks = defaultdict(list)
    for partition, _, content in sorted(rows):
        chunks[partition].append(content)
    return [pickle.loads(b"".join(each)) for each in chunks.values()]
