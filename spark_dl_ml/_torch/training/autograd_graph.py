"""Follows the autograd graph back from some tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from spark_dl_ml._torch import internals


def nodes(nest: Any) -> set[Any]:
    """Find what a backward pass from the tensors in `nest` would run."""
    waiting = [each.grad_fn for each in internals.tree_leaves(nest) if isinstance(each, Tensor)]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in getattr(node, "next_functions", ())]
    return seen - {None}


def leaves(nest: Any) -> set[Tensor]:
    """Find the tensors that such a pass would give a gradient."""
    return {node.variable for node in nodes(nest) if hasattr(node, "variable")}


@contextmanager
def only_the_graph() -> Iterator[None]:
    """Record the graph of a block, without the tensors that a backward pass would need."""
    forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
    with torch.enable_grad(), forgetting:
        yield
