"""Sends files to the executors: once to each as a broadcast, or under Connect with every task."""

import os
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import internals
from spark_dl_ml._storage import lazy_files
from spark_dl_ml._storage.lazy_files import Files, LocalFile, scratch_folder, stays_on_disk

# The JVM holds a broadcast in memory while it sends it, and may have a small heap.
_BROADCAST_BYTES = 1 << 25
# A full collection pauses the JVM, so it is asked for only to free this much.
_WORTH_A_COLLECTION = 1 << 23
# Deleting a file takes nothing from the workers that have mapped it.
_KEPT_SECONDS = 600


@dataclass(frozen=True)
class SharedFiles:
    parts: dict[str, list[Any]]
    """By file: its broadcasts, or its bytes."""
    application: str | None = None
    """The id of the Spark application within which the broadcasts are valid."""
    mapped: frozenset[str] = frozenset()
    """The files of which an executor's workers share one copy."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def read(self, name: str) -> Iterator[bytes]:
        """Yield a file piece by piece."""
        return map(internals.read_broadcast if self.application else bytes, self.parts[name])

    def fetch(self) -> Files:
        files = Files()
        for name in self.parts:
            content, is_mapped = self.read(name), name in self.mapped
            files[name] = (
                open_shared(f"{self.id}-{name}", content) if is_mapped else b"".join(content)
            )
        return files

    def is_valid_in(self, spark: SparkSession) -> bool:
        return self.application == getattr(internals.spark_context(spark), "applicationId", None)

    def close(self) -> None:
        for parts in self.parts.values() if self.application else ():
            for part in parts:
                part.destroy(blocking=True)  # Or its file goes while Spark may still read it.


def share(spark: SparkSession, files: Files, to_map: bool = False) -> SharedFiles:
    """Send files. With `to_map`, large weights stay on each executor's disk, to be mapped."""
    mapped = frozenset(n for n, each in files.items() if to_map and stays_on_disk(n, len(each)))
    if (context := internals.spark_context(spark)) is None:
        return SharedFiles({name: [bytes(each)] for name, each in files.items()}, None, mapped)
    parts: dict[str, list[Any]] = {name: [] for name in files}
    jvm, paths = internals.jvm(spark), []
    for name, content in files.items():
        for _, chunk in lazy_files.split(content, _BROADCAST_BYTES):
            parts[name].append(sent := context.broadcast(chunk))
            # Spark keeps a broadcast's file until the application ends. A lazy DataFrame may
            # outlive its model, and Spark reads the file again if it moves the broadcast to disk.
            # So only the JVM's collector knows when the file can go.
            path, in_java = internals.broadcast_parts(sent)
            _file_cleaner(jvm).track(path, in_java)
            paths.append(path)
    shared = SharedFiles(parts, context.applicationId, mapped)
    if sum(map(len, files.values())) >= _WORTH_A_COLLECTION:
        dropped = SimpleQueue[None]()  # Unlike most things, it is safe to use in a finalizer.
        weakref.finalize(shared, dropped.put, None)
        threading.Thread(target=_collect_after, args=(dropped, paths, jvm), daemon=True).start()
    return shared


@cache
def _file_cleaner(jvm: Any) -> Any:
    """Return Commons IO's thread, which deletes a file once a Java object has been collected."""
    return jvm.org.apache.commons.io.FileCleaningTracker()


def _collect_after(dropped: SimpleQueue[None], paths: list[str], jvm: Any) -> None:
    """Once Python has dropped a broadcast, run the JVM's collector, at ever longer intervals."""
    dropped.get()
    with suppress(Exception):  # Spark may have stopped, and has then deleted its folder.
        for attempt in count():
            time.sleep(2**attempt)
            if not any(map(os.path.exists, paths)):
                return
            jvm.System.gc()


def open_shared(name: str, chunks: Iterable[bytes]) -> LocalFile:
    """Open the file of this unique name. The first worker to ask for it writes its `chunks`."""
    import fcntl  # Windows lacks it, and keeps no weights on disk.

    if (scratch := scratch_folder()) is None:  # Nobody would remove it.
        with tempfile.TemporaryDirectory() as folder:
            return _written(Path(folder, name), chunks)
    (shared := Path(scratch, "spark-dl-ml-weights")).mkdir(0o700, exist_ok=True)
    with (shared / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):
            return LocalFile.open(shared / name)
        for file in shared.glob("*.safetensors"):
            if file.stat().st_mtime < time.time() - _KEPT_SECONDS:
                file.unlink()
        return _written(shared / name, chunks)


def _written(path: Path, chunks: Iterable[bytes]) -> LocalFile:
    with (draft := path.with_name("draft")).open("wb") as file:
        file.writelines(chunks)
    return LocalFile.open(draft.rename(path))
