"""All use of the SparkContext. Without one, as under Spark Connect, each function does without."""

import math
import re
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import pyspark
from pyspark import __version__, inheritable_thread_target
from pyspark.accumulators import AccumulatorParam
from pyspark.errors import PySparkException
from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests
from pyspark.sql import SparkSession

from spark_dl_ml._cluster import broadcast_cleaner
from spark_dl_ml._errors import ConfigError

# The JVM holds a broadcast in memory while it sends it, and may have a small heap.
_BROADCAST_BYTES = 1 << 25


_profiles: WeakKeyDictionary[SparkSession, dict[int, Any]] = WeakKeyDictionary()


def _context(spark: SparkSession) -> Any:
    return vars(spark).get("_sc")


def is_classic(spark: SparkSession) -> bool:
    return _context(spark) is not None


def files_for_another_process() -> Callable[[], None]:
    """In a task. Returns what makes `SparkFiles.get` work in the process that calls it."""
    return partial(_set_files_root, pyspark.SparkFiles.getRootDirectory())


def _set_files_root(root: str) -> None:
    pyspark.SparkFiles._root_directory, pyspark.SparkFiles._is_running_on_worker = root, True


def setting(spark: SparkSession, name: str) -> str | None:
    with suppress(PySparkException):  # A Connect server may keep its settings to itself.
        return spark.conf.get(name, None)
    return None


def is_on(spark: SparkSession, name: str) -> bool:
    return str(setting(spark, name)).lower() == "true"


def seconds(spark: SparkSession, name: str, default: float) -> float:
    given = setting(spark, name) or default
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given)
    raise ConfigError(f"{name} is {given!r}, but takes a number of seconds, such as {default:g}.")


def is_local(spark: SparkSession) -> bool:
    """Whether Spark has one executor, inside its own JVM."""
    return bool(re.fullmatch(r"local(\[.*\])?", setting(spark, "spark.master") or ""))


def shares_machine(spark: SparkSession) -> bool:
    """Whether all tasks run beside this process, and so see its disk."""
    return is_classic(spark) and is_local(spark)


def driver_host(spark: SparkSession) -> str | None:
    """The address at which executors reach this process, if they do."""
    if _context(spark) is None:
        return None
    return "127.0.0.1" if is_local(spark) else setting(spark, "spark.driver.host")


def gpu_fast_paths(spark: SparkSession) -> bool:
    """Whether the user has opted in to the optimizations that have not yet run on a GPU."""
    return is_on(spark, "spark.dlml.gpuFastPaths")


def age_seconds(spark: SparkSession) -> float:
    context = _context(spark)
    return math.inf if context is None else time.time() - context.startTime / 1000


def count_slots(spark: SparkSession, profile: Any = None) -> int | None:
    """How many tasks Spark can run at once, where that is visible."""
    if (context := _context(spark)) is None:
        return None
    scala = context._jsc.sc()
    profiles = scala.resourceProfileManager()
    if profile is None:
        return scala.maxNumConcurrentTasks(profiles.defaultResourceProfile())
    profiles.addResourceProfile(profile._java_resource_profile)
    return scala.maxNumConcurrentTasks(profile._java_resource_profile)


def gpu_profile(spark: SparkSession, cores: int) -> Any:
    """Asks for a GPU and so many cores for each task of one stage, where Spark can do that."""
    if __version__.startswith("3."):
        warnings.warn(
            "Spark 3.5 cannot give a training task a whole GPU while other tasks get less. Set "
            "spark.task.resource.gpu.amount to 1, or use Spark 4.",
            stacklevel=2,
        )
        return None
    known = _profiles.setdefault(spark, {})  # Spark keeps every profile for good.
    if cores not in known:
        requests = TaskResourceRequests().cpus(cores).resource("gpu", 1)
        known[cores] = ResourceProfileBuilder().require(requests).build
    return known[cores]


@contextmanager
def cancellable(spark: SparkSession) -> Iterator[Callable[[], None]]:
    """Yields a function that cancels, from any thread, the jobs that this block starts."""
    tag = f"spark-dl-ml-{uuid.uuid4().hex}"
    context = _context(spark)
    if context is None:
        add, remove, cancel = spark.addTag, spark.removeTag, spark.interruptTag
    else:
        add, remove, cancel = context.addJobTag, context.removeJobTag, context.cancelJobsWithTag

    def cancel_jobs() -> None:
        try:
            cancel(tag)
        except Exception:  # Just after Ctrl-C, Py4J may close the next connection too.
            cancel(tag)

    add(tag)
    try:
        yield cancel_jobs
    finally:
        remove(tag)


def inheriting(spark: SparkSession, target: Callable[[], None]) -> Callable[[], None]:
    """For a new thread, whose jobs are to have this one's group, tags and scheduler pool."""
    if __version__.startswith("3."):
        return inheritable_thread_target(target) if is_classic(spark) else target
    return inheritable_thread_target(spark)(target)


@contextmanager
def notes_by_partition(
    spark: SparkSession,
) -> Iterator[tuple[dict[int, Any], Callable[[int, Any], None]]]:
    """For a job that others start: a dict that is filled after this block, and what tasks call."""
    accumulator, notes = _context(spark).accumulator({}, _Update()), dict[int, Any]()
    yield notes, partial(_note, accumulator)
    notes.update(accumulator.value)
    accumulator.value = {}  # PySpark keeps every accumulator for good.


def _note(accumulator: Any, partition: int, value: Any) -> None:
    accumulator.add({partition: value})


class _Update(AccumulatorParam[dict[int, Any]]):
    def zero(self, value: dict[int, Any]) -> dict[int, Any]:
        return {}

    def addInPlace(self, value1: dict[int, Any], value2: dict[int, Any]) -> dict[int, Any]:
        value1.update(value2)
        return value1


@dataclass(frozen=True)
class SharedFiles:
    """Files for executors. Broadcast, they travel once to each; otherwise with every task."""

    chunks: dict[str, list[Any]]

    def fetch(self) -> dict[str, bytes]:
        return {name: b"".join(map(_read, chunks)) for name, chunks in self.chunks.items()}

    def close(self) -> None:
        for chunk in (each for chunks in self.chunks.values() for each in chunks):
            if not isinstance(chunk, bytes):
                chunk.destroy()


def share(spark: SparkSession, files: dict[str, bytes]) -> SharedFiles:
    context = _context(spark)
    if context is None:
        return SharedFiles({name: [content] for name, content in files.items()})

    def broadcast(chunk: bytes) -> Any:
        broadcast_cleaner.watch(sent := context.broadcast(chunk), context._jvm)
        return sent

    return SharedFiles(
        {
            name: [
                broadcast(content[start : start + _BROADCAST_BYTES])
                for start in range(0, len(content), _BROADCAST_BYTES)
            ]
            for name, content in files.items()
        }
    )


def _read(chunk: Any) -> bytes:
    if isinstance(chunk, bytes):
        return chunk
    # `value` would keep a second copy of the weights for as long as the worker lives.
    return chunk.value if hasattr(chunk, "_value") else chunk.load_from_path(chunk._path)


def application(spark: SparkSession) -> object:
    """Changes when what `share` returned is no longer valid."""
    context = _context(spark)
    return None if context is None else context.applicationId


def physical_plan(frame: Any) -> str:
    """What `explain` would print. It runs no job."""
    if (context := _context(frame.sparkSession)) is None:
        return frame._explain_string()
    return context._jvm.PythonSQLUtils.explainString(frame._jdf.queryExecution(), "simple")


def hadoop(spark: SparkSession) -> tuple[Any, Any]:
    """The JVM, and Hadoop's settings in it."""
    return _context(spark)._jvm, spark._jsparkSession.sessionState().newHadoopConf()
