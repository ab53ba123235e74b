"""Scores convolutions on the CPU with their channels last in memory, which oneDNN prefers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from spark_dl_ml._data.columns import map_inputs


def where_it_works(network: nn.Module, predict: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap the network's `predict`. Code that calls `view` on the result gets the old layout."""
    layers = [each for each in network.modules() if type(each) is nn.Conv2d]
    if not layers or layers[0].weight.device.type != "cpu":
        return predict

    def call(inputs: Any) -> Any:
        if layers:
            _lay_out(layers, torch.channels_last)  # Not before, as a trial batch has no way back.
            try:
                return predict(map_inputs(np.copy, inputs))  # It may overwrite them, and then fail.
            except RuntimeError:
                _lay_out(layers, torch.contiguous_format)
                layers.clear()
        return predict(inputs)

    return call


def _lay_out(layers: list[nn.Conv2d], layout: torch.memory_format) -> None:
    for layer in (each for each in layers if not each.weight.is_contiguous(memory_format=layout)):
        layer.weight.data = layer.weight.data.contiguous(memory_format=layout)
