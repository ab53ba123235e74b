"""Keeps the large tensors of a network on disk while the driver builds and checks it.

The meta device cannot serve for that: it has no values, and so knows neither what an initializer
draws nor what a step computes. Here any code runs as it does in memory, and gives the same weights.
"""

import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from spark_dl_ml._torch import internals
from spark_dl_ml._worker import memory
from spark_dl_ml._worker.environment import environment

_LARGE_BYTES = 1 << 18
_SWEEP_SECONDS = 0.01


@contextmanager
def spilling() -> Iterator[None]:
    """Move each large tensor that this thread makes in the block to a mapped temporary file."""
    if not memory.can_drop_pages():
        yield
        return
    spill = _Spill()
    # Hugging Face would else read a folder on threads of its own.
    with environment({"HF_DEACTIVATE_ASYNC_LOAD": "1"}), internals.operator_watcher()(spill.watch):
        yield


class _Spill:
    def __init__(self) -> None:
        self._storages = WeakSet[UntypedStorage]()
        self._lock, self._sweeps = threading.Lock(), False

    def watch(self, operator: Any, arguments: Any, result: Any) -> None:
        given = _large(arguments)
        known = {each.untyped_storage().data_ptr() for each in given}
        fresh = [each for each in _large(result) if each.untyped_storage().data_ptr() not in known]
        for tensor in fresh:
            self._move(tensor, has_values="empty" not in operator.__name__)
        for storage in (each.untyped_storage() for each in given if fresh):
            if not storage.resizable() and storage not in self._storages:  # Mapped by a loader.
                memory.evict_pages(storage.data_ptr(), storage.nbytes())

    def _move(self, tensor: Tensor, has_values: bool) -> None:
        size = tensor.untyped_storage().nbytes()
        with tempfile.NamedTemporaryFile(prefix="spark-dl-ml-") as file:
            os.posix_fallocate(file.fileno(), 0, size)  # A full disk is an error, and no signal.
            storage: Any = UntypedStorage.from_file(file.name, shared=True, nbytes=size)
        with self._lock:
            self._storages.add(storage)
            if not self._sweeps:
                self._sweeps = True
                threading.Thread(target=self._sweep, daemon=True).start()
        if has_values:
            storage.copy_(tensor.untyped_storage())
        tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        if has_values:
            memory.trim()

    def _sweep(self) -> None:
        """Unmap the pages that were used, as YARN counts them against the driver's limit."""
        while self._drop_pages():
            time.sleep(_SWEEP_SECONDS)

    def _drop_pages(self) -> bool:
        with self._lock:
            storages = list(self._storages)
            self._sweeps = bool(storages)
        for storage in storages:
            if not storage.resizable():  # Else it is no longer the file.
                memory.drop_pages(storage.data_ptr(), storage.nbytes())
        return bool(storages)


def _large(nest: Any) -> list[Tensor]:
    return [
        each
        for each in internals.tree_leaves(nest)
        if type(each) in (Tensor, torch.nn.Parameter)
        and each.is_cpu
        and each.layout == torch.strided
        and not each.is_quantized
        and each.untyped_storage().nbytes() >= _LARGE_BYTES
    ]
