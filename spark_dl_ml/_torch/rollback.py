"""Undoes what a trial call does to a network: its hidden state, counters and statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from spark_dl_ml._torch import internals

Snapshot = dict[nn.Module, dict[str, tuple[Any, Any]]]
"""For each buffer and plain attribute of each module: the object, and a copy of its content."""

_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}
# A larger buffer is a table, which no call changes.
_LARGEST_STATE = 1 << 22


@contextmanager
def rolled_back(network: nn.Module) -> Iterator[set[tuple[nn.Module, str]]]:
    """Undo a block's changes. Afterwards the set holds the modules and names that had changed.

    A call that makes the network's parameters, as for lazy layers, is not undone.
    """
    parameters, changed = _parameters(network), set[tuple[nn.Module, str]]()
    before = snapshot(network)
    try:
        yield changed
    finally:
        if _parameters(network) == parameters:
            for module, saved in before.items():
                changed |= {(module, name) for name in _restore(module, saved)}


def snapshot(network: nn.Module) -> Snapshot:
    return {
        module: {name: (each, _copy(each)) for name, each in members(module).items()}
        for module in network.modules()
    }


def changes(before: Snapshot) -> Iterator[tuple[nn.Module, str, Any]]:
    """Yield the members that have been set, or whose tensors have changed, with their values."""
    for module, saved in before.items():
        for name, value in members(module).items():
            old, content = saved.get(name, (saved, None))
            is_tensor = isinstance(content, torch.Tensor)
            if value is not old or (is_tensor and not torch.equal(value, content)):
                yield module, name, value


def members(module: nn.Module) -> dict[str, Any]:
    """Return a module's buffers and plain attributes."""
    is_script = isinstance(module, torch.jit.ScriptModule)
    plain = {} if is_script else {k: v for k, v in vars(module).items() if k not in _TORCHS_OWN}
    return plain | dict(internals.own_buffers(module).items())


def _parameters(network: nn.Module) -> list[tuple[int, bool]]:
    return [
        (id(each), is_lazy(each))
        for each in (*network.parameters(), *filter(is_lazy, network.buffers()))
    ]


def _copy(value: Any) -> Any:
    """Copy a value that a call may change in place. None for all else."""
    if type(value) in (list, dict):
        return value.copy()
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta
    return value.detach().clone() if is_dense and value.numel() <= _LARGEST_STATE else None


@torch.no_grad()
def _restore(module: nn.Module, saved: dict[str, tuple[Any, Any]]) -> Iterator[str]:
    now, buffers = members(module), internals.own_buffers(module)
    for name in now.keys() - saved.keys():
        delattr(module, name)
        yield name
    for name, (value, content) in saved.items():
        if name not in now or now[name] is not value:
            (buffers if name in buffers else vars(module))[name] = value
            yield name
        if isinstance(content, torch.Tensor):
            if not torch.equal(value, content):
                value.data = content
                yield name
        elif content is not None and len(content) != len(value):
            value.clear()
            (value.extend if isinstance(value, list) else value.update)(content)
            yield name
