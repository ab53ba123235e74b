"""Calls a Keras model on PyTorch."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import torch

from spark_dl_ml._keras.backend import Backend
from spark_dl_ml._torch import forward, packing, process


class OnTorch(Backend):
    device = process

    reduce_on_cpu = staticmethod(packing.reduce_on_cpu)
    recording_activations = staticmethod(forward.recording)

    def device_name(self, gpu: int | None) -> str:
        # Weights that Keras puts on "cpu:0" are copies, which get no gradient.
        return "cpu" if gpu is None else f"gpu:{gpu}"

    def device_of(self, variable: keras.Variable) -> str:
        device = variable.value.device
        return self.device_name(device.index if device.type == "cuda" else None)

    def callable(self, function: Callable[..., Any], *, eager: bool, learns: bool) -> Any:
        def to_tensor(value: Any) -> Any:
            return keras.ops.convert_to_tensor(value) if isinstance(value, np.ndarray) else value

        @torch.set_grad_enabled(learns)
        def call(*arguments: Any) -> Any:
            return function(*keras.tree.map_structure(to_tensor, arguments))

        return call


BACKEND = OnTorch()
