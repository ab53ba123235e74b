"""All that we need of PySpark and that it offers no public name for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pyspark
from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._errors import private_name

_private = partial(private_name, "pyspark")


def spark_context(spark: SparkSession) -> Any:
    """Return the session's SparkContext, or None under Spark Connect."""
    return vars(spark).get("_sc")


def jvm(spark: SparkSession) -> Any:
    return _private(spark, "_sc._jvm")


def hadoop(spark: SparkSession) -> tuple[Any, Any]:
    """Return the JVM, and Hadoop's settings in it."""
    return jvm(spark), _private(spark, "_jsparkSession").sessionState().newHadoopConf()


def max_concurrent_tasks(spark: SparkSession, profile: Any) -> int:
    scala = _private(spark, "_sc._jsc").sc()
    profiles = scala.resourceProfileManager()
    if profile is None:
        return scala.maxNumConcurrentTasks(profiles.defaultResourceProfile())
    profiles.addResourceProfile(in_java := _private(profile, "_java_resource_profile"))
    return scala.maxNumConcurrentTasks(in_java)


def count_executors(spark: SparkSession) -> int:
    return _private(spark, "_sc._jsc").sc().getExecutorIds().size()


def physical_plan(frame: DataFrame) -> str:
    """Return what `explain` would print. It runs no job."""
    if spark_context(frame.sparkSession) is None:
        return _private(frame, "_explain_string")()
    execution = _private(frame, "_jdf").queryExecution()
    return jvm(frame.sparkSession).PythonSQLUtils.explainString(execution, "simple")


def broadcast_parts(broadcast: Any) -> tuple[str, Any]:
    """Return the file that PySpark keeps for a broadcast, and the Java object that reads it."""
    return _private(broadcast, "_path"), _private(broadcast, "_python_broadcast")


def read_broadcast(broadcast: Any) -> Any:
    """Read it without the copy that `value` would keep for as long as the worker lives."""
    is_loaded = hasattr(broadcast, "_value")
    return broadcast.value if is_loaded else broadcast.load_from_path(_private(broadcast, "_path"))


def files_for_another_process() -> Callable[[], None]:
    """In a task, return a function that makes `SparkFiles.get` work in another process."""
    return partial(_set_files_root, pyspark.SparkFiles.getRootDirectory())


def _set_files_root(root: str) -> None:
    pyspark.SparkFiles._root_directory, pyspark.SparkFiles._is_running_on_worker = root, True
