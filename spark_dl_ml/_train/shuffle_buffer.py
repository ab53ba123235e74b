"""Holds a rank's rows for many epochs within a memory limit, and hands them out in windows."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import is_list, large
from spark_dl_ml._data.prefetching import prefetch
from spark_dl_ml._storage.lazy_files import scratch_folder

# Each slice has a fixed cost, so only a large window is made of more than this many.
_FEWEST_SLICES = 32
_SLICE_BYTES = 1 << 14


def make_buffer(
    tables: Iterable[pa.Table], size: int, limit: int, random: np.random.Generator | None
) -> "_InMemory | _OnDisk":
    """Read `tables`, which come to about `size` bytes, once. Pass `random` to shuffle later.

    The buffer's `read` yields every row once, in windows: fair samples if it is given `random`, and
    else in order. Its `whole` is all the rows, if they are in memory.
    """
    # While small tables are joined into one their rows exist twice, and the allocator keeps more.
    if 3 * size <= limit:
        return _InMemory(list(tables))
    return _OnDisk(tables, size, _window_bytes(limit), random)


def samples_some_runs(size: int, limit: int) -> bool:
    """Whether there are too many runs for each window to take a slice of every one."""
    return size > _window_bytes(limit) * _most_slices(_window_bytes(limit))


def _window_bytes(limit: int) -> int:
    """Size a window: one is in use while the next is joined, and batches are cut from the first."""
    return max(1, limit // 5)


def _most_slices(window: int) -> int:
    return max(_FEWEST_SLICES, window // _SLICE_BYTES)


class _InMemory:
    def __init__(self, tables: list[pa.Table]) -> None:
        self.whole = _join(tables) if tables else None

    def read(self, random: np.random.Generator | None) -> Iterator[pa.Table]:
        return iter([] if self.whole is None else [self.whole])

    def close(self) -> None:
        self.whole = None


class _OnDisk:
    """An external shuffle in a local file.

    Rows are written in runs of one window's size, each run shuffled and cut into as many slices
    as there are runs. A window takes one slice from every run, other ones in each epoch. So it is
    a fair sample of the whole shard, however the input was sorted. Where that would make tiny
    slices, runs are cut into fewer, and a window takes one from each stretch of neighbouring runs.
    """

    whole = None

    def __init__(
        self, tables: Iterable[pa.Table], size: int, window: int, random: np.random.Generator | None
    ) -> None:
        # The file has no name, so not even a killed worker leaves it behind.
        self._file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
        self._windows = -(-size // window)
        self._slices_per_run = min(self._windows, _most_slices(window)) if random else 1
        self._runs: list[np.ndarray] = []  # The file offsets at which each run's slices meet.
        for run in _runs(tables, window):
            self._schema = run.schema
            order = random.permutation(len(run)) if random else np.arange(len(run))
            offsets, take = [self._file.tell()], taker(run)
            for rows in np.array_split(order, min(len(run), self._slices_per_run)):
                self._file.write(take(rows).to_batches()[0].serialize())
                offsets.append(self._file.tell())
            self._runs.append(np.array(offsets))
        self._file.flush()

    def read(self, random: np.random.Generator | None) -> Iterator[pa.Table]:
        if not self._runs:
            return iter([])
        slices = np.concatenate([np.column_stack([run[:-1], run[1:]]) for run in self._runs])
        counts = [len(run) - 1 for run in self._runs]
        places = np.repeat(np.arange(len(counts)), counts)  # Each slice's window.
        if random:
            if self._slices_per_run < self._windows:  # Stretches with a slice for each window.
                counts = np.bincount(np.arange(len(slices)) // self._windows).tolist()
            places = np.concatenate(
                [random.choice(self._windows, n, replace=False) for n in counts]
            )
        order = np.argsort(places, kind="stable")
        windows = np.split(slices[order], np.flatnonzero(np.diff(places[order])) + 1)
        return prefetch(self._load(each.tolist()) for each in windows)

    def close(self) -> None:
        self._file.close()

    def _load(self, slices: list[tuple[int, int]]) -> pa.Table:
        buffers = (os.pread(self._file.fileno(), stop - start, start) for start, stop in slices)
        batches = [pa.ipc.read_record_batch(pa.py_buffer(each), self._schema) for each in buffers]
        return pa.Table.from_batches(batches).combine_chunks()


def _runs(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """Yield the same rows, in tables of about `size` bytes."""
    pending, held = [], 0
    for table in tables:
        row_bytes = max(1, table.nbytes // len(table))
        while len(table):
            rows = max(1, (size - held) // row_bytes)
            pending.append(table.slice(0, rows))
            held += len(pending[-1]) * row_bytes
            table = table.slice(len(pending[-1]))
            if held + row_bytes > size:
                run, pending, held = _join(pending), [], 0
                yield run
    if pending:
        yield _join(pending)


def _join(tables: list[pa.Table]) -> pa.Table:
    """Join tables into one chunk per column, since `take` would join several at every call."""
    table = pa.concat_tables(tables)
    return table.cast(pa.schema([(f.name, large(f.type)) for f in table.schema])).combine_chunks()


def taker(table: pa.Table) -> Callable[[np.ndarray], pa.Table]:
    """Make a fast `table.take`, for a table with one chunk of large types in each column."""
    columns = [_column_taker(column.chunk(0)) for column in table.columns]
    return lambda rows: pa.Table.from_arrays([take(rows) for take in columns], schema=table.schema)


def _column_taker(array: pa.Array) -> Callable[[np.ndarray], pa.Array]:
    matrix = _as_matrix(array)
    if matrix is None:
        return array.take

    def take(rows: np.ndarray) -> pa.Array:
        offsets = np.arange(len(rows) + 1) * matrix.shape[1]
        return pa.LargeListArray.from_arrays(offsets, matrix.take(rows, axis=0).ravel())

    return take


def _as_matrix(array: pa.Array) -> np.ndarray | None:
    """View the array as a matrix, if it holds lists of numbers that all have one length."""
    if not is_list(array.type) or array.null_count:
        return None
    values, lengths = array.flatten(), np.diff(array.offsets.to_numpy())
    numbers = pa.types.is_floating(values.type) or pa.types.is_integer(values.type)
    if not numbers or values.null_count or np.ptp(lengths):
        return None
    return values.to_numpy().reshape(len(array), lengths[0])
