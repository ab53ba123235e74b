"""Where Horovod's users say that training runs."""

from collections.abc import Mapping
from typing import Any

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context
from spark_dl_ml._errors import ConfigError

_IGNORED = (
    *("use_mpi", "use_gloo", "extra_mpi_args", "executable"),
    *("verbose", "stdout", "stderr", "prefix_output_with_timestamp"),
)


class SparkBackend:
    """The number of workers, and what else Horovod passed to `horovod.spark.run`.

    >>> TorchEstimator(backend=SparkBackend(num_proc=2))
    """

    __module__ = "spark_dl_ml.horovod"

    def __init__(
        self,
        num_proc: int | None = None,
        env: Mapping[str, str] | None = None,
        *,
        nics: Any = None,
        start_timeout: float | None = None,
        **others: Any,
    ) -> None:
        names = [nics] if isinstance(nics, str) else list(nics or ())
        if env:
            raise ConfigError("SparkBackend cannot set env. Use Spark's spark.executorEnv.NAME.")
        if len(names) > 1:
            raise ConfigError(f"nics has {sorted(names)}, but workers use one interface. Name it.")
        if unknown := sorted(set(others) - set(_IGNORED)):
            raise ConfigError(f"SparkBackend has no arguments {unknown}.")
        self._num_proc, self._ignored = num_proc, sorted(others)
        self._params = {"networkInterface": next(iter(names), None), "timeout": start_timeout}

    def num_processes(self) -> int:
        return self._num_proc or _default_parallelism()

    def run(self, *args: Any, **kwargs: Any) -> None:
        raise ConfigError("SparkBackend cannot run a function. Use spark_dl_ml.run.")


def _default_parallelism() -> int:
    spark = SparkSession.active()
    given = context.setting(spark, "spark.default.parallelism")
    return int(given or context.count_slots(spark) or 1)
