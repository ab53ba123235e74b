"""The few things in which Keras's backends differ when they train."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import keras
import numpy as np

from spark_dl_ml._keras.backend import backend
from spark_dl_ml._worker.rank import Rank


@dataclass(frozen=True)
class Peers:
    """The ranks of one fit and their all-reduce. All must make the same calls in one order."""

    rank: int = 0
    world: int = 1
    sum: Callable[[Any], Any] = lambda tensor: tensor
    """The backend's own all-reduce. It may overwrite its argument."""
    seconds: Callable[[], float] = lambda: 0.0
    """Returns the time spent in `sum` so far."""
    gpu: int | None = None

    def total(self, values: Any) -> np.ndarray:
        """Sum NumPy values over the ranks, outside any traced function."""
        values = np.array(values, dtype=np.float64)
        if self.world == 1 or not values.size:
            return values
        tensor = keras.ops.convert_to_tensor(values, dtype="float64")
        return np.asarray(keras.ops.convert_to_numpy(self.sum(tensor)))


class TrainingBackend(ABC):
    @abstractmethod
    def dense(self, gradient: Any) -> Any: ...

    @abstractmethod
    def is_tracing(self) -> bool:
        """Whether tensors have no values yet."""

    @abstractmethod
    def connect(self, rank: Rank, gpu: int | None) -> AbstractContextManager[Peers]: ...

    def reseed(self, seed: int) -> None:
        """Seed a backend on which Keras's dropout ignores its own random state."""
        return None

    def random_state(self) -> Any:
        """Return the state of what `reseed` seeds."""
        return None

    def set_random_state(self, saved: Any) -> None:
        return None

    def with_xla(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Compile a training step with XLA, if the backend has it. See `uses_xla` on the result."""
        return backend().callable(step, eager=False, learns=True)

    def for_each(self, step: Callable[[list[Any]], Any], stacks: list[Any]) -> Any:
        """Calls `step` in order on the slices of `stacks`, and stacks its float32 results."""
        raise NotImplementedError("Only TensorFlow runs several steps in one call.")


@cache
def training_backend() -> TrainingBackend:
    return import_module(f"{__package__}.on_{keras.backend.backend()}").BACKEND
