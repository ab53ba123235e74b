"""Files that are read only as far as they are needed, so that large weights pass as a stream."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

CHUNK_BYTES = 1 << 20
SMALL_BYTES = 1 << 13
"""For chunks that a task reads. Spark 3.5 hands it 10,000 rows at a time, however large."""
LARGE_BYTES = 1 << 26
_STREAM_BYTES = 1 << 24


class LazyFile(ABC):
    """As for bytes, `len` gives its size, a slice some of its content, and `bytes` all of it."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, start: int, size: int) -> bytes: ...

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(len(self))
        return self.read(start, stop - start)

    def __bytes__(self) -> bytes:
        return self.read(0, len(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


Content = bytes | LazyFile

Files = dict[str, Content]
"""A network and the user's code, by file name: the same form travels and is saved."""


@dataclass(frozen=True)
class LocalFile(LazyFile):
    """An open file. It stays readable when it is deleted."""

    file: pa.OSFile

    @classmethod
    def open(cls, path: Path) -> "LocalFile":
        return cls(pa.OSFile(str(path)))

    @property
    def path(self) -> str:
        """A name under which this process can open the file."""
        return f"/dev/fd/{self.file.fileno()}"

    def __len__(self) -> int:
        return self.file.size()

    def read(self, start: int, size: int) -> bytes:
        return self.file.read_at(size, start)


def split(content: Content, size: int = CHUNK_BYTES) -> Iterator[tuple[int, bytes]]:
    """Yield each chunk with its position. Empty content gives one empty chunk."""
    return ((start, content[start : start + size]) for start in range(0, len(content) or 1, size))


def join(chunks: Iterable[Sequence[Any]], path: Path) -> None:
    """Write chunks into a file at their positions. The rest of the file stays as it is."""
    path.touch()
    with path.open("r+b") as file:
        for position, chunk in chunks:
            file.seek(position)
            file.write(chunk)


def stays_on_disk(name: str, size: int) -> bool:
    """Whether a file is large weights, which can be mapped from where they are."""
    return name.endswith(".safetensors") and size >= LARGE_BYTES and os.name == "posix"


def take(path: Path) -> Content:
    """Return a local file's content, which stays readable after the file is deleted."""
    is_large = stays_on_disk(path.name, path.stat().st_size)
    return LocalFile.open(path) if is_large else path.read_bytes()


def written_by(write: Callable[[Path], object], name: str) -> Content:
    """Return what `write` puts into a temporary file, which is deleted at once."""
    with tempfile.TemporaryDirectory(prefix="spark-dl-ml-", dir=scratch_folder()) as folder:
        write(path := Path(folder, Path(name).name))
        return take(path)


def keep(name: str, content: Content) -> Content:
    """Copy a file to this machine, so that it stays readable after its store is removed."""
    if not stays_on_disk(name, len(content)):
        return bytes(content)
    return written_by(lambda path: save(content, path), name)


def save(content: Content, path: Path) -> None:
    with path.open("wb") as file:
        stream(content, file.write)


def stream(content: Content, write: Callable[[bytes], object]) -> None:
    for _, chunk in split(content, _STREAM_BYTES):
        write(chunk)


def scratch_folder() -> str | None:
    """In a task, return the folder that the cluster has set aside for temporary files."""
    first = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0]
    return first if os.path.isdir(first) else None
