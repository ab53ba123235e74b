"""Estimates the multiply-adds of a model's layers."""

import math
from typing import Any

import keras

from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._keras import internals


def multiply_adds(network: keras.Model, inputs: Inputs) -> list[int]:
    """Take each weight matrix once for each position of the input that its layer was built for."""
    first: Any = next(iter(keras.tree.flatten(inputs)), None)
    rows, length = (*getattr(first, "shape", ()), 1, 1)[:2]
    counts = []
    for layer in internals.all_layers(network):
        if len(internals.all_layers(layer)) > 1 or isinstance(layer, keras.layers.Embedding):
            continue
        shape = (layer.get_build_config() or {}).get("input_shape") or ()
        axes = [size or length for size in shape[1:-1] if isinstance(size, int | None)]
        matrices = [math.prod(each.shape) for each in layer.weights if len(each.shape) > 1]
        counts += [rows * math.prod(axes) * size for size in matrices]
    return counts
