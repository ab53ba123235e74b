"""Estimates the multiply-adds of a module's layers."""

from contextlib import ExitStack, suppress
from typing import Any

from torch import nn

from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._torch import forward


def multiply_adds(network: nn.Module, inputs: Inputs) -> list[int]:
    """Take each weight matrix once for each position that its layer puts out, or else each row."""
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
