"""Stands in for CUDA graphs on a CPU, with their rules.

A capture changes no tensor, and may read no value. A replay repeats the captured operators on the
same memory with the same constants, and runs none of the Python that called them.
"""

import threading
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.simulated_gpu.tensors import Context, tensors_in

_READS = {"aten::_local_scalar_dense", "aten::nonzero"}


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._record(func, args, kwargs or {})

    def _record(self, func, args, kwargs):
        if func.name() in _READS:
            raise RuntimeError("operation not permitted when stream is capturing")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
        for each in func._schema.arguments:
            if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_"):
                written = tensors_in((named | kwargs).get(each.name))
                self.overwritten += [(tensor.detach(), tensor.clone()) for tensor in written]
        result = func(*args, **kwargs)
        if func.namespace == "aten":  # With the shapes that the tensors have now.
            self.calls.append(tree_map_only(Tensor, Tensor.detach, (func, args, kwargs, result)))
        return result

    def replay(self):
        with torch.no_grad(), torch._C.DisableTorchFunction():
            for func, args, kwargs, result in self.calls:
                again = tensors_in(func(*args, **kwargs))
                for old, new in zip(tensors_in(result), again, strict=False):
                    old.data.copy_(new)


@contextmanager
def capturing(graph, **_):
    """As `torch.cuda.graph` with `capture_error_mode="thread_local"`."""
    Context.capturing_thread = threading.current_thread()
    try:
        with torch.random.fork_rng(devices=[]), graph:
            yield
    finally:
        Context.capturing_thread = None
        with torch._C.DisableTorchFunction():
            for tensor, before in reversed(graph.overwritten):
                tensor.data.copy_(before)
        graph.overwritten.clear()
