"""Cuts bytes into numbered chunks that fit into a DataFrame's rows, and joins them again."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

CHUNK_BYTES = 1 << 20
SMALL_BYTES = 1 << 13
"""For chunks that a task reads. Spark 3.5 hands it 10,000 rows at a time, however large."""


class _Sliceable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> bytes: ...


def split(content: _Sliceable, size: int = CHUNK_BYTES) -> Iterator[tuple[int, bytes]]:
    """Yield each chunk with its position. Empty content gives one empty chunk."""
    return ((start, content[start : start + size]) for start in range(0, len(content) or 1, size))


def join(chunks: Iterable[Sequence[Any]], path: Path) -> None:
    """Write a file from rows that end in a position and a chunk, whatever their order."""
    with path.open("wb") as file:
        for *_, position, chunk in chunks:
            file.seek(position)
            file.write(chunk)
