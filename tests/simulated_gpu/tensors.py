"""Tensors that are on the CPU and say that they are on a GPU, with CUDA's rules for mixing them.

The mark is on the storage, so views, `.data` and parameters share it as they would share a device.
"""

import os
import threading
import weakref
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.simulated_gpu import GPUS

CUDA = torch.device("cuda", 0)

_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "nonzero"}
_MAY_MIX = {"_has_compatible_shallow_copy_type", "_parse_to", "view_as", "expand_as", "reshape_as"}
_TAKE_NO_CPU_SCALAR = {"cat", "stack", "concatenate"}


@dataclass(eq=False)
class Allocation:
    bytes: int


class Context:
    """What CUDA keeps for a process."""

    is_open = is_broken = False
    capturing_thread = None
    allocations: ClassVar = weakref.WeakSet()

    @classmethod
    def open(cls):
        if not device_count():
            raise RuntimeError("No CUDA GPUs are available")
        cls.is_open = True

    @classmethod
    def is_capturing(cls):
        return cls.capturing_thread is threading.current_thread()

    @classmethod
    def check(cls):
        if cls.is_broken:
            raise RuntimeError("CUDA error: device-side assert triggered")

    @classmethod
    def wait(cls):
        """What every call does that needs the GPU to have finished."""
        cls.check()
        if cls.is_capturing():
            raise RuntimeError("operation not permitted when stream is capturing")


def device_count():
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(GPUS)).split(",")
    return len(set(names) & {*GPUS, *map(str, range(len(GPUS)))})


def tensors_in(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def _memory_of(tensor):
    with torch._C.DisableTorchFunction():
        while _functorch.is_functorch_wrapped_tensor(tensor):  # Within `vmap`.
            tensor = _functorch.get_unwrapped(tensor)
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return None
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def on_gpu(tensor):
    return hasattr(_memory_of(tensor), "allocation")


def mark_storage(storage):
    if storage is not None and not hasattr(storage, "allocation"):
        Context.open()
        storage.allocation = Allocation(storage.nbytes())
        Context.allocations.add(storage.allocation)
    return storage


def _mark(result):
    for tensor in tensors_in(result):
        mark_storage(_memory_of(tensor))
    return result


def _is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _refuse_mixing(name):
    raise RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, cuda:0 "
        f"and cpu! (in {name})"
    )


def _copy_from_cpu():
    if Context.is_capturing():
        raise RuntimeError("Cannot copy from unpinned memory when stream is capturing")


class SimulatedGpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            return _attribute(func, func.__self__, *args)
        if name in ("to", "cuda", "cpu", "type_as") and isinstance(args[0], Tensor):
            return _move(name, *args, **kwargs)
        if name in _MAY_MIX or func is torch.device:
            return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            return _make(func, name, args, kwargs)
        inputs = tensors_in((args, kwargs))
        on_cpu = [each for each in inputs if not on_gpu(each)]
        if len(on_cpu) == len(inputs):
            return args[0].clone() if name == "pin_memory" else func(*args, **kwargs)
        return _on_the_gpu(func, name, args, kwargs, on_cpu)


def _attribute(func, descriptor, tensor, *value):
    name = getattr(descriptor, "__name__", "")
    if name == "grad" and value and value[0] is not None and on_gpu(value[0]) != on_gpu(tensor):
        _refuse_mixing(name)
    if name not in ("device", "is_cuda", "is_cpu", "grad") or value or not on_gpu(tensor):
        return func(tensor, *value)
    # The backward pass runs beneath this mode, so a gradient gets its mark when it is looked at.
    return _mark(func(tensor)) if name == "grad" else {"device": CUDA}.get(name, name == "is_cuda")


def _move(name, tensor, *args, copy=False, **kwargs):
    dtype, was_on_gpu = None, on_gpu(tensor)
    if name in ("cuda", "cpu"):
        to_gpu = name == "cuda"
    elif args and isinstance(args[0], Tensor):
        to_gpu, dtype = on_gpu(args[0]), args[0].dtype
    else:
        device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(*args, **kwargs)
        to_gpu = was_on_gpu if device is None else _is_cuda(device)
    if to_gpu != was_on_gpu:
        _copy_from_cpu() if to_gpu else Context.wait()
    layout = kwargs.get("memory_format", torch.preserve_format)
    moved = tensor.to(
        dtype or tensor.dtype, copy=copy or to_gpu != was_on_gpu, memory_format=layout
    )
    return _mark(moved) if to_gpu else moved


def _make(func, name, args, kwargs):
    """A call that says on which device it wants its result."""
    to_gpu = _is_cuda(kwargs["device"])
    result = func(*args, **kwargs | {"device": "cpu"} if to_gpu else kwargs)
    if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
        was_on_gpu = any(map(on_gpu, tensors_in(args[-1:])))
        if to_gpu != was_on_gpu:
            _copy_from_cpu() if to_gpu else Context.wait()
            result = result.clone()  # It may share the memory of an array.
    return _mark(result) if to_gpu else result


def _on_the_gpu(func, name, args, kwargs, on_cpu):
    """A call with a tensor on the GPU among its arguments."""
    if name in ("numpy", "__array__") and not kwargs.get("force"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    if name in _READS:
        Context.wait()
    if name == "copy_":
        if on_cpu:
            _copy_from_cpu() if on_gpu(args[0]) else Context.wait()
        return func(*args, **kwargs)
    if name in ("__getitem__", "__setitem__") and on_gpu(args[0]):
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        if any(each.ndim for each in on_cpu) or any(isinstance(each, list) for each in index):
            _copy_from_cpu()
    elif any(each.ndim or name in _TAKE_NO_CPU_SCALAR for each in on_cpu):
        _refuse_mixing(name)
    try:
        result = func(*args, **kwargs)
    except IndexError:
        if name != "embedding":
            raise
        # A kernel's assert is not seen until the host next waits for the GPU.
        Context.is_broken, result = True, func(args[0] * 0, *args[1:], **kwargs)
    if any(result is each for each in on_cpu):
        _refuse_mixing(name)
    return _mark(result)
