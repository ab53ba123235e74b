"""Keras on PyTorch: eager steps, and the same process group as TorchEstimator's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import torch

from spark_dl_ml._keras.backend import Backend, Peers
from spark_dl_ml._torch import forward, packing, process
from spark_dl_ml._torch.training import group, state, transfer
from spark_dl_ml._worker.rank import Rank


class OnTorch(Backend):
    initializes_once = False
    takes_strings = False
    traces = False
    recovers_logits = False

    gpu_count = staticmethod(torch.cuda.device_count)
    claim = staticmethod(process.claim)
    seeded = staticmethod(process.seeded)
    has_bfloat16 = staticmethod(process.has_bfloat16)
    multiplying = staticmethod(process.multiplying)
    accelerator = staticmethod(transfer.accelerator)
    is_out_of_memory = staticmethod(process.is_out_of_memory)
    explain = staticmethod(process.explain)
    reduce_on_cpu = staticmethod(packing.reduce_on_cpu)
    recording_activations = staticmethod(forward.recording)
    release = staticmethod(process.release)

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

    def reseed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def random_state(self) -> Any:
        states = state.save_random(keras.ops.zeros(()).device)
        return {name: each.numpy() for name, each in states.items()}  # TensorFlow may read it.

    def set_random_state(self, saved: Any) -> None:
        if saved:
            states = {name: torch.tensor(each) for name, each in saved.items()}
            state.restore_random(states, keras.ops.zeros(()).device)

    def dense(self, gradient: Any) -> Any:
        return gradient.to_dense()

    def is_tracing(self) -> bool:
        return False

    @contextmanager
    def connect(self, rank: Rank, gpu: int | None) -> Iterator[Peers]:
        with group.connect(rank, gpu) as ranks, keras.device(self.device_name(gpu)):
            yield Peers(ranks.rank, ranks.world, ranks.sum, ranks.stopwatch.read, gpu)


BACKEND = OnTorch()
