"""What an executor has for its tasks, as far as Spark's settings and slots tell."""

import math

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, internals
from spark_dl_ml._errors import ConfigError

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


def cores_for_a_gpu_task(spark: SparkSession) -> int:
    """Return a task's share of the cores, where GPUs limit the tasks and the rest would idle."""
    of_task, of_executor = (
        context.number(spark, f"spark.{each}.resource.gpu.amount") for each in ("task", "executor")
    )
    given = context.number(spark, "spark.executor.cores")
    return int(given * of_task / of_executor) if of_executor else 0


def most_slots(spark: SparkSession, cores_per_task: float) -> int | None:
    """Count the tasks that dynamic allocation could ever run at once, if it has a known limit."""
    most = int(context.number(spark, "spark.dynamicAllocation.maxExecutors"))
    return most * int(cores(spark) / cores_per_task) or None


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
