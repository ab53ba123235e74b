"""What an executor has for its tasks, as far as Spark's settings and slots tell."""

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, internals
from spark_dl_ml._data.sizes import parse_size

_LEAST_OVERHEAD = 384 << 20
# The part of spark.executor.memory that each cluster manager adds for Python, if it enforces any.
_OVERHEAD_FACTORS = {"yarn": 0.1, "k8s": 0.4}


def task_cores(spark: SparkSession) -> int:
    return int(context.number(spark, "spark.task.cpus")) or 1


def count(spark: SparkSession) -> int:
    """Count the executors that are up. It is 0 where that is unknown."""
    if context.is_local(spark):
        return 1
    return internals.count_executors(spark) if context.is_classic(spark) else 0


def cores(spark: SparkSession) -> int:
    """Return one executor's cores, or 0 where that is unknown."""
    if not context.is_local(spark) and (given := context.number(spark, "spark.executor.cores")):
        return int(given)
    return (context.count_slots(spark) or 0) * task_cores(spark) // max(1, count(spark))


def cores_for_a_gpu_task(spark: SparkSession) -> int:
    """Return a task's share of the cores, where GPUs limit the tasks and the rest would idle."""
    of_task, of_executor = (
        context.number(spark, f"spark.{each}.resource.gpu.amount") for each in ("task", "executor")
    )
    given = context.number(spark, "spark.executor.cores")
    return int(given * of_task / of_executor) if of_executor else 0


def most_slots(spark: SparkSession, cores_per_task: int) -> int | None:
    """Count the tasks that dynamic allocation could ever run at once, if it has a known limit."""
    most = int(context.number(spark, "spark.dynamicAllocation.maxExecutors"))
    return most * (cores(spark) // cores_per_task) or None


def python_memory(spark: SparkSession) -> int | None:
    """Return the bytes that all Python workers of an executor may use, if Spark limits that."""

    def size(name: str) -> int | None:
        return parse_size(context.setting(spark, f"spark.executor.{name}") or "", bare_unit="m")

    if given := size("pyspark.memory") or size("memoryOverhead"):
        return given
    manager = (context.setting(spark, "spark.master") or "").partition(":")[0]
    if manager not in _OVERHEAD_FACTORS:
        return None
    factor = context.number(spark, "spark.executor.memoryOverheadFactor")
    heap = size("memory") or 1 << 30
    return max(_LEAST_OVERHEAD, int(heap * (factor or _OVERHEAD_FACTORS[manager])))
