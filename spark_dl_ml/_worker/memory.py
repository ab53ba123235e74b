"""Steers Python's collector and glibc's allocator in a process that holds a framework."""

import ctypes
import gc
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import psutil

# From glibc's malloc.h. Its own tuning of the two thresholds stops at 32 and 64 MiB.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_MADV_PAGEOUT = 21

_WORTH_A_COLLECTION = 1 << 26
_MANY_MODULES = 200
_frozen_modules = 0


def freeze_imports() -> None:
    """Hide large imports from the garbage collector. Call this when a task begins.

    Spark collects garbage after every task, and takes a fifth of a second to go through torch.
    """
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + _MANY_MODULES:
        gc.collect()
        gc.freeze()
        _frozen_modules = len(sys.modules)


def unfreeze() -> None:
    """Undo `freeze_imports`, on dropping something large that an earlier task made."""
    global _frozen_modules
    gc.unfreeze()
    _frozen_modules = 0


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Have glibc keep freed pages, which it would else give back and fault in at every step."""
    if (libc := _glibc()) is None:
        yield
        return
    libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_TRIM_THRESHOLD, 1 << 30)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)


def return_large_blocks() -> None:
    """Have glibc map each large block on its own from now on, and give it back when it is freed.

    Gathering one layer after another else leaves a heap of holes, several times the weights' size.
    Call this before torch is imported, which then asks for huge pages, and has fewer to fault in.
    """
    if libc := _glibc():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        libc.mallopt(_MMAP_THRESHOLD, 1 << 20)


@contextmanager
def releasing_memory() -> Iterator[None]:
    """Free the networks that a block has dropped. Each is a cycle, and glibc keeps its pages."""
    process = psutil.Process()
    before = process.memory_info().rss
    yield
    if process.memory_info().rss > before + _WORTH_A_COLLECTION:
        gc.collect()
        trim()


def trim() -> None:
    """Give back the pages that are free, also those in the middle of the heap."""
    if libc := _glibc():
        libc.malloc_trim(0)


def can_drop_pages() -> bool:
    return _glibc() is not None


def drop_pages(address: int, size: int) -> None:
    """Take a shared mapping's pages out of this process. The file keeps their content."""
    _advise(address, size, mmap.MADV_DONTNEED)


def evict_pages(address: int, size: int) -> None:
    """Ask the kernel to reclaim pages of any kind, where it can without losing their content."""
    _advise(address, size, _MADV_PAGEOUT)


def _advise(address: int, size: int, advice: int) -> None:
    if libc := _glibc():
        before = address % mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(address - before), ctypes.c_size_t(size + before), advice)


@cache
def _glibc() -> ctypes.CDLL | None:
    # Its calls keep the GIL, for which a thread beside a busy one would wait after each.
    libc = ctypes.PyDLL(None) if sys.platform == "linux" else None
    return libc if hasattr(libc, "malloc_trim") else None
