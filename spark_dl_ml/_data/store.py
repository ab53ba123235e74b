"""The folder through which one fit's rows and weights pass between the driver and the workers."""

import tempfile
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass

import pyarrow as pa
from pyarrow import fs

from spark_dl_ml._data.locations import Location
from spark_dl_ml._errors import ConfigError

_MARKER = "_owned_by_spark_dl_ml"
_REMEDY = "The driver and all executors must reach storePath. Check it, and storageOptions."


@dataclass(frozen=True)
class Store:
    location: Location

    def explaining(self, action: str) -> AbstractContextManager[None]:
        return self.location.explaining(f"{action} storePath", _REMEDY)

    def check_reachable(self) -> None:
        """On a worker: is this the driver's folder, and not just a path of the same name?"""
        with self.location.explaining("reach, from a worker, storePath", _REMEDY):
            if self.location.filesystem.get_file_info(self._path(_MARKER)).type != fs.FileType.File:
                raise FileNotFoundError("The folder that the driver made is not there.")

    def make_folder(self, name: str = "") -> None:
        with self.explaining("write to"):
            self.location.filesystem.create_dir(self._path(name).rstrip("/"))

    @contextmanager
    def create(self, name: str) -> Iterator[pa.NativeFile]:
        create = self.location.filesystem.open_output_stream
        with self.explaining("write to"), create(self._path(name), compression=None) as stream:
            yield stream

    @contextmanager
    def open(self, name: str) -> Iterator[pa.NativeFile]:
        open_file = self.location.filesystem.open_input_file
        with self.explaining("read from"), open_file(self._path(name)) as stream:
            yield stream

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
            with self.open(stored_name) as stream:
                files[name] = stream.read()
        return files

    def discard(self, receipt: Mapping[str, str]) -> None:
        """To make room. Whatever stays goes with the folder."""
        for stored_name in receipt.values():
            with suppress(OSError):
                self.location.filesystem.delete_file(self._path(stored_name))

    def _path(self, name: str) -> str:
        return f"{self.location.path}/{name}"


@contextmanager
def temporary_store(parent: Location | None) -> Iterator[Store]:
    """A new folder under `parent`, or a private local one, that is removed afterwards."""
    if parent is None:
        store = Store(Location.of(tempfile.mkdtemp(prefix="spark-dl-ml-"), {}))
    else:
        store = Store(Location(f"{parent.url}/spark-dl-ml-{uuid.uuid4().hex}", parent.options))
        store.make_folder()
    try:
        with store.create(_MARKER):
            pass
        yield store
    finally:
        _remove(store.location)


def _remove(folder: Location) -> None:
    # A task that Spark is still killing may add a file while the folder is being emptied.
    for pause in (0, 0.5, 4):
        time.sleep(pause)
        try:
            with folder.explaining("remove the staging folder", "Remove it by hand."):
                if folder.filesystem.get_file_info(folder.path).type != fs.FileType.NotFound:
                    folder.filesystem.delete_dir(folder.path)
            return
        except ConfigError as error:
            problem = str(error)
    warnings.warn(problem, stacklevel=2)
