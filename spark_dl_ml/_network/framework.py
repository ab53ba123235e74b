"""What a deep learning framework must provide. All else is shared."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._data.columns import Inputs, Shape
from spark_dl_ml._dependencies import ALWAYS, check_installed
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._network.heads import Head, Link
from spark_dl_ml._network.pickling import Pickler, Unpickler
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.objectives import Objective
from spark_dl_ml._train.shard import Accelerator
from spark_dl_ml._train.trainer import Trainer, TrainSetup
from spark_dl_ml._worker.rank import Rank

_LOADERS = {
    "torch": "_torch.framework",
    "lightning": "_torch.lightning.framework",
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


@dataclass(frozen=True)
class DryRunReport:
    """What a framework's dry run on the driver has shown."""

    directions: dict[str, bool | None]
    """The names that `Trainer.train` will report, and whether greater is better, if they say."""
    warnings: list[str]
    """Warnings of what the user passed and training will not use."""
    traits: Any = None


class Framework(ABC):
    name: str
    variant: str | None = None
    """Keras's backend, which a worker needs to load the same framework."""
    packages: tuple[str, ...]
    """The packages that executors must have."""
    initializes_once = False
    """Whether a process is tied for good to the first devices and peers that it uses."""
    takes_strings = False
    owns_loop = False
    """Whether its trainer runs a loop of another's, which needs a row and a process of its own."""
    precisions: tuple[str, ...] = ("fp32", "tf32", "bf16", "fp16")
    pickler: type[Pickler] = Pickler
    unpickler: type[Unpickler] = Unpickler

    @property
    def engine(self) -> str:
        """The package that computes, and so needs a CUDA build."""
        return self.variant or self.name

    # Networks

    @abstractmethod
    def is_network(self, candidate: object) -> bool: ...

    def adopt(self, model: Any) -> Any:
        """Take a network out of a wrapper, such as an exported program. All else stays as is."""
        return model

    def declared_rows(self, network: Any) -> int | None:
        """Return the one batch size that the network takes, if it declares one."""
        return None

    @abstractmethod
    def unused_methods(self, network: Any, trains: bool) -> list[str]:
        """Name the network's own methods that `fit`, or else `transform`, will never call."""

    @abstractmethod
    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Seed the framework's random numbers for a block, and put them back afterwards."""

    def spilling(self) -> AbstractContextManager[None]:
        """Keep the weights that a block makes on disk, if the framework can."""
        return nullcontext()

    @abstractmethod
    def copy(self, network: Any) -> Any:
        """Make an independent copy of the network on the CPU."""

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

    @abstractmethod
    def float_type(self, network: Any) -> str: ...

    def widen(self, network: Any) -> None:
        """Convert our own copy of a network to float32, if it would train in half precision."""
        return None

    @abstractmethod
    def outline(self, network: Any) -> list[str]:
        """List the network's layers and their sizes, in words that are the same in any process."""

    @abstractmethod
    def multiply_adds(self, network: Any, inputs: Inputs) -> list[int]:
        """Estimate the arithmetic of each layer that multiplies by weights, for this batch."""

    @abstractmethod
    def settings_of(self, value: object) -> Any:
        """Return what defines one of this framework's objects, for a fingerprint. Else None."""

    @abstractmethod
    def learning_rates(self, value: object) -> list[Any]:
        """Return an optimizer's learning rates, and none for any other object."""

    def network_settings(self, network: Any, inputs: Inputs) -> Any:
        """As `settings_of`, but without the state that a call with these inputs changes."""
        return self.settings_of(network)

    @abstractmethod
    def trainable_weights(self, network: Any) -> Iterator[np.ndarray]:
        """Yield the values that `network_settings` leaves out, one tensor at a time."""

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

    # Predicting

    @abstractmethod
    def gpu_count(self) -> int: ...

    @abstractmethod
    def has_bfloat16(self) -> bool:
        """Whether the GPU that this process has claimed computes in it."""

    @abstractmethod
    def accelerator(self, gpu: int) -> Accelerator | None:
        """Return what copies arrays to a GPU, unless the framework does all that by itself."""

    @abstractmethod
    def multiplying(self, precision: str) -> AbstractContextManager[None]:
        """Let a GPU multiply in TensorFloat-32 for a block, if that is the precision."""

    def warn_of_hoarding(self) -> None:
        """Warn a driver that holds all memory of the GPUs which its tasks are to use."""
        return None

    def as_scored(self, network: Any, own_code: OwnCode) -> Any:
        """Return what `probe` and `predictor` must get for this code to run."""
        return network

    @abstractmethod
    def probe(self, network: Any, inputs: Inputs) -> dict[str, tuple[Shape, Link | None]]:
        """Run a sample batch. Return each output's whole shape, and its link if that is evident."""

    @abstractmethod
    def claim(self, gpu: int | None, cores: int | None) -> None:
        """Use this GPU and so many threads from now on. Without `cores`, the threads stay."""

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

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool: ...

    @abstractmethod
    def explain(self, error: Exception) -> str | None:
        """Give the cause and the remedy of an error that only a GPU gives. Else None."""

    # Training

    @abstractmethod
    def prepare(self, config: TrainConfig, model: Any) -> TrainConfig:
        """Check what needs no network, and cut the config's ties to the `model` Param's objects."""

    def may_compute_loss(self, config: TrainConfig, model: Any) -> bool:
        """Whether the step or the `model` Param may have a loss of its own, and need no label."""
        return config.step is not None

    def takes_whole_batch(self, network: Any, config: TrainConfig) -> bool:
        """Whether a step of the user's gets the batch, so that the network need not take it."""
        return config.step is not None

    @abstractmethod
    def objective_of(self, loss: Any) -> Objective:
        """Describe a loss, as far as is known before there is a network."""

    @abstractmethod
    def objectives(
        self, network: Any, config: TrainConfig, heads: Sequence[Head], inputs: Inputs
    ) -> list[Objective]:
        """Describe the loss of each of the labels' `heads`. `inputs` are a sample batch."""

    @abstractmethod
    def dry_run(self, network: Any, setup: TrainSetup, batch: Batch) -> DryRunReport:
        """Try the loss, metrics and optimizer, and leave the network as it is."""

    @abstractmethod
    def join(
        self, rank: Rank, gpu: int | None
    ) -> AbstractContextManager[Callable[[Files, TrainSetup], Trainer]]:
        """Take this rank's device and connect to the others. Yields what makes the `Trainer`."""

    @abstractmethod
    def write_state(self, state: Any, stream: Any) -> None: ...

    @abstractmethod
    def read_state(self, stream: Any) -> Any: ...

    @abstractmethod
    def release(self) -> None:
        """Give back the device memory of trainers that are gone."""


@cache
def load_framework(name: str, variant: str | None = None) -> Framework:
    if find_spec(name) is None:
        raise ConfigError(f"{name} is not installed. Install spark_dl_ml with its [{name}] extra.")
    check_installed(*ALWAYS, name, *(("safetensors", "torchmetrics") if name == "torch" else ()))
    return import_module(f"spark_dl_ml.{_LOADERS[name]}").load(variant)
