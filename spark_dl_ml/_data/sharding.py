"""Which rows a rank owns, and how many of them it brings to each step."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from spark_dl_ml._errors import DataError

# With this many pieces from all over the data, a rank's rows resemble the whole even if the input
# is sorted. BatchNorm needs that, since it sees one rank's rows at a time.
_PIECES_PER_RANK = 64


class Piece(NamedTuple):
    """Some rows of one row group."""

    group: int
    positions: range
    scramble: int | None = None
    """If set, `positions` count in a permutation of the group's rows that has this seed."""

    def row_numbers(self, group_rows: int) -> np.ndarray:
        rows = np.arange(group_rows)
        if self.scramble is not None:
            np.random.default_rng([self.scramble, self.group]).shuffle(rows)
        return rows[self.positions.start : self.positions.stop : self.positions.step]


def share(rows: int, rank: int, world: int) -> int:
    """Count the rows that fall to `rank`, when the first `rows` are dealt out in turn."""
    return (rows - rank + world - 1) // world


def step_sizes(
    rows: int, batch_size: int, rank: int, world: int, fewest: int = 1
) -> Iterator[tuple[int, int]]:
    """Yield for each step of a pass this rank's rows, which may be none, and all ranks' rows.

    A last step with fewer rows than `fewest` becomes part of the one before.
    """
    steps = count_steps(rows, batch_size, fewest)
    for step in range(steps):
        start = step * batch_size
        stop = rows if step == steps - 1 else start + batch_size
        yield share(stop, rank, world) - share(start, rank, world), stop - start


def count_steps(rows: int, batch_size: int, fewest: int = 1) -> int:
    return max(min(1, rows), (rows - fewest) // batch_size + 1)


def assign(group_rows: Sequence[int], world: int, seed: int | None) -> list[list[Piece]]:
    """List the pieces that make up each rank's shard. Without a seed, the rows are not shuffled."""
    if seed is None:
        return [assign_in_order(group_rows, rank, world) for rank in range(world)]
    return assign_evenly(group_rows, world, seed)


def assign_in_order(group_rows: Sequence[int], rank: int, world: int) -> list[Piece]:
    """Take every `world`-th row, so that a step's rows are consecutive for any worker count."""
    pieces, before = [], 0
    for group, rows in enumerate(group_rows):
        if positions := range((rank - before) % world, rows, world):
            pieces.append(Piece(group, positions))
        before += rows
    return pieces


def assign_evenly(group_rows: Sequence[int], world: int, seed: int) -> list[list[Piece]]:
    """Take a fair sample of the rows. Groups are cut only if few, as each reader pays in full."""
    cuts = min(world, -(-_PIECES_PER_RANK * world // max(1, len(group_rows))))
    parts = [
        (group, range(start, stop))
        for group, rows in enumerate(group_rows)
        for start, stop in pairwise(rows * cut // cuts for cut in range(cuts + 1))
    ]
    # Without this, files that alternate between two classes would give each of two ranks one class.
    random = np.random.default_rng(seed)
    order = np.lexsort((random.random(len(parts)), np.arange(len(parts)) // world))

    # The rank with the most room takes the next part, and among equals the first.
    rows = sum(group_rows)
    lacks = [(-share(rows, rank, world), rank) for rank in range(world)]
    pieces: list[list[Piece]] = [[] for _ in range(world)]
    for group, positions in map(parts.__getitem__, order.tolist()):
        while positions:
            lack, rank = lacks[0]
            taken, positions = positions[:-lack], positions[-lack:]
            heapq.heapreplace(lacks, (lack + len(taken), rank))
            pieces[rank].append(Piece(group, taken, seed))
    return pieces


def check_all_get_rows(rows: int, world: int) -> None:
    if rows < world:
        raise DataError(
            f"Each of the {world} workers needs a row, but there are {rows} to train or validate "
            "on. Lower numWorkers."
        )
