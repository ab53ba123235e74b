"""Takes a task's result or error to the driver: as rows of the job's output, or past Spark.

A large result is uploaded to the driver's Python, since a JVM holds all of a task's output at once,
several times over. Cutting it into more tasks would take a shuffle, and Spark would then retry a
failed barrier stage by itself.
"""

import hashlib
import json
import pickle
import re
import tempfile
import time
import traceback
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import IO, Any

import pyarrow as pa
from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context
from spark_dl_ml._errors import (
    ERROR_KINDS,
    ConfigError,
    ForeignError,
    PeerLost,
    TrainingError,
    WorkerLost,
    portable,
)
from spark_dl_ml._storage import lazy_files
from spark_dl_ml._storage.lazy_files import scratch_folder
from spark_dl_ml._worker import channel

CRASHED = "A worker crashed or ran out of memory. The executors' logs say more."
SCHEMA = "partition int, position long, content binary"

_LARGE_BYTES = 1 << 24
# A heap takes this many times a result's size, with the weights that were broadcast.
_COPIES = 6


@dataclass(frozen=True)
class Failure:
    """An error in a form that JSON can hold."""

    kind: int
    """The place of its class in `ERROR_KINDS`."""
    message: str
    traceback: str = ""
    partition: int | None = None
    time: float = field(default_factory=time.time)

    @classmethod
    def of(cls, error: Exception, partition: int | None = None) -> "Failure":
        trace = "".join(traceback.format_exception(error)) if error.__traceback__ else ""
        copy = portable(error)
        return cls(ERROR_KINDS.index(type(copy)), str(copy)[:2000], trace[-8000:], partition)

    @property
    def is_secondary(self) -> bool:
        """Whether it only says that another rank has failed."""
        return ERROR_KINDS[self.kind] is PeerLost

    def error(self) -> Exception:
        """Make the error for the driver to raise."""
        kind, origin = ERROR_KINDS[self.kind], (self.partition, self.traceback)
        if issubclass(kind, PeerLost):
            return WorkerLost(self.message, *origin)
        if kind is ForeignError:
            return TrainingError(f"Rank {self.partition} failed. {self.message}", *origin)
        return TrainingError(self.message, *origin) if kind is TrainingError else kind(self.message)

    def for_spark(self) -> Exception:
        """Make an error for a task to raise. `quoted_in` finds it again in Spark's own error."""
        return RuntimeError(f"{self.message} failure:{json.dumps(vars(self)).encode().hex()};")

    @classmethod
    def quoted_in(cls, error: BaseException) -> list["Failure"]:
        found = re.findall(r"failure:([0-9a-f]+);", str(error))
        return [cls(**json.loads(bytes.fromhex(each))) for each in found]


def root_cause(failures: Iterable[Failure]) -> Exception:
    """Return the earliest error that is not merely the effect of another."""
    return min(failures, key=lambda failure: (failure.is_secondary, failure.time)).error()


@dataclass(frozen=True)
class Route:
    """Chooses between Spark and an upload, by a result's size and Spark's limits."""

    address: channel.Address | None
    timeout: float
    limits: dict[str, tuple[int, int]]
    """By Spark's setting: its bytes, and how many of them each byte of a result takes."""

    @classmethod
    def of(cls, spark: SparkSession, address: channel.Address | None, timeout: float) -> "Route":
        default = 1 << 30 if context.is_classic(spark) else 0  # A server may hide its settings.
        copies = {"spark.driver.maxResultSize": 1, "spark.driver.memory": _COPIES}
        copies |= {} if context.is_local(spark) else {"spark.executor.memory": _COPIES}
        sizes = {name: context.size(spark, name, default) for name in copies}
        return cls(address, timeout, {n: (size, copies[n]) for n, size in sizes.items() if size})

    def check(self, size: int) -> None:
        """Refuse a result of this size that could not get to the driver, before it is made."""
        refusal = self._too_large_for_spark(size)
        if refusal and not (self.address and channel.answers(self.address)):
            raise refusal

    def pack(self, result: Any) -> bytes:
        """Return what Spark is to carry: the result, or the receipt for its upload."""
        with tempfile.SpooledTemporaryFile(_LARGE_BYTES, dir=scratch_folder()) as file:
            pickle.dump(result, file)
            refusal = self._too_large_for_spark(size := file.tell())
            if self.address and (refusal or size >= _LARGE_BYTES):
                receipt = _Receipt(uuid.uuid4().hex, _digest(file))
                with suppress(OSError):
                    channel.upload(self.address, receipt.name, _blocks(file), self.timeout)
                    return pickle.dumps(receipt)
            if refusal:
                raise refusal
            return b"".join(_blocks(file))

    def _too_large_for_spark(self, size: int) -> ConfigError | None:
        too_low = [
            f"{name} to {(size * copies >> 20) + 1}m"
            for name, (given, copies) in self.limits.items()
            if size * copies > given
        ]
        if not too_low:
            return None
        return ConfigError(
            f"A worker has {size / (1 << 20):,.1f} MiB to return. That must pass through "
            "Spark, since the worker cannot reach the driver's Python, or Spark requires "
            f"encryption. Raise {' and '.join(too_low)}, or for a fit set storePath."
        )


THROUGH_SPARK = Route(None, 0, {})
"""The route that uploads nothing and refuses nothing, whatever the size."""


@dataclass(frozen=True)
class _Receipt:
    """Names an upload and its digest. Spark carries it, so only what a task made is unpickled."""

    name: str
    digest: bytes


class Uploads(ExitStack):
    """On the driver: the large results of one job, in files that go when this closes."""

    def __init__(self) -> None:
        super().__init__()
        self._files: dict[str, IO[bytes]] = {}

    def create(self, name: str) -> IO[bytes]:
        self._files[name] = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        return self._files[name]

    def resolve(self, result: Any) -> Any:
        """Return the result that a receipt stands for, and any other as it is."""
        if not isinstance(result, _Receipt):
            return result
        if _digest(file := self._files[result.name]) != result.digest:
            raise WorkerLost(
                "A worker's result did not reach the driver whole. Check the network, and the "
                "room in the driver's temporary folder."
            )
        file.seek(0)
        return pickle.load(file)


def to_rows(partition: int, pickled: bytes, size: int) -> Iterator[pa.RecordBatch]:
    for position, content in lazy_files.split(pickled, size):
        columns = [pa.array([partition], pa.int32()), [position], [content]]
        yield pa.RecordBatch.from_arrays(columns, ["partition", "position", "content"])


def from_rows(rows: Iterable[Sequence[Any]]) -> Iterator[Any]:
    for _, same in groupby(rows, lambda row: row[0]):
        yield pickle.loads(b"".join(row[2] for row in sorted(same, key=lambda row: row[1])))


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(partial(file.read, lazy_files.CHUNK_BYTES), b"")


def _digest(file: IO[bytes]) -> bytes:
    digest = hashlib.sha256()
    for block in _blocks(file):
        digest.update(block)
    return digest.digest()
