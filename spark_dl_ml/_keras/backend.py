"""The little in which Keras's backends differ for us."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import keras
import numpy as np

from spark_dl_ml._loader.shard import Accelerator
from spark_dl_ml._network.links import Activations
from spark_dl_ml._worker.rank import Rank


@dataclass(frozen=True)
class Peers:
    """The ranks of one fit. All of them must make the same calls in the same order."""

    rank: int = 0
    world: int = 1
    sum: Callable[[Any], Any] = lambda tensor: tensor
    """The backend's own all-reduce. It may overwrite its argument."""
    seconds: Callable[[], float] = lambda: 0.0
    """Spent in `sum` so far."""
    gpu: int | None = None

    def total(self, values: Any) -> np.ndarray:
        """`sum` for NumPy values, outside any traced function."""
        values = np.array(values, dtype=np.float64)
        if self.world == 1 or not values.size:
            return values
        tensor = keras.ops.convert_to_tensor(values, dtype="float64")
        return np.asarray(keras.ops.convert_to_numpy(self.sum(tensor)))


class XlaRefusal(Exception):
    pass


class Backend(ABC):
    needs_own_process: bool
    takes_strings: bool
    traces: bool
    """Whether `callable` makes graphs, in which `for_each` runs without Python."""
    recovers_logits: bool
    """Whether Keras's cross-entropies go back from a last activation to its logits."""

    @abstractmethod
    def gpu_count(self) -> int: ...

    @abstractmethod
    def claim(self, gpu: int | None, cores: int | None) -> None:
        """As `Framework.claim`. The driver leaves `cores` open."""

    @abstractmethod
    def device_name(self, gpu: int | None) -> str:
        """For `keras.device`, once the GPU is claimed."""

    @abstractmethod
    def device_of(self, variable: keras.Variable) -> str: ...

    @abstractmethod
    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """For code that draws from the backend itself. Keras's layers draw from Python's."""

    @abstractmethod
    def callable(self, function: Callable[..., Any], *, eager: bool, learns: bool) -> Any:
        """`function` at its fastest, to be called with nests of arrays and tensors, and flags."""

    @abstractmethod
    def recording_activations(self) -> AbstractContextManager[Activations]:
        """Notes the results of the sigmoids and softmaxes that run eagerly in a block."""

    def reseed(self, seed: int) -> None:
        """For a backend on which Keras's dropout ignores its own random state."""
        return None

    def random_state(self) -> Any:
        """Of what `reseed` seeds."""
        return None

    def set_random_state(self, saved: Any) -> None:
        return None

    def with_xla(self, function: Callable[..., Any]) -> Callable[..., Any] | None:
        """As `callable`. A call raises `XlaRefusal`, having done nothing, if XLA cannot run it."""
        return None

    def for_each(self, step: Callable[[list[Any]], Any], stacks: list[Any]) -> Any:
        """Calls `step` in order on the slices of `stacks`, and stacks its float32 results."""
        raise NotImplementedError("Only a backend that traces has this.")

    def accelerator(self, gpu: int) -> Accelerator | None:
        return None

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool: ...

    def explain(self, error: Exception) -> str | None:
        return None

    def hoards_gpu_memory(self) -> bool:
        return False

    def reduce_on_cpu(self, value: object) -> Any:
        """How to pickle a tensor that would otherwise need its GPU to load. Else None."""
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
    """For the driver, which takes no GPU."""
    backend().claim(None, cores=None)
    return keras.device(backend().device_name(None))


def on_device_of(network: keras.Layer) -> AbstractContextManager[None]:
    """Puts what is computed where the network's variables are."""
    variables = network.variables
    return keras.device(backend().device_of(variables[0])) if variables else on_cpu()
