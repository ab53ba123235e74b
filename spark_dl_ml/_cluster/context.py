"""A session's settings, slots and control of jobs, alike in classic Spark and under Connect."""

import math
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from pyspark import TaskContext, __version__, inheritable_thread_target
from pyspark.accumulators import AddingAccumulatorParam
from pyspark.errors import PySparkException
from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests
from pyspark.sql import SparkSession

from spark_dl_ml import _dependencies
from spark_dl_ml._cluster import internals
from spark_dl_ml._cluster.internals import spark_context
from spark_dl_ml._data.limits import parse_size
from spark_dl_ml._errors import ConfigError

ALLOW_UNENCRYPTED = "spark.dlml.allowUnencrypted"
TRAFFIC_ENCRYPTION = (
    "spark.authenticate.enableSaslEncryption",
    "spark.network.crypto.enabled",
    "spark.ssl.enabled",
    "spark.ssl.rpc.enabled",
)

_profiles: WeakKeyDictionary[SparkSession, dict[tuple[int, int], Any]] = WeakKeyDictionary()


def task() -> TaskContext:
    """Return the context of the Spark task that is running."""
    found = TaskContext.get()
    assert found is not None
    return found


def is_classic(spark: SparkSession) -> bool:
    return spark_context(spark) is not None


def release(spark: SparkSession) -> tuple[int, ...]:
    """Return the older of the client's and the server's release, which Connect lets differ."""
    return min(map(_dependencies.release, (__version__, spark.version)))[:2]


def setting(spark: SparkSession, name: str) -> str | None:
    with suppress(PySparkException):  # A Connect server may keep its settings to itself.
        return spark.conf.get(name, None)
    return None


def hadoop_settings(spark: SparkSession, pattern: str) -> dict[str, str]:
    """Return those of Hadoop's settings whose names match. Spark Connect shows only Spark's own."""
    if is_classic(spark):
        return dict(internals.hadoop(spark)[1].getValByRegex(pattern))
    with suppress(PySparkException):
        # In this order a bare name overrules the same one with Spark's prefix.
        everything = sorted(getattr(spark.conf, "getAll", {}).items(), reverse=True)
        named = {name.removeprefix("spark.hadoop."): value for name, value in everything}
        return {name: value for name, value in named.items() if re.search(pattern, name)}
    return {}


def number(spark: SparkSession, name: str) -> float:
    """Read one of Spark's own numeric settings. It is 0 if unset."""
    return float(setting(spark, name) or 0)


def size(spark: SparkSession, name: str, default: int = 0) -> int:
    """Read one of Spark's own sizes, in bytes. A bare number for a memory counts in MiB."""
    given = parse_size(setting(spark, name) or "", "m" if "memory" in name.lower() else " ")
    return default if given is None else given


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


def allocates_dynamically(spark: SparkSession) -> bool:
    return is_on(spark, "spark.dynamicAllocation.enabled") and not is_local(spark)


def is_elastic(spark: SparkSession) -> bool:
    """Whether tasks that wait bring more executors. Databricks scales without Spark's setting."""
    scaling = setting(spark, "spark.databricks.clusterUsageTags.clusterScalingType")
    return allocates_dynamically(spark) or scaling == "autoscaling"


def required_encryption(spark: SparkSession, *names: str) -> str | None:
    """Return one of these settings that is on, unless `ALLOW_UNENCRYPTED` is on too."""
    found = next((name for name in names if is_on(spark, name)), None)
    return None if found and is_on(spark, ALLOW_UNENCRYPTED) else found


def driver_host(spark: SparkSession) -> str | None:
    """Return the address at which executors reach this process, or None if they must not."""
    if spark_context(spark) is None:
        return None
    if is_local(spark):
        return "127.0.0.1"
    if required_encryption(spark, *TRAFFIC_ENCRYPTION):
        return None
    return setting(spark, "spark.driver.host")


def gpu_fast_paths(spark: SparkSession) -> bool:
    """Whether the user has opted in to the optimizations that have not yet run on a GPU."""
    return is_on(spark, "spark.dlml.gpuFastPaths")


def age_seconds(spark: SparkSession) -> float:
    context = spark_context(spark)
    return math.inf if context is None else time.time() - context.startTime / 1000


def count_slots(spark: SparkSession, profile: Any = None) -> int | None:
    """Count the tasks that Spark can run at once. Under Spark Connect this is unknown."""
    return internals.max_concurrent_tasks(spark, profile) if is_classic(spark) else None


def runs_any_task(spark: SparkSession) -> bool:
    tracker = spark_context(spark).statusTracker()
    stages = map(tracker.getStageInfo, tracker.getActiveStageIds())
    return any(stage and stage.numActiveTasks for stage in stages)


def takes_profiles(spark: SparkSession) -> bool:
    """Whether one stage's tasks can be given other resources than the rest."""
    return not is_local(spark) and release(spark) >= (4, 0)


def task_profile(spark: SparkSession, cores: int, gpus: int) -> Any:
    """Ask for so many cores and GPUs for each task of one stage."""
    known = _profiles.setdefault(spark, {})  # Spark keeps every profile for good.
    if (cores, gpus) not in known:
        requests = TaskResourceRequests().cpus(cores)
        requests = requests.resource("gpu", gpus) if gpus else requests
        known[cores, gpus] = ResourceProfileBuilder().require(requests).build
    return known[cores, gpus]


@contextmanager
def cancellable(spark: SparkSession) -> Iterator[Callable[[], None]]:
    """Yield a function that cancels, from any thread, the jobs that this block starts."""
    tag = f"spark-dl-ml-{uuid.uuid4().hex}"
    context = spark_context(spark)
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
    """Wrap a new thread's target, so that its jobs get this thread's group, tags and pool."""
    if __version__.startswith("3."):
        return inheritable_thread_target(target) if is_classic(spark) else target
    return inheritable_thread_target(spark)(target)


@contextmanager
def notes_by_partition(
    spark: SparkSession,
) -> Iterator[tuple[dict[int, Any], Callable[[int, Any], None]]]:
    """Collect a value from each task of another library's job: yields the dict, and the setter."""
    accumulator = spark_context(spark).accumulator([], AddingAccumulatorParam([]))
    notes: dict[int, Any] = {}
    yield notes, lambda partition, value: accumulator.add([(partition, value)])
    notes.update(accumulator.value)
    accumulator.value = []  # PySpark keeps every accumulator for good.
