"""Moves the tensors that `Module.to` misses: those in closures and plain attributes."""

import io
from typing import IO

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from spark_dl_ml._core import pickling
from spark_dl_ml._torch import packing


def move(owner: object, device: torch.device) -> None:
    """Move an object's tensors in place, so that a callback that shares one goes on sharing it."""
    if device.type == "cpu":
        return
    finder = _Finder(io.BytesIO())
    finder.dump(owner)
    # A strategy may shard the parameters before they move.
    weights = set(owner.parameters()) if isinstance(owner, nn.Module) else set()
    for tensor in finder.tensors - weights:
        if not is_lazy(tensor) and tensor.ndim:  # torch takes a scalar from any device.
            tensor.data = tensor.data.to(device)


class _Finder(packing.TorchPickler):
    """Finds the tensors that came to this process with an object, by pickling it again."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.tensors: set[torch.Tensor] = set()

    def persistent_id(self, value: object) -> str | None:
        if isinstance(value, torch.Tensor):
            self.tensors.add(value)
            return "found"
        return "left alone" if isinstance(value, type) and pickling.is_defined_here(value) else None
