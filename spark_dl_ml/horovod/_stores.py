"""Horovod's stores: a folder with its layout, on any file system that `storePath` can name."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from os import PathLike, fspath
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow.parquet as pq
from pyarrow import fs
from pyspark.sql import SparkSession

from spark_dl_ml._cluster import paths
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._ml.params.auto_param import Secrets
from spark_dl_ml._storage.locations import Location, check_no_credentials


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
        checkpoint_filename: str | None = None,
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
        self.checkpoint_filename = checkpoint_filename or "checkpoint"
        self._runs = runs_path or f"{self.prefix_path}/runs"

    @classmethod
    def create(cls, prefix_path: str | PathLike[str], *args: Any, **kwargs: Any) -> "Store":
        """Make the kind of store that suits the path."""
        kind = HDFSStore if HDFSStore.matches(fspath(prefix_path)) else FilesystemStore
        return kind(prefix_path, *args, **kwargs)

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

    def get_checkpoints(self, run_id: str, suffix: str = ".checkpoint") -> list[str]:
        place = self._locate(self.get_run_path(run_id))
        found = place.filesystem.get_file_info(fs.FileSelector(place.path, allow_not_found=True))
        return sorted(each.path for each in found if each.path.endswith(suffix))

    def get_checkpoint_filename(self) -> str:
        return self.checkpoint_filename

    def get_logs_subdir(self) -> str:
        return "logs"

    def get_filesystem(self) -> fs.FileSystem:
        """Return pyarrow's file system, which takes the paths of `get_localized_path`."""
        return self._locate(self.prefix_path).filesystem

    def get_full_path(self, path: str) -> str:
        return self._locate(path).url

    def get_full_path_fn(self) -> Callable[[str], str]:
        return self.get_full_path

    def get_localized_path(self, path: str) -> str:
        return self._locate(path).path

    def exists(self, path: str) -> bool:
        place = self._locate(path)
        return bool(place.filesystem.get_file_info(place.path).type != fs.FileType.NotFound)

    def read(self, path: str) -> bytes:
        place = self._locate(path)
        with place.filesystem.open_input_file(place.path) as stream:
            return stream.read()

    def write_text(self, path: str, text: str) -> None:
        place = self._locate(path)
        place.filesystem.create_dir(os.path.dirname(place.path))
        with place.filesystem.open_output_stream(place.path, compression=None) as stream:
            stream.write(text.encode())

    def get_parquet_dataset(self, path: str) -> pq.ParquetDataset:
        place = self._locate(path)
        return pq.ParquetDataset(place.path, filesystem=place.filesystem)

    def is_parquet_dataset(self, path: str) -> bool:
        try:
            return bool(self.get_parquet_dataset(path).files)
        except (OSError, ValueError):
            return False

    def get_local_output_dir_fn(self, run_id: str) -> Callable[[], AbstractContextManager[str]]:
        return TemporaryDirectory

    def sync_fn(self, run_id: str) -> Callable[[str], None]:
        """Return a function that copies what a local folder holds into the run's."""
        place = self._locate(self.get_run_path(run_id))

        def sync(folder: str) -> None:
            for root, _, _ in os.walk(folder):
                place.filesystem.create_dir(
                    os.path.normpath(f"{place.path}/{os.path.relpath(root, folder)}")
                )
            fs.copy_files(
                os.path.abspath(folder), place.path, destination_filesystem=place.filesystem
            )

        return sync

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.prefix_path!r})"

    def _locate(self, path: str | PathLike[str]) -> Location:
        """Find a URL. A path without a scheme is on this store's file system."""
        own, path = Location.of(self.prefix_path, self.storage_options), fspath(path)
        if ":/" not in path and not own.url.startswith("file:"):
            path = own.url.removesuffix(own.path) + path
        location, spark = Location.of(path, self.storage_options), SparkSession.getActiveSession()
        return paths.with_settings(spark, location) if spark else location

    def _data_path(self, kind: str, idx: int | None) -> str:
        return self._data[kind] if idx is None else f"{self._data[kind]}.{idx}"


class FilesystemStore(Store):
    """A store at any path or URL.

    >>> FilesystemStore("s3://bucket/horovod", storage_options={"anon": True})
    """

    __module__ = "spark_dl_ml.horovod"


class LocalStore(FilesystemStore):
    """A store on a disk that the driver and all executors have mounted.

    >>> LocalStore("/mnt/shared/horovod")
    """

    __module__ = "spark_dl_ml.horovod"


class DBFSLocalStore(FilesystemStore):
    """A store on Databricks, as `dbfs:/folder`, `/dbfs/folder` or `file:///dbfs/folder`.

    >>> DBFSLocalStore("dbfs:/horovod")
    """

    __module__ = "spark_dl_ml.horovod"


class HDFSStore(Store):
    """A store on HDFS. A path without a scheme is on the default NameNode, or on `host`.

    >>> HDFSStore("hdfs://namenode:8020/horovod", user="spark")
    """

    __module__ = "spark_dl_ml.horovod"

    def __init__(
        self,
        prefix_path: str | PathLike[str],
        *args: Any,
        host: str | None = None,
        port: int | None = None,
        user: str | None = None,
        kerb_ticket: str | None = None,
        driver: str = "libhdfs",
        extra_conf: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        if driver != "libhdfs":
            raise ConfigError(f"driver cannot be {driver!r}. pyarrow has only 'libhdfs'.")
        check_no_credentials(url := fspath(prefix_path))
        named, _, path = (
            url.removeprefix("hdfs://").partition("/") if self.matches(url) else ("", "", url)
        )
        own_host, _, own_port = named.partition(":")
        authority = ":".join(map(str, filter(None, (host or own_host, port or own_port))))
        super().__init__(f"hdfs://{authority}/{path.lstrip('/')}", *args, **kwargs)
        given = {"user": user, "kerb_ticket": kerb_ticket, "extra_conf": extra_conf}
        self.storage_options = Secrets(
            {**self.storage_options, **{k: v for k, v in given.items() if v}}
        )

    @classmethod
    def matches(cls, path: str) -> bool:
        return path.startswith("hdfs://")
