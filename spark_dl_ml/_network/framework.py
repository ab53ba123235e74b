"""What a framework must provide to hold a network and score with it. Training is `_train`'s."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, Protocol

import numpy as np

from spark_dl_ml._data.columns import Inputs, Shape
from spark_dl_ml._dependencies import ALWAYS, check_installed
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._network.heads import Link
from spark_dl_ml._network.pickling import Pickler, Unpickler
from spark_dl_ml._storage.lazy_files import Files

_LOADERS = {
    "torch": "_torch.framework",
    "lightning": "_torch.framework",  # Only its training differs.
    "keras": "_keras.loading",
}

Predict = Callable[[Inputs], dict[str, np.ndarray]]

OwnCode = Literal["none", "hooks", "all"]
"""What runs of a network's own code for predicting: its hooks, or also its `predict_step`."""


@dataclass(frozen=True, eq=False)
class PackedNetwork:
    framework: str
    files: Files = field(repr=False)
    float_type: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        return load_framework(self.framework).class_names(self.files)


@dataclass(frozen=True)
class DeclaredInput:
    """What a network says of one of its inputs, if anything."""

    shape: Shape | None = None
    dtype: str | None = None
    name: str | None = None
    open_axes: tuple[int, ...] = (0,)
    """The axes of a batch that may have any length."""


class Accelerator(Protocol):
    """A device with memory of its own."""

    def free_bytes(self) -> int: ...

    def put(self, array: np.ndarray) -> Any:
        """Copy an array to the device. Any thread may call this."""


class Device(Protocol):
    """A framework's hold on the CPU and the GPUs. A module with these functions will do."""

    def gpu_count(self) -> int: ...

    def claim(self, gpu: int | None, cores: int | None) -> None:
        """Use this GPU and so many threads from now on. Without `cores`, the threads stay."""

    def release(self) -> None:
        """Give back the GPU memory of networks that are gone."""

    def warn_if_gpu_memory_is_taken(self) -> None:
        """Warn a driver that holds all memory of the GPUs which its tasks are to use."""

    def accelerator(self, gpu: int) -> Accelerator | None:
        """Return what copies arrays to a GPU, unless the framework does all that by itself."""

    def has_bfloat16(self) -> bool:
        """Whether the GPU that this process has claimed computes in bfloat16."""

    def multiplying(self, precision: str) -> AbstractContextManager[None]:
        """Let a GPU multiply in TensorFloat-32 for a block, if that is the precision."""

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Seed the framework's random numbers for a block, and put them back afterwards."""

    def is_out_of_memory(self, error: Exception) -> bool: ...

    def explain(self, error: Exception) -> str | None:
        """Give the cause and the remedy of an error that only a GPU gives. Else None."""


class Framework(ABC):
    """Stateless, so that there is one for each process. `load_framework` returns it."""

    name: str
    variant: str | None = None
    """Keras's backend, which a worker needs to load the same framework."""
    packages: tuple[str, ...]
    """The packages that executors must have."""
    device: Device
    initializes_once = False
    """Whether a process is tied for good to the first devices and peers that it uses."""
    takes_strings = False
    precisions: tuple[str, ...] = ("fp32", "tf32", "bf16", "fp16")
    pickler: type[Pickler] = Pickler
    unpickler: type[Unpickler] = Unpickler

    @property
    def engine(self) -> str:
        """The package that computes, and so needs a CUDA build."""
        return self.variant or self.name

    # Holding a network

    @abstractmethod
    def is_network(self, candidate: object) -> bool: ...

    def adopt(self, model: Any) -> Any:
        """Take a network out of a wrapper, such as an exported program. All else stays as is."""
        return model

    def building(self, seed: int) -> AbstractContextManager[None]:
        """Return the block in which the driver builds or tries a network, with this seed."""
        return self.device.seeded(seed)

    @abstractmethod
    def copy(self, network: Any) -> Any:
        """Make an independent copy of the network on the CPU."""

    @abstractmethod
    def pack(self, network: Any | None, extras: dict[str, Any]) -> Files:
        """Serialize a network, and `extras`: other objects of the user's, which may refer to it."""

    @abstractmethod
    def unpack(self, files: Files) -> tuple[Any | None, dict[str, Any]]: ...

    def class_names(self, files: Files) -> tuple[str, ...]:
        """Return the names that a packed network's own config gives its classes, if any."""
        return ()

    @abstractmethod
    def restore(self, network: Any, files: Files) -> None:
        """Load the packed weights into another network, running none of the packed code."""

    # What a network says of itself

    @abstractmethod
    def input_counts(self, network: Any) -> range:
        """Return the numbers of inputs that the network can be called with."""

    def declared_inputs(self, network: Any, count: int) -> list[DeclaredInput]:
        return [DeclaredInput()] * count

    def parameter_names(self, network: Any) -> list[str]:
        """Name the parameters that take the network's inputs by position, if it has such."""
        return []

    def takes_by_name(self, network: Any, names: Sequence[str]) -> bool:
        """Whether columns of these names are to be the network's keyword arguments."""
        return False

    def declared_rows(self, network: Any) -> int | None:
        """Return the one batch size that the network takes, if it declares one."""
        return None

    @abstractmethod
    def float_type(self, network: Any) -> str: ...

    @abstractmethod
    def unused_methods(self, network: Any) -> list[str]:
        """Name the network's own methods for predicting that `transform` will never call."""

    # Scoring

    def as_scored(self, network: Any, own_code: OwnCode) -> Any:
        """Return what `probe` and `predictor` must get for this code to run."""
        return network

    @abstractmethod
    def probe(self, network: Any, inputs: Inputs) -> dict[str, tuple[Shape, Link | None]]:
        """Run a sample batch. Return each output's whole shape, and its link if that is evident."""

    @abstractmethod
    def load(self, files: Files, gpu: int | None) -> Any:
        """Load the packed network onto a device that has been claimed."""

    @abstractmethod
    def predictor(self, network: Any, precision: str) -> Predict:
        """Make the function that scores a batch. This may change the network."""

    @abstractmethod
    def step_predictor(self, network: Any, precision: str, step: Any) -> Callable[[Inputs], Any]:
        """Make the function that calls `predictStep`. Tensors come back as NumPy arrays."""

    @abstractmethod
    def cut_at(self, network: Any, name: str) -> Any:
        """Return a network whose output is this layer's. This may change the one given."""

    @abstractmethod
    def export_onnx(self, network: Any, inputs: Inputs, path: str) -> None:
        """Write ONNX. Inputs are named by keyword or `input_0`, and outputs `output_<key>`."""


@cache
def load_framework(name: str, variant: str | None = None) -> Framework:
    if find_spec(name) is None:
        raise ConfigError(f"{name} is not installed. Install spark_dl_ml with its [{name}] extra.")
    check_installed(*ALWAYS, name, *(("safetensors", "torchmetrics") if name == "torch" else ()))
    return import_module(f"spark_dl_ml.{_LOADERS[name]}").load(variant)


def check_precision(precision: str, float_type: str) -> None:
    converts = float_type == "float32" or (float_type != "float64" and precision != "int8")
    if precision != "fp32" and not converts:
        raise ConfigError(
            f"precision is {precision!r}, which is for a float32 network, but this one is "
            f"{float_type}. Convert the network, or set precision to 'fp32'."
        )
