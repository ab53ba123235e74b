"""Sends files to the executors: once to each as a broadcast, or under Connect with every task."""

import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import internals
from spark_dl_ml._storage import lazy_files
from spark_dl_ml._storage.lazy_files import Files, LocalFile, scratch_folder, stays_on_disk

# Deleting a file takes nothing from the workers that have mapped it.
_KEPT_SECONDS = 600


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


# Deletes the file that PySpark keeps for a broadcast, once nothing can use that any more. A lazy
# DataFrame may outlive the model that made it, so only the JVM's collector knows when that is.
# Spark then frees its own copies, and leaves this file until the application ends.


# A full collection pauses the JVM. So it is asked for only for this much, and ever more rarely.
_WORTH_A_COLLECTION = 1 << 23


@dataclass(eq=False)
class _Watched:
    file: Path
    bytes: int
    jvm: Any
    in_python: weakref.ref[Any]
    in_java: Any
    seconds_dropped: int = 0


_watched: set[_Watched] = set()
_lock = threading.Lock()


def watch(broadcast: Any, jvm: Any) -> None:
    path, held = internals.broadcast_parts(broadcast)
    file, in_java = Path(path), jvm.java.lang.ref.WeakReference(held)
    with _lock:
        if not _watched:
            threading.Thread(target=_sweep, daemon=True).start()
        _watched.add(_Watched(file, file.stat().st_size, jvm, weakref.ref(broadcast), in_java))


def _sweep() -> None:
    while True:
        time.sleep(1)
        with _lock:
            dropped = [each for each in _watched if each.in_python() is None]
        try:
            done = _delete_unused(dropped)
        except Exception:  # Spark has stopped, and has deleted its folder.
            done = dropped
        with _lock:
            _watched.difference_update(done)
            if not _watched:
                return


def _delete_unused(dropped: list[_Watched]) -> list[_Watched]:
    for each in dropped:
        each.seconds_dropped += 1
    if not any(each.seconds_dropped.bit_count() == 1 for each in dropped):
        return []
    left = [each for each in dropped if each.file.exists()]
    if sum(each.bytes for each in left) >= _WORTH_A_COLLECTION:
        left[0].jvm.System.gc()
    for each in left:
        if each.in_java.get() is None:
            each.file.unlink(missing_ok=True)
    return [each for each in dropped if not each.file.exists()]


# The JVM holds a broadcast in memory while it sends it, and may have a small heap.
_BROADCAST_BYTES = 1 << 25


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
                part.destroy()


def share(spark: SparkSession, files: Files, to_map: bool = False) -> SharedFiles:
    """Send files. Those that are `to_map` stay on the executors' disks, if they are large."""
    mapped = frozenset(n for n, each in files.items() if to_map and stays_on_disk(n, len(each)))
    if (context := internals.spark_context(spark)) is None:
        return SharedFiles({name: [bytes(each)] for name, each in files.items()}, None, mapped)
    parts: dict[str, list[Any]] = {name: [] for name in files}
    for name, content in files.items():
        for _, chunk in lazy_files.split(content, _BROADCAST_BYTES):
            parts[name].append(sent := context.broadcast(chunk))
            watch(sent, internals.jvm(spark))
    return SharedFiles(parts, context.applicationId, mapped)
