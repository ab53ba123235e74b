"""A folder of files at any place that Spark can write.

A classic session writes plain files. Spark Connect can write only DataFrames, so there a file
becomes a folder of Parquet, with its bytes in chunks. Both kinds of session read both forms.
"""

import re
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path

import pandas as pd
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession, functions

from spark_dl_ml._cluster import context

_CHUNK_BYTES = 1 << 20
_CHUNKS_PER_UPLOAD = 32
_CHUNKS = "position long, content binary"


def folder_at(spark: SparkSession, path: str) -> "Folder":
    return (_ThroughHadoop if context.is_classic(spark) else _ThroughFrames)(spark, path)


class Folder(ABC):
    writes_chunks: bool

    def __init__(self, spark: SparkSession, path: str) -> None:
        self._spark, self._path = spark, path

    @abstractmethod
    def exists(self, name: str = "") -> bool: ...

    @abstractmethod
    def replace_with(
        self, metadata: str, files: Mapping[str, bytes], complete: Callable[[str], None]
    ) -> None:
        """`complete` is given a path, to add to what is there."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def read_metadata(self) -> str: ...

    def read_chunks(self, name: str) -> bytes:
        return _joined(self._spark.read.schema(_CHUNKS).parquet(self._literal(name)))

    def _literal(self, name: str) -> str:
        """Spark's readers take patterns."""
        return re.sub(r"[][{}*?\\]", r"\\\g<0>", f"{self._path}/{name}")


class _ThroughHadoop(Folder):
    writes_chunks = False

    def __init__(self, spark: SparkSession, path: str) -> None:
        super().__init__(spark, path)
        jvm, settings = context.hadoop(spark)
        self._new_path = jvm.org.apache.hadoop.fs.Path
        self._root = self._new_path(path)
        self._filesystem = self._root.getFileSystem(settings)
        if self._filesystem.getUri().getScheme() == "file":
            # No hidden .crc files, which go stale when a model is copied: saves have checksums.
            self._filesystem = jvm.org.apache.hadoop.fs.RawLocalFileSystem()
            self._filesystem.initialize(jvm.java.net.URI("file:///"), settings)

    def exists(self, name: str = "") -> bool:
        return self._filesystem.exists(self._new_path(f"{self._path}/{name}"))

    def replace_with(
        self, metadata: str, files: Mapping[str, bytes], complete: Callable[[str], None]
    ) -> None:
        """What was here is deleted only once all that replaces it has arrived."""
        upload = self._new_path(self._root.getParent(), f"upload-{uuid.uuid4().hex}")
        try:
            with tempfile.TemporaryDirectory() as folder:
                local = Path(folder, "stage")
                (local / "metadata").mkdir(parents=True)
                (local / "metadata" / "part-00000").write_text(f"{metadata}\n")
                for name, content in files.items():
                    (local / name).write_bytes(content)
                self._filesystem.copyFromLocalFile(False, self._new_path(f"file:{local}"), upload)
            complete(upload.toString())
        except BaseException:
            self._filesystem.delete(upload, True)
            raise
        self._filesystem.delete(self._root, True)
        if not self._filesystem.rename(upload, self._root):
            raise OSError(f"Could not rename {upload} to {self._root}.")

    def read(self, name: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            local, source = Path(folder, "file"), self._new_path(f"{self._path}/{name}")
            self._filesystem.copyToLocalFile(False, source, self._new_path(f"file:{local}"), True)
            return local.read_bytes()

    def read_metadata(self) -> str:
        listed = self._filesystem.listStatus(self._new_path(f"{self._path}/metadata"))
        names = [each.getPath().getName() for each in listed]
        return "".join(self.read(f"metadata/{n}").decode() for n in names if n.startswith("part-"))


class _ThroughFrames(Folder):
    writes_chunks = True

    def exists(self, name: str = "") -> bool:
        try:
            return bool(self._spark.read.format("binaryFile").load(self._literal(name)).columns)
        except AnalysisException as error:
            if "PATH_NOT_FOUND" in str(error):
                return False
            raise

    def replace_with(
        self, metadata: str, files: Mapping[str, bytes], complete: Callable[[str], None]
    ) -> None:
        """Nothing can be renamed, so the old content goes first. The metadata comes last."""
        if self.exists():  # A partitioned table with no rows leaves no data file.
            nothing = self._spark.createDataFrame([], _CHUNKS).write.partitionBy("position")
            nothing.option("partitionOverwriteMode", "static").parquet(self._path, "overwrite")
        for name, content in files.items():
            starts = range(0, max(1, len(content)), _CHUNK_BYTES)
            for first in range(0, len(starts), _CHUNKS_PER_UPLOAD):
                some = starts[first : first + _CHUNKS_PER_UPLOAD]
                chunks = [content[start : start + _CHUNK_BYTES] for start in some]
                rows = pd.DataFrame({"position": some, "content": chunks})
                writer = self._spark.createDataFrame(rows, _CHUNKS).coalesce(1).write
                writer.parquet(f"{self._path}/{name}", "append")
        complete(self._path)
        line = self._spark.createDataFrame([(metadata,)], "value string")
        line.coalesce(1).write.text(f"{self._path}/metadata", compression="none")

    def read(self, name: str) -> bytes:
        whole = self._spark.read.format("binaryFile").load(self._literal(name))
        starts = functions.sequence(functions.lit(0), "length", functions.lit(_CHUNK_BYTES))
        cut = whole.select(functions.explode(starts).alias("position"), "content")
        return _joined(cut.selectExpr("position", f"substr(content, position + 1, {_CHUNK_BYTES})"))

    def read_metadata(self) -> str:
        return "".join(
            line for (line,) in self._spark.read.text(self._literal("metadata")).collect()
        )


def _joined(chunks: DataFrame) -> bytes:
    return b"".join(content for _, content in sorted(chunks.toLocalIterator()))
