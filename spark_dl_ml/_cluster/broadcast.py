"""Sends files to the executors: once to each as a broadcast, or under Connect with every task."""

from dataclasses import dataclass
from typing import Any

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import broadcast_cleaner, internals
from spark_dl_ml._storage import chunks

# The JVM holds a broadcast in memory while it sends it, and may have a small heap.
_BROADCAST_BYTES = 1 << 25


@dataclass(frozen=True)
class SharedFiles:
    parts: dict[str, list[Any]]
    """By file: its broadcasts, or its bytes."""
    application: str | None = None
    """The id of the Spark application within which the broadcasts are valid."""

    def fetch(self) -> dict[str, bytes]:
        read = internals.read_broadcast if self.application else bytes
        return {name: b"".join(map(read, parts)) for name, parts in self.parts.items()}

    def is_valid_in(self, spark: SparkSession) -> bool:
        return self.application == getattr(internals.spark_context(spark), "applicationId", None)

    def close(self) -> None:
        for parts in self.parts.values() if self.application else ():
            for part in parts:
                part.destroy()


def share(spark: SparkSession, files: dict[str, bytes]) -> SharedFiles:
    if (context := internals.spark_context(spark)) is None:
        return SharedFiles({name: [content] for name, content in files.items()})
    parts: dict[str, list[Any]] = {name: [] for name in files}
    for name, content in files.items():
        for _, chunk in chunks.split(content, _BROADCAST_BYTES):
            parts[name].append(sent := context.broadcast(chunk))
            broadcast_cleaner.watch(sent, internals.jvm(spark))
    return SharedFiles(parts, context.applicationId)
