"""A rank's rows as the batches of an epoch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from math import prod

import numpy as np
import pyarrow as pa

from spark_dl_ml._data import sharding, windows
from spark_dl_ml._data.arrays import to_arrays
from spark_dl_ml._data.columns import (
    Arrays,
    Inputs,
    Shapes,
    TensorSpec,
    assemble_inputs,
    numpy_type,
)
from spark_dl_ml._data.manifest import RowGroup, count_rows
from spark_dl_ml._data.preprocessing import Preprocess
from spark_dl_ml._data.taking import taker
from spark_dl_ml._errors import DataError

# Rows are converted several batches at a time: enough to spread the cost of a call, and few
# enough to stay in the CPU's cache.
_SPAN_VALUES = 1 << 18

Reader = Callable[[Iterable[RowGroup]], Iterator[pa.Table]]
"""Yields the cleaned rows of these groups in order, in one table or more for each."""


@dataclass(frozen=True)
class Batch:
    """One rank's part of a step. It may have no rows."""

    inputs: Inputs
    labels: list[np.ndarray]
    weight: np.ndarray | None
    total_rows: int
    """The step's rows over all ranks."""

    @property
    def rows(self) -> int:
        return len(self.labels[0])

    def slice(self, start: int, stop: int, total_rows: int) -> "Batch":
        inputs: Inputs
        if isinstance(self.inputs, dict):
            inputs = {keyword: array[start:stop] for keyword, array in self.inputs.items()}
        else:
            inputs = [array[start:stop] for array in self.inputs]
        return Batch(
            inputs,
            [array[start:stop] for array in self.labels],
            None if self.weight is None else self.weight[start:stop],
            total_rows,
        )

    def split(self, parts: int) -> list["Batch"]:
        """At most `parts` micro-batches of nearly equal size, none of them empty."""
        parts = min(parts, self.rows)
        if parts == 1:
            return [self]
        return [
            self.slice(self.rows * part // parts, self.rows * (part + 1) // parts, self.total_rows)
            for part in range(parts)
        ]


@dataclass(frozen=True, kw_only=True)
class Feed:
    """How cleaned rows become what the network and its loss take."""

    inputs: tuple[TensorSpec, ...]
    labels: tuple[TensorSpec, ...]
    weight: TensorSpec | None
    shapes: Shapes
    preprocess: Preprocess | None = None

    @property
    def values_per_row(self) -> int:
        return sum(prod(spec.shape) for spec in self.inputs + self.labels)

    def convert(self, table: pa.Table) -> Batch:
        specs = self.inputs + self.labels + ((self.weight,) if self.weight else ())
        columns = [column for spec in specs for column in spec.columns if column.kind != "made"]
        if not table.num_rows:
            return self.assemble(
                {c.key: np.empty((0, *self.shapes[c.key]), numpy_type(c.dtype)) for c in columns}
            )
        columns += self.preprocess.columns if self.preprocess else ()
        return self.assemble(to_arrays(table, columns, self.shapes))

    def assemble(self, arrays: Arrays) -> Batch:
        labels = [spec.assemble(arrays) for spec in self.labels]
        weight = self.weight.assemble(arrays) if self.weight else None
        if not (rows := len(labels[0])):
            return Batch([], labels, weight, rows)
        features = self.preprocess(arrays) if self.preprocess else arrays
        return Batch(assemble_inputs(self.inputs, features), labels, weight, rows)


class Shard:
    """The rows that one rank owns. Making it reads them from the store, once."""

    def __init__(
        self,
        groups: Sequence[RowGroup],
        read: Reader,
        feed: Feed,
        *,
        rank: int,
        world: int,
        shuffle: bool,
        seed: int,
        memory_limit: int,
    ) -> None:
        self.total_rows = count_rows(groups)
        self._feed, self._rank, self._world = feed, rank, world
        self._shuffle, self._seed = shuffle, seed
        self._span_values = min(_SPAN_VALUES, memory_limit // 128)
        rows = [group.rows for group in groups]
        if shuffle:
            pieces = sharding.deal_evenly(rows, rank, world, seed)
        else:
            pieces = sharding.deal_in_order(rows, rank, world)
        size = sum(group.bytes for group in groups) // world
        tables = _read_pieces(groups, pieces, read)
        self._windows = windows.hold(tables, size, memory_limit, self._random(epoch=0))

    def batches(self, epoch: int, batch_size: int) -> Iterator[Batch]:
        """Every row once. All ranks get the same number of batches."""
        batches = self._batches(epoch, batch_size)
        return windows.ahead(batches) if self._feed.preprocess else batches

    def close(self) -> None:
        self._windows.close()

    def _batches(self, epoch: int, batch_size: int) -> Iterator[Batch]:
        random = self._random(epoch)
        cursor = _Cursor(self._windows.read(random), random)
        steps = sharding.step_sizes(self.total_rows, batch_size, self._rank, self._world)
        batch_values = max(1, self._feed.values_per_row) * -(-batch_size // self._world)
        # `preprocess` is promised one batch at a time, as it may pad to the longest row.
        at_once = 1 if self._feed.preprocess else max(1, self._span_values // batch_values)
        while sizes := list(islice(steps, at_once)):
            span = self._feed.convert(cursor.take(sum(rows for rows, _ in sizes)))
            start = 0
            for rows, total_rows in sizes:
                yield span.slice(start, start + rows, total_rows)
                start += rows

    def _random(self, epoch: int) -> np.random.Generator | None:
        # An epoch's order does not depend on the epochs before it, so training can resume at any.
        return np.random.default_rng([self._seed, self._rank, epoch]) if self._shuffle else None


def _read_pieces(
    groups: Sequence[RowGroup], pieces: list[sharding.Piece], read: Reader
) -> Iterator[pa.Table]:
    in_order = sorted(pieces, key=lambda piece: piece.group)
    by_group = {group: list(same) for group, same in groupby(in_order, lambda piece: piece.group)}
    tables = read([groups[group] for group in by_group])
    for group, same_group in by_group.items():
        rows, start = groups[group].rows, 0
        mine = np.zeros(rows, dtype=bool)
        for piece in same_group:
            mine[piece.row_numbers(rows)] = True
        while start < rows:
            table = next(tables, None)
            if table is None or start + len(table) > rows:
                raise DataError("The Parquet files changed during the fit. Run it again.")
            chosen, start = mine[start : start + len(table)], start + len(table)
            if chosen.any():
                yield table if chosen.all() else table.filter(chosen)


class _Cursor:
    """Takes any number of rows at a time from a sequence of windows, shuffling within each."""

    def __init__(self, tables: Iterator[pa.Table], random: np.random.Generator | None) -> None:
        self._tables = tables
        self._random = random
        self._take: Callable[[np.ndarray], pa.Table]
        self._left = np.arange(0)

    def take(self, rows: int) -> pa.Table:
        parts = []
        while rows:
            if not self._left.size:
                window = next(self._tables)
                self._take, self._left = taker(window), np.arange(len(window))
                if self._random:
                    self._random.shuffle(self._left)
            chosen, self._left = self._left[:rows], self._left[rows:]
            parts.append(self._take(chosen))
            rows -= len(chosen)
        return pa.concat_tables(parts) if parts else pa.table({})
