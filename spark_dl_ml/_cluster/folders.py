"""A folder of files at any place that Spark can write.

A classic session writes plain files. Spark Connect can write only DataFrames, so there a file
becomes a folder of Parquet, with its bytes in chunks. Both kinds of session read both forms.
"""

import json
import re
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession, functions

from spark_dl_ml._cluster import context, internals
from spark_dl_ml._storage import lazy_files
from spark_dl_ml._storage.lazy_files import Content

_CHUNKS_PER_UPLOAD = 32
_CHUNKS = "position long, content binary"


def folder_at(spark: SparkSession, path: str) -> "Folder":
    return (_ThroughHadoop if context.is_classic(spark) else _ThroughFrames)(spark, path)


class Folder(ABC):
    """A saved stage's folder, reached in the way that this kind of session allows."""

    writes_chunks: bool

    def __init__(self, spark: SparkSession, path: str) -> None:
        self._spark, self._path = spark, path

    @abstractmethod
    def exists(self, name: str = "") -> bool: ...

    @abstractmethod
    def replace_with(
        self, metadata: str, files: Mapping[str, Content], complete: Callable[[str], None]
    ) -> None:
        """Replace the folder's content. `complete` gets the new content's path, to add more."""

    @abstractmethod
    def read(self, name: str) -> Content: ...

    @abstractmethod
    def read_metadata(self) -> str: ...

    def read_chunks(self, name: str) -> Content:
        return _joined(self._spark.read.schema(_CHUNKS).parquet(self._escaped(name)), name)

    def read_frame(self, name: str) -> DataFrame:
        return self._spark.read.parquet(self._escaped(name))

    def _escaped(self, name: str) -> str:
        """Return the path with special characters escaped, as Spark's readers take patterns."""
        return re.sub(r"[][{}*?\\]", r"\\\g<0>", f"{self._path}/{name}")


class _ThroughHadoop(Folder):
    writes_chunks = False

    def __init__(self, spark: SparkSession, path: str) -> None:
        super().__init__(spark, path)
        jvm, settings = internals.hadoop(spark)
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
        self, metadata: str, files: Mapping[str, Content], complete: Callable[[str], None]
    ) -> None:
        """Upload beside the old content, and delete that only once the new one is in place.

        A folder that exists is kept, and its entries are swapped: it may be a mount point.
        """
        is_folder, token = self._filesystem.isDirectory(self._root), uuid.uuid4().hex
        parent = self._root if is_folder else self._root.getParent()
        old = [n for n in (self._names(self._root) if is_folder else ()) if n != "lost+found"]
        upload, aside = (self._new_path(parent, f"{name}-{token}") for name in ("upload", "old"))
        try:
            self._upload(metadata, files, upload)
            complete(upload.toString())
            if is_folder:
                self._filesystem.mkdirs(aside)
                # The metadata goes first and comes last, so a mix of both saves never loads.
                moves = self._moves(old, self._root, aside)[::-1]
                self._rename_all(moves + self._moves(self._names(upload), upload, self._root))
            else:
                self._rename_all([(self._root, aside)] * self.exists() + [(upload, self._root)])
            self._filesystem.delete(aside, True)
        except Py4JJavaError as error:
            raise OSError(f"Cannot save to {self._path}. {error.java_exception}") from None
        finally:
            self._filesystem.delete(upload, True)
            if self._filesystem.isDirectory(aside) and not self._names(aside):
                self._filesystem.delete(aside, True)

    def _upload(self, metadata: str, files: Mapping[str, Content], target: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            local = Path(folder, "stage")
            (local / "metadata").mkdir(parents=True)
            (local / "metadata" / "part-00000").write_text(f"{metadata}\n")
            for name, content in files.items():
                lazy_files.save(content, local / name)
            self._filesystem.copyFromLocalFile(False, self._new_path(f"file:{local}"), target)

    def _names(self, folder: Any) -> list[str]:
        return [each.getPath().getName() for each in self._filesystem.listStatus(folder)]

    def _moves(self, names: list[str], source: Any, target: Any) -> list[tuple[Any, Any]]:
        ordered = sorted(names, key="metadata".__eq__)
        # With the dot, Hadoop does not take a colon in a name for the end of a scheme.
        return [
            (self._new_path(source, f"./{n}"), self._new_path(target, f"./{n}")) for n in ordered
        ]

    def _rename_all(self, moves: list[tuple[Any, Any]]) -> None:
        """Make all the moves, or none. Hadoop tells of most failures by answering false."""
        with ExitStack() as undo:
            for source, target in moves:
                if not self._filesystem.rename(source, target):
                    raise OSError(
                        f"Cannot save to {self._path}: {source.toString()} cannot be renamed."
                    )
                undo.callback(self._filesystem.rename, target, source)
            undo.pop_all()

    def read(self, name: str) -> Content:
        def download(local: Path) -> None:
            source = self._new_path(f"{self._path}/{name}")
            self._filesystem.copyToLocalFile(False, source, self._new_path(f"file:{local}"), True)

        return lazy_files.written_by(download, name)

    def read_metadata(self) -> str:
        names = self._names(self._new_path(f"{self._path}/metadata"))
        parts = (self.read(f"metadata/{name}") for name in names if name.startswith("part-"))
        return b"".join(map(bytes, parts)).decode()


class _ThroughFrames(Folder):
    writes_chunks = True

    def exists(self, name: str = "") -> bool:
        try:
            return bool(self._spark.read.format("binaryFile").load(self._escaped(name)).columns)
        except AnalysisException as error:
            if "PATH_NOT_FOUND" in str(error):
                return False
            raise

    def replace_with(
        self, metadata: str, files: Mapping[str, Content], complete: Callable[[str], None]
    ) -> None:
        """Nothing can be renamed, so a save that replaces another goes whole into a subfolder.

        Only then does the metadata point there, and the old files are deleted.
        """
        if not self.exists("metadata"):
            self._fill(metadata, files, complete)
            return
        name = next(each for each in map("save-{}".format, count(1)) if not self._files(each))
        inner = _ThroughFrames(self._spark, f"{self._path}/{name}")
        try:
            inner._fill(metadata, files, complete)
        except BaseException:
            with suppress(Exception):  # Whatever stays goes with the next save.
                self._empty(name)
            raise
        try:
            self._write_metadata(json.dumps(json.loads(metadata) | {"folder": name}))
        except Exception as error:
            raise OSError(
                f"Cannot save to {self._path}, but the new save is whole at {inner._path}."
            ) from error
        root = self._files("metadata")[0].rsplit("/", 2)[0]
        entries = {unquote(each.removeprefix(root).split("/")[1]) for each in self._files("")}
        for old in entries - {name, "metadata"}:
            self._empty(old)

    def _files(self, name: str) -> list[str]:
        """List the URLs of all files below an entry."""
        reader = self._spark.read.format("binaryFile").option("recursiveFileLookup", True)
        return reader.load(self._escaped(name)).inputFiles() if self.exists(name) else []

    def _empty(self, name: str) -> None:
        if self.exists(name):  # A partitioned table with no rows leaves no data file.
            nothing = self._spark.createDataFrame([], _CHUNKS).write.partitionBy("position")
            writer = nothing.option("partitionOverwriteMode", "static")
            writer.parquet(f"{self._path}/{name}", "overwrite")

    def _fill(
        self, metadata: str, files: Mapping[str, Content], complete: Callable[[str], None]
    ) -> None:
        """Write a save into this folder itself. The metadata comes last, so no half save loads."""
        self._empty("")
        for name, content in files.items():
            left = lazy_files.split(content)
            while some := list(islice(left, _CHUNKS_PER_UPLOAD)):
                rows = pd.DataFrame(some, columns=["position", "content"])
                writer = self._spark.createDataFrame(rows, _CHUNKS).coalesce(1).write
                writer.parquet(f"{self._path}/{name}", "append")
        complete(self._path)
        self._write_metadata(metadata)

    def _write_metadata(self, metadata: str) -> None:
        line = self._spark.createDataFrame([(metadata,)], "value string")
        line.coalesce(1).write.mode("overwrite").text(f"{self._path}/metadata", compression="none")

    def read(self, name: str) -> Content:
        whole = self._spark.read.format("binaryFile").load(self._escaped(name))
        starts = functions.sequence(
            functions.lit(0), "length", functions.lit(lazy_files.CHUNK_BYTES)
        )
        cut = whole.select(functions.explode(starts).alias("position"), "content")
        content = f"substr(content, position + 1, {lazy_files.CHUNK_BYTES})"
        return _joined(cut.selectExpr("position", content), name)

    def read_metadata(self) -> str:
        return "".join(
            line for (line,) in self._spark.read.text(self._escaped("metadata")).collect()
        )


def _joined(rows: DataFrame, name: str) -> Content:
    return lazy_files.written_by(partial(lazy_files.join, rows.toLocalIterator()), name)
