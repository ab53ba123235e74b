"""Prepares the next items in threads while one is in use. Their order never changes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def prefetch(items: Iterator[T]) -> Iterator[T]:
    """Yield the same items, preparing each in a thread while the one before is in use."""
    with ThreadPoolExecutor(max_workers=1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def in_threads(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Map items, so many at a time. An executor's own `map` would take all of them at once."""
    if threads <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        submitted = (pool.submit(function, each) for each in items)
        coming = deque(islice(submitted, threads))
        while coming:
            result = coming.popleft().result()
            coming.extend(islice(submitted, 1))
            yield result
