"""A folder through which rows, weights and checkpoints pass between the driver and the workers."""

import os
import stat
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa
from pyarrow import fs

from spark_dl_ml._errors import ConfigError, warn
from spark_dl_ml._storage import lazy_files
from spark_dl_ml._storage.lazy_files import Content, LazyFile, scratch_folder
from spark_dl_ml._storage.locations import Location

UNFINISHED = ".unfinished"
_MARKER = "_owned_by_spark_dl_ml"


@dataclass(frozen=True)
class FileStore:
    location: Location
    param: str = "storePath"
    """What error messages call it."""

    def explain_errors(self, action: str) -> AbstractContextManager[None]:
        remedy = (
            "The driver and all executors must reach it, and their users must be allowed to write "
            "there. Check it, and storageOptions."
        )
        return self.location.explain_errors(f"{action} {self.param}", remedy)

    def claim(self) -> "FileStore":
        """Make the folder, and mark it for `check_reachable`."""
        self.make_folder()
        self.write({_MARKER: b""})
        return self

    def child(self, name: str) -> "FileStore":
        return replace(self, location=self.location.child(name))

    def check_reachable(self) -> None:
        """Check on a worker that this is the driver's folder, and no other of the same name."""
        with self.explain_errors("reach, from a worker,"):
            if self.location.filesystem.get_file_info(self._path(_MARKER)).type != fs.FileType.File:
                raise FileNotFoundError("The folder that the driver made is not there.")

    def make_folder(self, name: str = "") -> None:
        if setting := self.location.encrypted_by:
            raise ConfigError(
                f"Spark encrypts by {setting}, which pyarrow cannot do for {self.param}. Choose "
                "another store. Or make that key the bucket's default, and empty the setting: for "
                "S3A, set fs.s3a.bucket.BUCKET.encryption.algorithm to ''."
            )
        with self.explain_errors("write to"):
            filesystem, path = self.location.filesystem, self._path(name).rstrip("/")
            if filesystem.type_name == "local" and not os.path.isdir(path):
                filesystem.create_dir(path)
                restrict(path, path)
            # S3 needs none. pyarrow would ask about the bucket, which a user's keys may not do.
            elif filesystem.type_name != "s3":
                filesystem.create_dir(path)

    @contextmanager
    def create(self, name: str) -> Iterator[pa.NativeFile]:
        create, path = self.location.filesystem.open_output_stream, self._path(name)
        with self.explain_errors("write to"), create(path, compression=None) as stream:
            # A folder that the user made, as for checkpoints, may be open to all.
            if self.location.filesystem.type_name == "local":
                restrict(path, os.path.dirname(path))
            yield stream

    @contextmanager
    def create_atomically(self, name: str) -> Iterator[pa.NativeFile]:
        """Write a file that appears whole or not at all, as any does in an object store."""
        filesystem = self.location.filesystem
        draft = name + UNFINISHED if filesystem.type_name in ("local", "hdfs") else name
        try:
            with self.create(draft) as stream:
                yield stream
        except BaseException:
            self.discard([draft])
            raise
        if draft != name:
            with self.explain_errors("write to"):
                filesystem.move(self._path(draft), self._path(name))

    @contextmanager
    def open(self, name: str) -> Iterator[pa.NativeFile]:
        open_file = self.location.filesystem.open_input_file
        with self.explain_errors("read from"), open_file(self._path(name)) as stream:
            yield stream

    def names(self) -> list[str]:
        with self.explain_errors("read from"):
            selector = fs.FileSelector(self.location.path, allow_not_found=True)
            return [each.base_name for each in self.location.filesystem.get_file_info(selector)]

    def write(self, files: Mapping[str, Content]) -> None:
        for name, content in files.items():
            with self.create(name) as stream:
                lazy_files.stream(content, stream.write)

    def put(self, prefix: str, files: Mapping[str, Content]) -> dict[str, str]:
        """Write files under a prefix, and return the names with which `get` reads them anywhere."""
        stored_names = {name: f"{prefix}-{name}" for name in files}
        self.write({stored_names[name]: content for name, content in files.items()})
        return stored_names

    def get(self, stored_names: Mapping[str, str]) -> dict[str, Content]:
        """Return files that are read lazily, and so work only while the store has them."""
        return {name: _StoredFile(self, stored_name) for name, stored_name in stored_names.items()}

    def discard(self, names: Iterable[str]) -> None:
        """Delete files to make room, ignoring failures. Whatever stays goes with the folder."""
        for name in names:
            with suppress(OSError):
                self.location.filesystem.delete_file(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self.location.path}/{name}"


@dataclass(frozen=True)
class _StoredFile(LazyFile):
    store: FileStore
    name: str

    @cached_property
    def _size(self) -> int:
        with self.store.open(self.name) as stream:
            return stream.size()

    def __len__(self) -> int:
        return self._size

    def read(self, start: int, size: int) -> bytes:
        with self.store.open(self.name) as stream:
            return stream.read_at(size, start)


@contextmanager
def temporary_store(parent: Location | None) -> Iterator[FileStore]:
    """Make a folder under `parent`, or a private local one, and remove it after the block."""
    if parent is None:
        folder = tempfile.mkdtemp(prefix="spark-dl-ml-", dir=scratch_folder())
        store = FileStore(Location.of(folder, {}), "the temporary folder")
    else:
        store = FileStore(parent).child(f"spark-dl-ml-{uuid.uuid4().hex}")
        store.make_folder()
    with _removed_if_killed(store.location):
        try:
            yield store.claim()
        finally:
            _remove(store.location)


def restrict(path: str, folder: str) -> None:
    """Close `path` to the group and to others, unless they may write in `folder`.

    Executors may run as another user than the driver. They then write by a right that the umask, a
    group or an ACL gives them, and so can still read.
    """
    with suppress(OSError):  # A mounted object store has no modes to change.
        status = os.stat(folder)
        # In another user's folder, that user must read what this one writes.
        if os.name == "posix" and status.st_uid == os.geteuid():
            closed = 0 if status.st_mode & stat.S_IWGRP else stat.S_IRWXG
            closed |= 0 if status.st_mode & stat.S_IWOTH else stat.S_IRWXO
            os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) & ~closed)


@contextmanager
def _removed_if_killed(folder: Location) -> Iterator[None]:
    """Have a shell remove a local folder if this process is killed, as a cancelled task is."""
    if not folder.url.startswith("file:") or os.name != "posix":
        yield
        return
    command = ["/bin/sh", "-c", 'read -r _; rm -rf -- "$1"', "janitor", folder.path]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    ) as shell:
        try:
            yield
        finally:
            shell.kill()


def _remove(folder: Location) -> None:
    # A task that Spark is still killing may add a file while the folder is being emptied.
    for pause in (0, 0.5, 4):
        time.sleep(pause)
        try:
            with folder.explain_errors("remove the staging folder", "Remove it by hand."):
                if folder.filesystem.get_file_info(folder.path).type != fs.FileType.NotFound:
                    folder.filesystem.delete_dir(folder.path)
            return
        except ConfigError as error:
            problem = str(error)
    warn(problem)
