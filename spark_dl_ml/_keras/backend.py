"""The few things in which Keras's backends differ when they call a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import keras

from spark_dl_ml._network.framework import Device
from spark_dl_ml._network.heads import Activations

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


class Backend(ABC):
    device: Device

    @abstractmethod
    def device_name(self, gpu: int | None) -> str:
        """Name a claimed GPU, or the CPU, for `keras.device`."""

    @abstractmethod
    def device_of(self, variable: keras.Variable) -> str: ...

    @abstractmethod
    def callable(self, function: Callable[..., Any], *, eager: bool, learns: bool) -> Any:
        """Compile `function`, to be called with nests of arrays and tensors, and flags."""

    @abstractmethod
    def recording_activations(self) -> AbstractContextManager[Activations]:
        """Notes the results of the sigmoids and softmaxes that run eagerly in a block."""

    def watch_ids(self, network: keras.Model) -> Callable[[], None]:
        """Return a check that no id was beyond an embedding. Torch's lookup raises by itself."""
        return lambda: None

    def reduce_on_cpu(self, value: object) -> Any:
        """Say how to pickle a tensor that would otherwise need its GPU to load. Else None."""
        return None


@cache
def backend() -> Backend:
    return import_module(f"spark_dl_ml._keras.on_{keras.backend.backend()}").BACKEND


@contextmanager
def on_cpu() -> Iterator[None]:
    """Keep a block on the CPU, as the driver takes no GPU."""
    backend().device.claim(None, cores=None)
    with keras.device(backend().device_name(None)):
        yield


def on_device_of(network: keras.Layer) -> AbstractContextManager[None]:
    """Puts what is computed where the network's variables are."""
    variables = network.variables
    return keras.device(backend().device_of(variables[0])) if variables else on_cpu()
