"""Finds a network's blocks: the entries of its outermost containers."""

from collections.abc import Iterator

from torch import nn


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def stacks(module: nn.Module) -> Iterator[nn.ModuleList | nn.Sequential]:
    """Yield the outermost containers with several layers."""
    if isinstance(module, nn.ModuleList | nn.Sequential) and sum(map(has_weights, module)) > 1:
        yield module
    else:
        for child in module.children():
            yield from stacks(child)


def blocks(stack: nn.Module) -> Iterator[nn.Module]:
    """Yield a container's entries that have weights and are called."""
    for entry in filter(has_weights, stack.children()):
        if isinstance(entry, nn.ModuleList | nn.ModuleDict):
            yield from blocks(entry)
        elif type(entry).forward is not nn.Module.forward:
            yield entry
