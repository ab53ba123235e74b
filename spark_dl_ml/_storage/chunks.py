"""Cuts bytes into numbered chunks that fit into a DataFrame's rows, and joins them again."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

CHUNK_BYTES = 1 << 20
SMALL_BYTES = 1 << 13
"""For chunks that a task reads. Spark 3.5 hands it 10,000 rows at a time, however large."""


def split(content: bytes, size: int = CHUNK_BYTES) -> Iterator[tuple[int, bytes]]:
    """Yield each chunk with its position. Empty content gives one empty chunk."""
    return ((start, content[start : start + size]) for start in range(0, len(content) or 1, size))


def join(chunks: Iterable[Sequence[Any]]) -> bytes:
    """Join rows that end in a position and a chunk, whatever their order."""
    return b"".join(row[-1] for row in sorted(chunks, key=lambda row: row[-2]))
