"""The folder through which one fit's rows and weights pass between the driver and the workers."""

import os
import tempfile
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
from pyarrow import fs

from spark_dl_ml._errors import ConfigError, summarize

_MARKER = "_owned_by_spark_dl_ml"


@dataclass(frozen=True)
class Store:
    filesystem: fs.FileSystem
    folder: str

    def check_reachable(self) -> None:
        """On a worker: is this the driver's folder, and not just a path of the same name?"""
        if self.filesystem.get_file_info(self.path(_MARKER)).type != fs.FileType.File:
            raise ConfigError(
                f"A worker cannot see the staging folder {self.folder!r}. Set storePath to a "
                "place that the driver and all executors share."
            )

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def create(self, name: str) -> pa.NativeFile:
        return self.filesystem.open_output_stream(self.path(name), compression=None)

    def put(self, prefix: str, files: Mapping[str, bytes]) -> dict[str, str]:
        """Write files, and return the receipt with which `get` reads them on any machine."""
        receipt = {name: f"{prefix}-{name}" for name in files}
        for name, content in files.items():
            with self.create(receipt[name]) as stream:
                stream.write(content)
        return receipt

    def get(self, receipt: Mapping[str, str]) -> dict[str, bytes]:
        files = {}
        for name, stored_name in receipt.items():
            with self.filesystem.open_input_file(self.path(stored_name)) as stream:
                files[name] = stream.read()
        return files


@contextmanager
def temporary_store(store_path: str | None) -> Iterator[Store]:
    """A new folder under `store_path`, or a private local one, that is removed afterwards."""
    if store_path is None:
        store = Store(fs.LocalFileSystem(), tempfile.mkdtemp(prefix="spark-dl-ml-"))
    else:
        filesystem, root = _resolve(store_path)
        store = Store(filesystem, f"{root.rstrip('/')}/spark-dl-ml-{uuid.uuid4().hex}")
    try:
        try:
            store.filesystem.create_dir(store.folder)
            store.create(_MARKER).close()
        except OSError as error:
            raise ConfigError(
                f"Cannot write to storePath {store_path!r}. {summarize(error)}"
            ) from None
        yield store
    finally:
        _remove(store)


def _resolve(store_path: str) -> tuple[fs.FileSystem, str]:
    path = store_path.removeprefix("file:")
    if "://" in path:
        raise ConfigError(f"storePath must be a path on a file system, not {store_path!r}.")
    return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(path.removeprefix("//")))


def _remove(store: Store) -> None:
    # A task that Spark is still killing may add a file while the folder is being emptied.
    for pause in (0, 0.5, 4):
        time.sleep(pause)
        try:
            if store.filesystem.get_file_info(store.folder).type != fs.FileType.NotFound:
                store.filesystem.delete_dir(store.folder)
            return
        except OSError as error:
            problem = summarize(error)
    warnings.warn(f"Could not remove the staging folder {store.folder!r}. {problem}", stacklevel=2)
