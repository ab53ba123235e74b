"""All use of the SparkContext. Without one, as under Spark Connect, each function does without."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from pyspark import __version__, inheritable_thread_target
from pyspark.accumulators import AccumulatorParam
from pyspark.sql import SparkSession

from spark_dl_ml._errors import ConfigError

# In the first moments of an application, its executors have not all registered yet.
_START_UP_SECONDS = 30
# The JVM holds a broadcast in memory while it sends it, and may have a small heap.
_BROADCAST_BYTES = 1 << 25


def _context(spark: SparkSession) -> Any:
    return vars(spark).get("_sc")


def is_classic(spark: SparkSession) -> bool:
    return _context(spark) is not None


def is_local(spark: SparkSession) -> bool:
    """Whether the executor is the driver's own process."""
    context = _context(spark)
    return context is not None and context._jsc.sc().isLocal()


def driver_host(spark: SparkSession) -> str | None:
    """The address at which executors reach this process, if they do."""
    if _context(spark) is None:
        return None
    return "127.0.0.1" if is_local(spark) else spark.conf.get("spark.driver.host")


def gpu_fast_paths(spark: SparkSession) -> bool:
    """Whether the user has opted in to the optimizations that have not yet run on a GPU."""
    return str(spark.conf.get("spark.dlml.gpuFastPaths", "false")).lower() == "true"


def count_slots(spark: SparkSession) -> int | None:
    """How many tasks Spark can run at once, where that is visible."""
    if (context := _context(spark)) is None:
        return None
    scala = context._jsc.sc()
    return scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile())


def check_slots(spark: SparkSession, workers: int) -> None:
    context = _context(spark)
    if context is None or workers == 1:
        return
    while (slots := count_slots(spark) or 0) < workers:
        if is_local(spark) or time.time() > context.startTime / 1000 + _START_UP_SECONDS:
            raise ConfigError(
                f"numWorkers is {workers}, but Spark can run only {slots} tasks at once, and all "
                "workers must run together. Lower numWorkers, or give Spark more cores."
            )
        time.sleep(0.2)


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
        cancel(tag)

    add(tag)
    try:
        yield cancel_jobs
    finally:
        remove(tag)


def inheriting(spark: SparkSession, target: Callable[[], None]) -> Callable[[], None]:
    """For a new thread, whose jobs are to have this one's group, tags and scheduler pool."""
    if is_classic(spark) and __version__.startswith("3."):
        return inheritable_thread_target(target)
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


def share(spark: SparkSession, files: dict[str, bytes]) -> SharedFiles:
    context = _context(spark)
    if context is None:
        return SharedFiles({name: [content] for name, content in files.items()})
    return SharedFiles(
        {
            name: [
                context.broadcast(content[start : start + _BROADCAST_BYTES])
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


class HadoopPath:
    """A file or folder at any place that Spark can write."""

    def __init__(self, spark: SparkSession, path: str) -> None:
        context = _context(spark)
        if context is None:
            raise ConfigError("Saving and loading need a classic SparkSession, not Spark Connect.")
        self._new_path = context._jvm.org.apache.hadoop.fs.Path
        self._path = self._new_path(path)
        settings = spark._jsparkSession.sessionState().newHadoopConf()
        self._filesystem = self._path.getFileSystem(settings)
        if self._filesystem.getUri().getScheme() == "file":
            # No hidden .crc files, which go stale when a model is copied: saves have checksums.
            self._filesystem = context._jvm.org.apache.hadoop.fs.RawLocalFileSystem()
            self._filesystem.initialize(context._jvm.java.net.URI("file:///"), settings)

    def exists(self) -> bool:
        return self._filesystem.exists(self._path)

    def replace_with(self, local_folder: str, complete: Callable[[str], None]) -> None:
        """What was here is deleted only once the upload has arrived and `complete` added to it."""
        upload = self._new_path(self._path.getParent(), f"upload-{uuid.uuid4().hex}")
        try:
            self._filesystem.copyFromLocalFile(False, self._new_path(local_folder), upload)
            complete(upload.toString())
        except BaseException:
            self._filesystem.delete(upload, True)
            raise
        self._filesystem.delete(self._path, True)
        if not self._filesystem.rename(upload, self._path):
            raise OSError(f"Could not rename {upload} to {self._path}.")

    def download(self, local_path: str) -> None:
        self._filesystem.copyToLocalFile(False, self._path, self._new_path(local_path), True)
