"""Moves the tensors that `Module.to` misses: those in closures and plain attributes."""

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from spark_dl_ml._torch import packing


def move(owner: object, device: torch.device) -> None:
    """Move an object's tensors in place, so that a callback that shares one goes on sharing it."""
    if device.type == "cpu":
        return
    # A strategy may shard the parameters before they move.
    weights = set(owner.parameters()) if isinstance(owner, nn.Module) else set()
    for tensor in set(packing.TorchPickler.find(owner, torch.Tensor)) - weights:
        if not is_lazy(tensor) and tensor.ndim:  # torch takes a scalar from any device.
            tensor.data = tensor.data.to(device)
