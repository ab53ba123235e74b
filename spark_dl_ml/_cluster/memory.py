"""Spares a worker that holds a framework two costs of managing its memory."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# From glibc's malloc.h. Its own tuning of the two thresholds stops at 32 and 64 MiB.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3

_MANY_MODULES = 200
_frozen_modules = 0


def freeze_imports() -> None:
    """Call when a task begins. Does something only after large imports.

    Spark collects garbage after every task, and takes a fifth of a second to go through torch.
    """
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + _MANY_MODULES:
        gc.collect()
        gc.freeze()
        _frozen_modules = len(sys.modules)


def thaw() -> None:
    """Call on dropping something large that an earlier task made, since that may be frozen."""
    global _frozen_modules
    gc.unfreeze()
    _frozen_modules = 0


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Otherwise glibc gives activations back to the kernel, and faults them in, at every step."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "malloc_trim"):
        yield
        return
    libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_TRIM_THRESHOLD, 1 << 30)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
