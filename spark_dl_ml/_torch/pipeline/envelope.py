"""Passes tensors of any shape through torch's pipeline, which wants one shape in all steps."""

from math import prod

import torch
from torch import Tensor

from spark_dl_ml._errors import ConfigError

_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_HEADER = 16


def size_for(tensor: Tensor) -> int:
    return _HEADER + tensor.numel()


def seal(tensor: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """Return so many values: the tensor's type and shape, its own, and zeros."""
    if size_for(tensor) > size:
        raise ConfigError(
            f"A block's input has grown to {list(tensor.shape)} though the batch has not, which "
            "strategy 'pipeline' cannot foresee. Use strategy 'fsdp'."
        )
    header = [_TYPES.index(tensor.dtype), tensor.ndim, *tensor.shape]
    values = tensor.flatten().to(dtype)
    before = values.new_tensor(header + [0] * (_HEADER - len(header)))
    return torch.cat([before, values, values.new_zeros(size - size_for(tensor))])


def content(sealed: Tensor) -> Tensor:
    kind, ndim, *lengths = sealed[:_HEADER].long().tolist()
    shape = lengths[:ndim]
    return sealed[_HEADER : _HEADER + prod(shape)].view(shape).to(_TYPES[kind])
