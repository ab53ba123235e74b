"""Where Horovod's users say that data is kept, and that training runs."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._params.secrets import Secrets
from spark_dl_ml._storage.locations import check_no_credentials

_IGNORED = (
    *("use_mpi", "use_gloo", "extra_mpi_args", "executable"),
    *("verbose", "stdout", "stderr", "prefix_output_with_timestamp"),
)


class Store:
    """A folder that the driver and all executors reach, with Horovod's layout.

    >>> TorchEstimator(store=Store.create("s3://bucket/horovod"))
    """

    __module__ = "spark_dl_ml.horovod"

    def __init__(
        self,
        prefix_path: str | PathLike[str],
        train_path: str | None = None,
        val_path: str | None = None,
        test_path: str | None = None,
        runs_path: str | None = None,
        save_runs: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> None:
        if others:
            raise ConfigError(
                f"Store cannot take {sorted(others)}. Put a host and port into the URL, and other "
                "settings of the file system into storage_options."
            )
        check_no_credentials(fspath(prefix_path))
        self.prefix_path = fspath(prefix_path).rstrip("/")
        self.storage_options, self._save_runs = Secrets(storage_options or {}), save_runs
        given = {"train": train_path, "val": val_path, "test": test_path}
        self._data = {k: v or f"{self.prefix_path}/intermediate_{k}_data" for k, v in given.items()}
        self._runs = runs_path or f"{self.prefix_path}/runs"

    @classmethod
    def create(cls, prefix_path: str | PathLike[str], *args: Any, **kwargs: Any) -> "Store":
        return cls(prefix_path, *args, **kwargs)

    def get_train_data_path(self, idx: int | None = None) -> str:
        return self._data_path("train", idx)

    def get_val_data_path(self, idx: int | None = None) -> str:
        return self._data_path("val", idx)

    def get_test_data_path(self, idx: int | None = None) -> str:
        return self._data_path("test", idx)

    def saving_runs(self) -> bool:
        return self._save_runs

    def get_runs_path(self) -> str:
        return self._runs

    def get_run_path(self, run_id: str) -> str:
        if not run_id or ".." in run_id.split("/"):
            raise ConfigError(f"run_id cannot be {run_id!r}. It names a folder within the store.")
        return f"{self._runs}/{run_id}"

    def get_checkpoint_path(self, run_id: str) -> str | None:
        return self.get_run_path(run_id) if self._save_runs else None

    def get_logs_path(self, run_id: str) -> str | None:
        return f"{self.get_run_path(run_id)}/logs" if self._save_runs else None

    def __repr__(self) -> str:
        return f"Store({self.prefix_path!r})"

    def _data_path(self, kind: str, idx: int | None) -> str:
        return self._data[kind] if idx is None else f"{self._data[kind]}.{idx}"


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
