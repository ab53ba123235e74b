"""An executor's cores, GPUs and memory: what Spark gives a task, and what more a fit may take."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, internals
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._worker.rank import IDLE_SECONDS, Resources, physical_cores

_LEAST_OVERHEAD = 384 << 20
# The part of spark.executor.memory that each cluster manager adds for Python, if it enforces any.
_OVERHEAD_FACTORS = {
    "yarn": ("spark.yarn.executor.memoryOverheadFactor", 0.1),
    "k8s": ("spark.kubernetes.memoryOverheadFactor", 0.4),
}
# A Python worker that has only imported a framework, and one that also works on its batches.
_LEAST_FOR_A_FRAMEWORK, _AMPLE_FOR_A_FRAMEWORK = 320 << 20, 1 << 30


def task_core_amount(spark: SparkSession) -> float:
    """Return what Spark counts for a task, which may be a fraction of a core."""
    return context.number(spark, "spark.task.cpus") or 1


def task_cores(spark: SparkSession) -> int:
    """Return the threads of a task."""
    return math.ceil(task_core_amount(spark))


def count(spark: SparkSession) -> int:
    """Count the executors that are up. It is 0 where that is unknown."""
    if context.is_local(spark):
        return 1
    return internals.count_executors(spark) if context.is_classic(spark) else 0


def count_asked_for(spark: SparkSession) -> int:
    """Count the executors that a cluster of fixed size is to have, or 0 where that is unknown."""
    each = context.number(spark, "spark.executor.cores")
    standalone = context.number(spark, "spark.cores.max") // each if each else 0
    return int(standalone or context.number(spark, "spark.executor.instances"))


def cores(spark: SparkSession) -> int:
    """Return one executor's cores, or 0 where that is unknown."""
    if not context.is_local(spark) and (given := context.number(spark, "spark.executor.cores")):
        return int(given)
    total = (context.count_slots(spark) or 0) * task_core_amount(spark)
    return math.ceil(round(total, 6)) // max(1, count(spark))


def most_slots(spark: SparkSession, cores_per_task: float) -> int | None:
    """Count the tasks that dynamic allocation could ever run at once, if it has a known limit."""
    most = int(context.number(spark, "spark.dynamicAllocation.maxExecutors"))
    return most * int(cores(spark) / cores_per_task) or None


def resources_of(spark: SparkSession, **known: Any) -> Callable[[], Resources]:
    """On the driver, make the function with which a task finds out its `Resources`."""
    return partial(
        task_resources,
        local=context.is_local(spark),
        idle_seconds=context.seconds(spark, "spark.dlml.gpuIdleSeconds", IDLE_SECONDS),
        gpu_cores=_cores_for_a_gpu_task(spark),
        **known,
    )


def task_resources(**known: Any) -> Resources:
    """Describe what Spark gave to the task that calls this. `known` has the driver's part."""
    task = context.task()
    assigned = task.resources().get("gpu")
    return Resources(
        cores=max(1, int(task.cpus())),
        core_amount=float(getattr(task, "cpuAmount", task.cpus)()),  # Fractions came in Spark 4.3.
        gpu_address=assigned.addresses[0] if assigned and assigned.addresses else None,
        owner=os.getppid(),  # Spark's daemon, from which all Python workers of an executor fork.
        adopt_files=internals.files_for_another_process(),
        **known,
    )


def _cores_for_a_gpu_task(spark: SparkSession) -> int:
    """Return a task's share of the cores, where GPUs limit the tasks and the rest would idle."""
    of_task, of_executor = (
        context.number(spark, f"spark.{each}.resource.gpu.amount") for each in ("task", "executor")
    )
    given = context.number(spark, "spark.executor.cores")
    return int(given * of_task / of_executor) if of_executor else 0


def python_memory(spark: SparkSession) -> int | None:
    """Return the bytes that all Python workers of an executor may use, if Spark limits that."""
    if given := context.size(spark, _python_memory_setting(spark)):
        return given
    manager = (context.setting(spark, "spark.master") or "").partition(":")[0]
    if manager not in _OVERHEAD_FACTORS:
        return None
    name, default = _OVERHEAD_FACTORS[manager]
    factor = context.number(spark, "spark.executor.memoryOverheadFactor")
    heap = context.size(spark, "spark.executor.memory", 1 << 30)
    least = context.size(spark, "spark.executor.minMemoryOverhead", _LEAST_OVERHEAD)
    return max(least, int(heap * (factor or context.number(spark, name) or default)))


def check_room_to_score(spark: SparkSession, weights: int) -> None:
    """Refuse weights for which the cluster's manager would kill one executor after another."""
    allowed = None if context.is_local(spark) else python_memory(spark)
    if allowed is None or weights + _LEAST_FOR_A_FRAMEWORK <= allowed:
        return
    tasks = max(1, int(cores(spark) / task_core_amount(spark)))
    enough = math.ceil(tasks * (weights + _AMPLE_FOR_A_FRAMEWORK) / (1 << 30))
    raise ConfigError(
        f"Scoring takes {weights >> 20:,} MiB for weights and at least "
        f"{_LEAST_FOR_A_FRAMEWORK >> 20} MiB for the framework, but Spark allows an executor's "
        f"Python {allowed >> 20:,} MiB. For {tasks} task(s) on each executor, start Spark with "
        f"{_python_memory_setting(spark)}={enough}g."
    )


def _python_memory_setting(spark: SparkSession) -> str:
    own = "spark.executor.pyspark.memory"
    return own if context.size(spark, own) else "spark.executor.memoryOverhead"


def can_reserve_cores(spark: SparkSession) -> bool:
    """Whether a profile gets cores on the present executors, and not new executors of its own."""
    return context.takes_profiles(spark) and not context.is_elastic(spark)


def spare_cores(spark: SparkSession, workers: int, fits: int) -> int:
    """Return the most cores that a rank can take, while so many fits run side by side."""
    each = cores(spark)
    if context.is_local(spark):
        return min(each, physical_cores()) // (workers * fits)
    if can_reserve_cores(spark):
        return each // math.ceil(workers * fits / max(1, count(spark)))
    # Spark may put them all on one executor. Only the ranks of one fit can count each other there.
    return each if fits == 1 else each // (workers * fits)


@dataclass(eq=False)
class _Claim:
    cores: float
    is_unknown_to_spark: bool


_claims: list[_Claim] = []
_claims_changed = threading.Condition()


@contextmanager
def claim_cores(spark: SparkSession, amount: float, is_unknown_to_spark: bool) -> Iterator[None]:
    """Hold cores for a stage of ranks, so that two fits do not use the same ones.

    Spark queues tasks for the cores that it hands out. This queues stages that take more.
    """
    claim = _Claim(amount, is_unknown_to_spark)

    def must_wait() -> bool:
        together = [*_claims, claim]
        if len(together) == 1 or not any(each.is_unknown_to_spark for each in together):
            return False
        slots = context.count_slots(spark) or math.inf
        return sum(each.cores for each in together) > slots * task_core_amount(spark)

    with _claims_changed:
        while must_wait():
            _claims_changed.wait(1)  # Executors may be added too.
        _claims.append(claim)
    try:
        yield
    finally:
        with _claims_changed:
            _claims.remove(claim)
            _claims_changed.notify_all()


def count_running_stages() -> int:
    """Count the stages of ranks that this process is running."""
    return len(_claims)


def has_spark_to_itself(spark: SparkSession) -> bool:
    """Whether a fit that starts now is alone. In another thread it is usually one of many."""
    is_main = threading.current_thread() is threading.main_thread()
    return context.is_classic(spark) and is_main and not _claims and not spark.streams.active
