"""What a framework must provide to train a network, beyond what scoring needs."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._network.framework import Framework, load_framework
from spark_dl_ml._network.heads import Head
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.objectives import Objective
from spark_dl_ml._train.trainer import Trainer, TrainSetup
from spark_dl_ml._worker.rank import Rank

_MODULES = {
    "torch": "_torch.training.framework",
    "lightning": "_torch.lightning.framework",
    "keras": "_keras.training.framework",
}


@dataclass(frozen=True)
class DryRunReport:
    """What a framework's dry run on the driver has shown."""

    directions: dict[str, bool | None]
    """The names that `Trainer.train` will report, and whether greater is better, if they say."""
    warnings: list[str]
    """Warnings of what the user passed and training will not use."""
    traits: Any = None


class TrainingFramework(Framework):
    owns_loop = False
    """Whether a library runs the loop. That needs a new process, and rows for every rank."""

    # On the driver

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

    def spilling(self) -> AbstractContextManager[None]:
        """Keep the weights that a block makes on disk, if the framework can."""
        return nullcontext()

    def widen(self, network: Any) -> None:
        """Convert our own copy of a network to float32, if it would train in half precision."""
        return None

    @abstractmethod
    def dry_run(self, network: Any, setup: TrainSetup, batch: Batch) -> DryRunReport:
        """Try the loss, metrics and optimizer, and leave the network as it is."""

    @abstractmethod
    def multiply_adds(self, network: Any, inputs: Inputs) -> list[int]:
        """Estimate the arithmetic of each layer that multiplies by weights, for this batch."""

    def completed(self, trained: Files, initial: Callable[[], Files]) -> Files:
        """Add to the ranks' result what they have left out because it has not changed."""
        return trained

    # On a rank

    @abstractmethod
    def join(
        self, rank: Rank, gpu: int | None
    ) -> AbstractContextManager[Callable[[Files, TrainSetup], Trainer]]:
        """Take this rank's device and connect to the others. Yields what makes the `Trainer`."""

    @abstractmethod
    def write_state(self, state: Any, stream: Any) -> None: ...

    @abstractmethod
    def read_state(self, stream: Any) -> Any: ...

    # For the identity of a checkpoint

    @abstractmethod
    def outline(self, network: Any) -> list[str]:
        """List the network's layers and their sizes, in words that are the same in any process."""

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


@cache
def load_training(name: str, variant: str | None = None) -> TrainingFramework:
    load_framework(name, variant)  # It checks the installation, and chooses Keras's backend.
    return import_module(f"spark_dl_ml.{_MODULES[name]}").FRAMEWORK
