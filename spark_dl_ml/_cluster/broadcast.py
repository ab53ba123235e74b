"""Sends files to the executors: once to each as a broadcast, or under Connect with every task."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import broadcast_cleaner, internals
from spark_dl_ml._storage import chunks
from spark_dl_ml._storage.lazy_files import Files, stays_on_disk
from spark_dl_ml._storage.shared_files import open_shared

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
        for _, chunk in chunks.split(content, _BROADCAST_BYTES):
            parts[name].append(sent := context.broadcast(chunk))
            broadcast_cleaner.watch(sent, internals.jvm(spark))
    return SharedFiles(parts, context.applicationId, mapped)
