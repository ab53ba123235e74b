"""The driver's list of each rank's rows, in one file of which a rank reads only its own entry.

The file opens with the start and the length of every entry: the ranks' training rows, and then
their held-out ones.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from spark_dl_ml._data import sharding
from spark_dl_ml._data.manifest import Manifest, RowGroup
from spark_dl_ml._errors import DataError

RowReader = Callable[[Iterable[RowGroup]], Iterator[pa.Table]]
"""Yields the cleaned rows of these groups in order, in one table or more for each."""

ShardReader = Callable[[bool, int], Iterator[pa.Table]]
"""Yields the held-out rows, or else the training rows, of the rank with this number."""

_PLACE_BYTES = 16


def write(manifest: Manifest, world: int, seed: int | None) -> bytes:
    entries: list[bytes] = []
    places: list[tuple[int, int]] = []
    end = 2 * world * _PLACE_BYTES
    for groups in (manifest.train, manifest.validation):
        own = list(map(pickle.dumps, _entries(groups, world, seed)))
        for entry in own:
            places += [(end, len(entry))] * (world // len(own))
            end += len(entry)
        entries += own
    return b"".join([np.array(places, "<i8").tobytes(), *entries])


def _entries(groups: Sequence[RowGroup], world: int, seed: int | None) -> Iterator[Any]:
    if seed is None:  # Every rank has rows in every group, so one entry serves all.
        yield groups, None
        return
    for pieces in sharding.assign_evenly([group.rows for group in groups], world, seed):
        yield {piece.group: groups[piece.group] for piece in pieces}, pieces


@dataclass(frozen=True)
class PlannedReader:
    """The `ShardReader` that follows such a file."""

    open_plan: Callable[[], AbstractContextManager[pa.NativeFile]]
    world: int
    read: RowReader

    def __call__(self, held_out: bool, rank: int) -> Iterator[pa.Table]:
        groups, pieces = self.entry(held_out, rank)
        by_group = defaultdict(list)
        for piece in sorted(pieces, key=lambda piece: piece.group):
            by_group[piece.group].append(piece)
        tables = self.read([groups[group] for group in by_group])
        for group, same_group in by_group.items():
            rows, start = groups[group].rows, 0
            mine = _mask(rows, same_group)
            while start < rows:
                table = next(tables, None)
                if table is None or start + len(table) > rows:
                    raise DataError("The Parquet files changed during the fit. Run it again.")
                chosen, start = mine[start : start + len(table)], start + len(table)
                if chosen.any():
                    yield table if chosen.all() else table.filter(chosen)

    def entry(self, held_out: bool, rank: int) -> tuple[Any, list[sharding.Piece]]:
        """Return the row groups by their numbers, and this rank's pieces of them."""
        with self.open_plan() as plan:
            place = plan.read_at(_PLACE_BYTES, (held_out * self.world + rank) * _PLACE_BYTES)
            start, length = np.frombuffer(place, "<i8").tolist()
            groups, pieces = pickle.loads(plan.read_at(length, start))
        if pieces is None:
            pieces = sharding.assign_in_order([group.rows for group in groups], rank, self.world)
        return groups, pieces


def _mask(rows: int, pieces: Sequence[sharding.Piece]) -> np.ndarray:
    is_whole = sum(len(piece.positions) for piece in pieces) == rows
    mask = np.full(rows, is_whole)
    for piece in () if is_whole else pieces:
        mask[piece.row_numbers(rows)] = True
    return mask
