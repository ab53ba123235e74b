"""What a network shows of itself: its blocks, its autograd graph, its code and its arithmetic."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._torch import forward, internals

_BUILTIN_MODULES = ("torch.nn.modules.", "spark_dl_ml.models")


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


def is_builtin(network: nn.Module) -> bool:
    """Whether it runs none of the user's Python, which a CUDA graph would not replay."""
    return not internals.has_hooks(network) and all(map(_is_plain, network.modules()))


def _is_plain(module: nn.Module) -> bool:
    if not type(module).__module__.startswith(_BUILTIN_MODULES) or _reads_the_device(module):
        return False
    functions = filter(callable, vars(module).values())
    return all(str(getattr(each, "__module__", "")).startswith("torch.") for each in functions)


def _reads_the_device(module: nn.Module) -> bool:
    """Whether Python needs a value from it, as for the size of a result."""
    if isinstance(module, nn.Embedding):
        return module.sparse or module.max_norm is not None or module.scale_grad_by_freq
    if internals.is_norm(module):
        return module.momentum is None
    return isinstance(module, nn.EmbeddingBag | nn.AdaptiveLogSoftmaxWithLoss)


def multiply_adds(network: nn.Module, inputs: Inputs) -> list[int]:
    """Estimate them for each weight matrix: its size times the positions that its layer outputs."""
    weights = {
        layer: matrices
        for layer in network.modules()
        if not isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        and (matrices := [each for each in layer.parameters(recurse=False) if _is_matrix(each)])
    }
    first: Any = next(iter(inputs.values() if isinstance(inputs, dict) else inputs), [0])
    positions = dict.fromkeys(weights, len(first))

    def note(layer: nn.Module, _: Any, output: Any) -> None:
        for tensor in list(forward.by_key(output).values())[:1]:
            has_channels = weights[layer][0].ndim > 2
            positions[layer] = tensor.numel() // tensor.shape[1 if has_channels else -1]

    # A scripted module takes no hooks, and one with a step of its own may not take these inputs.
    with suppress(Exception), ExitStack() as hooks:
        for layer in weights:
            hooks.enter_context(layer.register_forward_hook(note))
        forward.probe(network, inputs)
    return [positions[layer] * w.numel() for layer, matrices in weights.items() for w in matrices]


def _is_matrix(weight: nn.Parameter) -> bool:
    return not nn.parameter.is_lazy(weight) and weight.ndim > 1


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
