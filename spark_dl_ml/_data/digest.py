"""A fingerprint of rows, by which a checkpoint knows its data. So it must never change."""

import zlib
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_dl_ml._data.arrays import is_list

_BLOCK_VALUES = 1 << 17


@dataclass(frozen=True)
class Digest:
    content: int = 0
    """A hash that is the same for the same rows in any order."""
    order: int = 0
    held_out: int = 0
    """As `content`, of the rows that are held out."""

    @classmethod
    def of(cls, table: pa.Table) -> "Digest":
        rows = _side_by_side([column.combine_chunks() for column in table.columns], len(table))
        return cls(int(rows.sum()), zlib.crc32(rows.tobytes()))

    def __add__(self, later: "Digest") -> "Digest":
        order = zlib.crc32(f"{later.order}".encode(), self.order)
        content, held_out = self.content + later.content, self.held_out + later.held_out
        return Digest(content % 2**64, order, held_out % 2**64)

    def holding_out(self, rows: pa.Table) -> "Digest":
        return replace(self, held_out=(self.held_out + Digest.of(rows).content) % 2**64)


def _side_by_side(arrays: list[pa.Array], rows: int) -> np.ndarray:
    hashes = np.zeros(rows, np.uint64)
    for array in arrays:
        hashes = _scramble(hashes + _hash(array))
    return hashes


def _hash(array: pa.Array) -> np.ndarray:
    """Hash each row."""
    if pa.types.is_struct(array.type):
        return _side_by_side(array.flatten(), len(array))
    if is_list(array.type):
        return _hash_lists(array)
    values = array.to_numpy(zero_copy_only=False)
    if values.dtype == object:
        cells = (cell if isinstance(cell, bytes) else str(cell).encode() for cell in values)
        values = np.fromiter(map(zlib.crc32, cells), np.uint64, len(values))
    return _scramble(values.view(f"u{values.itemsize}").astype(np.uint64))


def _hash_lists(array: pa.Array) -> np.ndarray:
    """Sum a hash of each value at its place. This goes by blocks, as a row may be huge."""
    lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
    ends, flat, sums = np.cumsum(lengths), array.flatten(), np.zeros(len(array), np.uint64)
    for start in range(0, len(flat), _BLOCK_VALUES):
        block = flat.slice(start, _BLOCK_VALUES)
        first, last = (np.clip(each - start, 0, len(block)) for each in (ends - lengths, ends))
        places = np.arange(start, start + len(block)) - np.repeat(ends - lengths, last - first)
        values = _scramble(_hash(block) + places.astype(np.uint64))
        running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(values)])
        sums += running[last] - running[first]
    return sums


def _scramble(values: np.ndarray) -> np.ndarray:
    """Mix the bits with SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))
