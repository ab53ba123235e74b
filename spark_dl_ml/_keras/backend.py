"""The interface for the few things in which Keras's backends differ."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import keras
import numpy as np

from spark_dl_ml._network.heads import Activations
from spark_dl_ml._train.shard import Accelerator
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


class XlaRefusal(Exception):
    pass


class Backend(ABC):
    initializes_once: bool
    takes_strings: bool
    traces: bool
    """Whether `callable` makes graphs, in which `for_each` runs without Python."""
    recovers_logits: bool
    """Whether Keras's cross-entropies go back from a last activation to its logits."""

    @abstractmethod
    def gpu_count(self) -> int: ...

    @abstractmethod
    def claim(self, gpu: int | None, cores: int | None) -> None:
        """Take a device, as `Framework.claim` does. The driver leaves `cores` open."""

    @abstractmethod
    def device_name(self, gpu: int | None) -> str:
        """Name a claimed GPU, or the CPU, for `keras.device`."""

    @abstractmethod
    def device_of(self, variable: keras.Variable) -> str: ...

    @abstractmethod
    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Seed the backend's own random numbers for a block. Keras's layers draw from Python's."""

    @abstractmethod
    def callable(self, function: Callable[..., Any], *, eager: bool, learns: bool) -> Any:
        """Compile `function`, to be called with nests of arrays and tensors, and flags."""

    @abstractmethod
    def recording_activations(self) -> AbstractContextManager[Activations]:
        """Notes the results of the sigmoids and softmaxes that run eagerly in a block."""

    def reseed(self, seed: int) -> None:
        """Seed a backend on which Keras's dropout ignores its own random state."""
        return None

    def random_state(self) -> Any:
        """Return the state of what `reseed` seeds."""
        return None

    def set_random_state(self, saved: Any) -> None:
        return None

    def with_xla(self, function: Callable[..., Any]) -> Callable[..., Any] | None:
        """Compile with XLA. A call that XLA cannot run does nothing, and raises `XlaRefusal`."""
        return None

    def for_each(self, step: Callable[[list[Any]], Any], stacks: list[Any]) -> Any:
        """Calls `step` in order on the slices of `stacks`, and stacks its float32 results."""
        raise NotImplementedError("Only a backend that traces has this.")

    @abstractmethod
    def has_bfloat16(self) -> bool: ...

    def multiplying(self, precision: str) -> AbstractContextManager[None]:
        return nullcontext()  # TensorFlow takes TensorFloat-32 by itself.

    def accelerator(self, gpu: int) -> Accelerator | None:
        return None

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool: ...

    def explain(self, error: Exception) -> str | None:
        return None

    def watch_ids(self, network: keras.Model) -> Callable[[], None]:
        """Return what raises if an id was beyond an embedding, unless the lookup itself does."""
        return lambda: None

    def warn_of_hoarding(self) -> None:
        return None

    def reduce_on_cpu(self, value: object) -> Any:
        """Say how to pickle a tensor that would otherwise need its GPU to load. Else None."""
        return None

    @abstractmethod
    def dense(self, gradient: Any) -> Any: ...

    @abstractmethod
    def is_tracing(self) -> bool:
        """Whether tensors have no values yet."""

    @abstractmethod
    def connect(self, rank: Rank, gpu: int | None) -> AbstractContextManager[Peers]: ...

    @abstractmethod
    def release(self) -> None: ...


@cache
def backend() -> Backend:
    return import_module(f"spark_dl_ml._keras.on_{keras.backend.backend()}").BACKEND


def on_cpu() -> AbstractContextManager[None]:
    """Keep a block on the CPU, as the driver takes no GPU."""
    backend().claim(None, cores=None)
    return keras.device(backend().device_name(None))


def on_device_of(network: keras.Layer) -> AbstractContextManager[None]:
    """Puts what is computed where the network's variables are."""
    variables = network.variables
    return keras.device(backend().device_of(variables[0])) if variables else on_cpu()
