"""Training on PyTorch: eager steps, and the same process group as TorchEstimator's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import torch

from spark_dl_ml._keras.backend import backend
from spark_dl_ml._keras.training.backend import Peers, TrainingBackend
from spark_dl_ml._torch.training import group, state
from spark_dl_ml._worker.rank import Rank


class TrainingOnTorch(TrainingBackend):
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
        with group.connect(rank, gpu) as ranks, keras.device(backend().device_name(gpu)):
            yield Peers(ranks.rank, ranks.world, ranks.sum, ranks.stopwatch.read, gpu)


BACKEND = TrainingOnTorch()
