"""Stands in for CUDA graphs on a CPU, with their rules.

A capture changes no tensor, and may read no value. A replay repeats the captured operators on the
same memory with the same constants, and runs none of the Python that called them.
"""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from spark_dl_ml import Callback
from spark_dl_ml._torch import graphs

_READS = {"aten::_local_scalar_dense", "aten::nonzero"}


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name() in _READS:
            raise RuntimeError("operation not permitted when stream is capturing")
        kwargs = kwargs or {}
        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
        for each in func._schema.arguments:
            if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_"):
                written = _tensors((named | kwargs).get(each.name))
                self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = func(*args, **kwargs)
        if func.namespace == "aten" and not func.is_view:
            self.calls.append((func, args, kwargs, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(_tensors(result), _tensors(func(*args, **kwargs)), strict=False):
                old.data.copy_(new)


def _tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def _capture(work):
    recorder = _Recorder()
    try:
        with torch.random.fork_rng(devices=[]), recorder:
            return recorder.replay, work()
    finally:
        for tensor, before in reversed(recorder.overwritten):
            tensor.data.copy_(before)


class RecordedGraphs(Callback):
    """Puts the stand-in into a worker for one fit."""

    def onTrainBegin(self, state):
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr(graphs, "capture", _capture)
        self.patch.setattr(graphs, "aside", nullcontext)

    def __del__(self):
        if hasattr(self, "patch"):
            self.patch.undo()
