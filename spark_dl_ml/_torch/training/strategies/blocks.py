"""Finds a network's blocks: the entries of its outermost containers."""

from collections.abc import Callable, Iterator
from typing import Any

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


def entries(stack: nn.Module) -> Iterator[nn.Module]:
    """Yield a container's entries that can be called, also from the lists within it."""
    for entry in stack.children():
        if isinstance(entry, nn.ModuleList | nn.ModuleDict):
            yield from entries(entry)
        elif type(entry).forward is not nn.Module.forward:
            yield entry


def blocks(stack: nn.Module) -> Iterator[nn.Module]:
    return filter(has_weights, entries(stack))


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> Callable[[], None]:
    """Give one module another `forward`, and return the function that undoes it."""
    own, vars(module)["forward"] = vars(module).get("forward"), forward

    def undo() -> None:
        del vars(module)["forward"]
        vars(module).update({"forward": own} if own else {})

    return undo
