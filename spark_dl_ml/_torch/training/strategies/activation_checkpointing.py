"""Activation checkpointing. The modules stay where they are, under the names that they have."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import pairwise
from math import isqrt
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._torch.training.buffers import discarding_statistics
from spark_dl_ml._torch.training.inspection import blocks, has_weights, replace_forward, stacks


def plan(network: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """Choose the modules to change, each with its new `forward`."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for stack in stacks(network):
        if type(stack).forward is nn.Sequential.forward:
            forwards[stack] = partial(_in_segments, _segments(list(stack)))
        else:
            forwards |= {each: partial(_recomputed, each, each.forward) for each in blocks(stack)}
    if not forwards:
        raise ConfigError(
            "activationCheckpointing finds no blocks in model. Hold its layers in an nn.Sequential "
            "or nn.ModuleList."
        )
    return forwards


def recompute(network: nn.Module) -> Callable[[], None]:
    """Turn activation checkpointing on, and return the function that undoes it."""
    undo = ExitStack()
    for module, forward in plan(network).items():
        undo.callback(replace_forward(module, forward))
    # A Hugging Face decoder would add each token to its cache twice.
    for module in network.modules():
        config: Any = getattr(module, "config", None)
        if getattr(config, "use_cache", False):
            config.use_cache = False
            undo.callback(setattr, config, "use_cache", True)
    return undo.close


def _segments(layers: list[nn.Module]) -> list[nn.Sequential]:
    """Group n layers into about √n segments, as a single layer has nothing inside to forget.

    Each begins with one that has weights: an activation might overwrite the segment's input.
    """
    starts = [index for index, layer in enumerate(layers) if has_weights(layer)]
    are_blocks = all(next(layers[index].children(), None) for index in starts[1:-1] or starts)
    edges = [0, *starts[:: 1 if are_blocks else isqrt(len(starts))], len(layers)]
    return [nn.Sequential(*layers[start:stop]) for start, stop in pairwise(edges) if stop > start]


def _in_segments(segments: list[nn.Sequential], value: Any) -> Any:
    for segment in segments:
        value = _recomputed(segment, segment, value) if has_weights(segment) else segment(value)
    return value


def _recomputed(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(
        partial(forward, **kwargs),
        *args,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), discarding_statistics(module)),
    )
