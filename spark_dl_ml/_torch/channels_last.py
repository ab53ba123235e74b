"""Runs convolutions with their channels last in memory, which cuDNN and oneDNN prefer.

Code that calls `view` on what they return fails on that layout, and so keeps the usual one.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from spark_dl_ml._data.columns import map_inputs


def convolutions(network: nn.Module) -> list[nn.Conv2d]:
    return [each for each in network.modules() if type(each) is nn.Conv2d]


def scoring(network: nn.Module, predict: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap the network's `predict`, and lay out its weights."""
    layers = convolutions(network)

    def call(inputs: Any) -> Any:
        if layers:
            _lay_out(layers, torch.channels_last)  # Not before, as a trial batch has no way back.
            try:
                return predict(map_inputs(_copy, inputs))  # It may overwrite them, and then fail.
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                _lay_out(layers, torch.contiguous_format)
                layers.clear()
        return predict(inputs)

    return call


@contextmanager
def training(layers: list[nn.Conv2d]) -> Iterator[None]:
    """Lay out the layers' inputs for a block. Optimizers and callbacks may `view` the weights."""
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(_lay_out_inputs))
        yield


def _lay_out_inputs(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs)


def _lay_out(layers: list[nn.Conv2d], layout: torch.memory_format) -> None:
    for layer in (each for each in layers if not each.weight.is_contiguous(memory_format=layout)):
        layer.weight.data = layer.weight.data.contiguous(memory_format=layout)


def _copy(values: Any) -> Any:
    return values.clone() if isinstance(values, torch.Tensor) else values.copy()
