"""A rank's rows as the batches of an epoch."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count, islice
from operator import itemgetter

import numpy as np
import pyarrow as pa

from spark_dl_ml._data import sharding
from spark_dl_ml._data.collator import Batch, Collator
from spark_dl_ml._data.columns import expanded, moved
from spark_dl_ml._data.manifest import Totals
from spark_dl_ml._data.prefetching import in_threads, prefetch
from spark_dl_ml._network.framework import Accelerator
from spark_dl_ml._train import shuffle_buffer
from spark_dl_ml._train.shuffle_buffer import taker

# Rows are converted several batches at a time: enough to spread the cost of a call, and few
# enough to stay in the CPU's cache. For an accelerator only the first matters.
_SPAN_BYTES = 1 << 20
_ACCELERATOR_SPAN_BYTES = 1 << 24

Sizes = list[tuple[int, int]]
"""For each step of a span, its rows on this rank and on all."""


class Shard:
    """The rows that one rank owns. They are read once, when it is made."""

    def __init__(
        self,
        total: Totals,
        tables: Iterator[pa.Table],
        collator: Collator,
        *,
        rank: int,
        world: int,
        shuffle: bool,
        seed: int,
        memory_limit: int,
        accelerator: Accelerator | None = None,
        feeds_all: bool = False,
        prefetches: bool = True,
        threads: int = 1,
        is_reread: bool = False,
    ) -> None:
        """`total` is that of all ranks' rows, and `tables` are this rank's.

        With `feeds_all` every step has a row for every rank, as Lightning's or a user's loop
        needs. With `prefetches` it calls `preprocess` on a thread, whose random draws mix with the
        step's. `threads` serve only a `preprocess` that is thread-safe. If the shard `is_reread`
        often, the results of `preprocess` are worth keeping.
        """
        is_safe = collator.preprocess is not None and collator.preprocess.is_thread_safe
        self._threads, self._prefetches = threads if is_safe else 1, prefetches or is_safe
        if self._threads > 1 and collator.is_by_row:
            collator = replace(collator, pool=ThreadPoolExecutor(threads))
        self._fewest = world if feeds_all else 1
        self.total_rows, self._stored_row_bytes = total.rows, total.bytes // max(1, total.rows)
        self._collator, self._rank, self._world = collator, rank, world
        self._shuffle, self._seed, self._accelerator = shuffle, seed, accelerator
        span_bytes = _ACCELERATOR_SPAN_BYTES if accelerator else _SPAN_BYTES
        self._span_bytes = min(span_bytes, memory_limit // 32)
        self._largest_batch = max(_ACCELERATOR_SPAN_BYTES, memory_limit // 4)
        size = total.bytes // world
        self._buffer = shuffle_buffer.make_buffer(tables, size, memory_limit, self._random(epoch=0))
        self._put = accelerator.put if accelerator else np.asarray
        self._resident: Batch | None = None
        if accelerator:  # Most of its memory is left to the network.
            self._convert_all(min(memory_limit // 2, accelerator.free_bytes() // 4))
        elif is_reread and collator.preprocess:  # For a moment the results are held twice.
            self._convert_all(min(memory_limit - size, memory_limit // 2) // 2)

    def count_steps(self, batch_size: int) -> int:
        return sharding.count_steps(self.total_rows, batch_size, self._fewest)

    def batches(self, epoch: int, batch_size: int, skip: int = 0) -> Iterator[Batch]:
        """Yield the batches of one pass after the first `skip`. All ranks get equally many."""
        steps = sharding.step_sizes(
            self.total_rows, batch_size, self._rank, self._world, self._fewest
        )
        skipped = sum(rows for rows, _ in islice(steps, skip))
        spans = self._from_host if self._resident is None else self._from_resident
        for span, sizes in spans(steps, -(-batch_size // self._world), epoch, skipped):
            start = 0
            for rows, total_rows in sizes:
                yield span.slice(start, start + rows, total_rows)
                start += rows

    def close(self) -> None:
        self._buffer.close()
        self._resident = None
        if self._collator.pool:
            self._collator.pool.shutdown()

    def _convert_all(self, room: int) -> None:
        """Convert all the rows once, and keep them on the device, if there is room."""
        rows = sharding.share(self.total_rows, self._rank, self._world)
        fits = rows * self._collator.bytes_per_row <= room
        if self._collator.is_by_row and fits and self._buffer.whole is not None:
            whole = self._collator.convert(self._buffer.whole)
            self._resident = whole.map(partial(moved, self._put))
            self._buffer.close()

    def _spans(self, steps: Iterator[tuple[int, int]], batch_rows: int) -> Iterator[Sizes]:
        """Group the steps whose rows are converted at once."""
        at_once = self._span_bytes // (self._collator.bytes_per_row * batch_rows)
        # `preprocess` is promised one batch at a time, as it may pad to the longest row.
        while sizes := list(islice(steps, max(1, at_once) if self._collator.is_by_row else 1)):
            yield sizes

    def _from_resident(
        self, steps: Iterator[tuple[int, int]], batch_rows: int, epoch: int, skip: int
    ) -> Iterator[tuple[Batch, Sizes]]:
        """Yield an epoch's spans after so many rows, in the order that `_from_host` would."""
        assert self._resident is not None
        left = self._put(_order(self._resident.rows, self._random(epoch))[skip:])
        for sizes in self._spans(steps, batch_rows):
            chosen, left = left[: _count(sizes)], left[_count(sizes) :]
            yield self._resident.map(itemgetter(chosen)).map(expanded), sizes

    def _from_host(
        self, steps: Iterator[tuple[int, int]], batch_rows: int, epoch: int, skip: int
    ) -> Iterator[tuple[Batch, Sizes]]:
        collator, random = self._collator, self._random(epoch)
        cursor = _Cursor(self._buffer.read(random), random)
        cursor.skip(skip)
        tables = ((cursor.take(_count(sizes)), sizes) for sizes in self._spans(steps, batch_rows))
        if collator.bytes_per_row * batch_rows > self._largest_batch:
            return ((collator.defer(table), sizes) for table, sizes in tables)
        span_bytes = (collator.bytes_per_row + self._stored_row_bytes) * batch_rows
        ahead = min(self._threads, self._largest_batch // max(span_bytes, self._span_bytes))
        spans = in_threads(lambda each: (collator.convert(each[0]), each[1]), tables, ahead)
        ready = partial(moved, self._accelerator.put) if self._accelerator else expanded
        spans = ((span.map(ready), sizes) for span, sizes in spans)
        if self._prefetches if collator.preprocess else self._accelerator:
            spans = prefetch(spans)
        # On the stream that computes, and only now, so that what waits on the device is small.
        return ((span.map(expanded), sizes) for span, sizes in spans)

    def _random(self, epoch: int) -> np.random.Generator | None:
        # An epoch's order does not depend on the epochs before it, so training can resume at any.
        return np.random.default_rng([self._seed, self._rank, epoch]) if self._shuffle else None


def _count(sizes: Sizes) -> int:
    return sum(rows for rows, _ in sizes)


def _order(rows: int, random: np.random.Generator | None) -> np.ndarray:
    return random.permutation(rows) if random else np.arange(rows)


class _Cursor:
    """Takes any number of rows at a time from a sequence of windows, shuffling within each."""

    def __init__(self, tables: Iterator[pa.Table], random: np.random.Generator | None) -> None:
        self._tables = tables
        self._random = random
        self._take: Callable[[np.ndarray], pa.Table]
        self._left = np.arange(0)

    def take(self, rows: int) -> pa.Table:
        parts = [self._take(chosen) for chosen in self._advance(rows)]
        return pa.concat_tables(parts) if parts else pa.table({})

    def skip(self, rows: int) -> None:
        deque(self._advance(rows), maxlen=0)

    def _advance(self, rows: int) -> Iterator[np.ndarray]:
        """Yield the next row numbers, window by window. `_take` reads from the current window."""
        while rows:
            if not self._left.size:
                window = next(self._tables)
                self._take, self._left = taker(window), _order(len(window), self._random)
            chosen, self._left = self._left[:rows], self._left[rows:]
            rows -= len(chosen)
            yield chosen


class Passes:
    """A shard's batches, pass after pass, numbered by step. An epoch takes a stretch of them."""

    def __init__(self, shard: Shard, batch_size: int) -> None:
        self._shard, self._batch_size, self._position = shard, batch_size, 0
        self._batches = self._from(0)

    def take(self, start: int, stop: int) -> Iterator[Batch]:
        """Yield these steps' batches. Going on from the last stretch reads no row again."""
        if start != self._position:
            self.close()
            self._batches, self._position = self._from(start), start
        for batch in islice(self._batches, stop - start):
            self._position += 1
            yield batch

    def close(self) -> None:
        self._batches.close()

    def _from(self, step: int) -> Generator[Batch, None, None]:
        done, skip = divmod(step, self._shard.count_steps(self._batch_size))
        for number in count(done + 1):
            yield from self._shard.batches(number, self._batch_size, skip)
            skip = 0
