"""Runs many Spark jobs at once from the driver's threads, as far as there are slots.

Jobs cannot deadlock: a barrier stage gets all of its slots or none, and only one ordinary stage of
ranks collects slots at a time.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context
from spark_dl_ml._cluster.progress import make_bar

T = TypeVar("T")

# Under Spark Connect, and before dynamic allocation has begun.
_SLOTS_IF_UNKNOWN = 4
_MOST_THREADS = 128
_STOP_SECONDS = 30
_GROWTH_SECONDS = 2


def run_in_pool(
    spark: SparkSession,
    works: Sequence[Callable[[], T]],
    *,
    min_slots: int,
    title: str | None,
    clean_up: Callable[[], None] = lambda: None,
) -> "Results[T]":
    """Start `works`, each of which takes at least `min_slots` slots. A `title` shows a bar.

    `clean_up` is called once no work runs any more: after the last, after the first error, or when
    the iterator is closed or dropped.
    """
    return Results(_Pool(spark, works, min_slots, title, clean_up))


class Results(Iterator[tuple[int, T]]):
    """Yields `(index, result)` in the order of finishing. Several threads may take from it."""

    def __init__(self, pool: "_Pool[T]") -> None:
        self._pool = pool
        self.close = weakref.finalize(self, pool.stop)

    def __next__(self) -> tuple[int, T]:
        try:
            return self._pool.take()
        except StopIteration:
            raise
        except BaseException:  # Ctrl-C too.
            self._pool.stop()
            raise


class _Pool(Generic[T]):
    """A pool of daemon threads. A `ThreadPoolExecutor` finishes all work before Python exits."""

    def __init__(
        self,
        spark: SparkSession,
        works: Sequence[Callable[[], T]],
        min_slots: int,
        title: str | None,
        clean_up: Callable[[], None],
    ) -> None:
        self._spark, self._min_slots, self._clean_up = spark, min_slots, clean_up
        self._is_elastic = context.is_elastic(spark)
        threads = min(len(works), _MOST_THREADS, len(works) if self._is_elastic else self._width())
        self._at_work = 0
        self._waiting, self._done = deque(enumerate(works)), deque[tuple[int, T]]()
        self._untaken, self._running = len(works), threads
        self._error: BaseException | None = None
        self._cancels: list[Callable[[], None]] = []
        self._changed, self._ended = threading.Condition(), threading.Event()
        options = {"desc": title, "total": len(works), "disable": not title, "unit": "trial"}
        self._bar = make_bar("{desc}: {n}/{total} in {elapsed}", **options)
        for _ in range(threads):
            threading.Thread(target=context.inheriting(spark, self._serve), daemon=True).start()
        if not threads:
            self._end()

    def take(self) -> tuple[int, T]:
        with self._changed:
            if not self._untaken:
                raise StopIteration
            self._untaken -= 1
            is_last = not self._untaken
            self._changed.wait_for(lambda: self._done or self._error)
            if self._error:
                raise self._error
            result = self._done.popleft()
        if is_last:
            self._ended.wait()
        return result

    def stop(self) -> None:
        self._fail(InterruptedError("The trials were stopped."))
        deadline = time.monotonic() + _STOP_SECONDS
        # Again and again, since a thread may be just about to start its job.
        while not self._ended.wait(0.2) and time.monotonic() < deadline:
            self._cancel()

    def _serve(self) -> None:
        try:
            with context.cancellable(self._spark) as cancel:
                self._cancels.append(cancel)
                while next_work := self._next_work():
                    index, work = next_work
                    result = work()
                    with self._changed:
                        self._done.append((index, result))
                        self._at_work -= 1
                        self._bar.update()
                        self._changed.notify_all()
        except BaseException as error:
            self._fail(error)
            self._cancel()
        finally:
            with self._changed:
                self._running -= 1
                is_last = not self._running
            if is_last:
                self._end()

    def _next_work(self) -> tuple[int, Callable[[], T]] | None:
        with self._changed:
            while self._waiting and self._at_work >= self._width():
                self._changed.wait(_GROWTH_SECONDS)
            self._at_work += bool(self._waiting)
            return self._waiting.popleft() if self._waiting else None

    def _width(self) -> int:
        """Return how many jobs to run at once."""
        slots = context.count_slots(self._spark) or _SLOTS_IF_UNKNOWN
        # With one job more than fits, no slot waits for the driver. Pending jobs bring executors.
        return (2 * slots if self._is_elastic else slots) // self._min_slots + 1

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._waiting.clear()
            self._changed.notify_all()

    def _cancel(self) -> None:
        for cancel in list(self._cancels):
            with suppress(Exception):  # Spark may have stopped.
                cancel()

    def _end(self) -> None:
        try:
            self._bar.close()
            self._clean_up()
        finally:
            self._ended.set()
