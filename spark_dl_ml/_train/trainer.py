"""What trains a framework's network on one rank, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._errors import TrainingError
from spark_dl_ml._network.framework import Accelerator
from spark_dl_ml._network.heads import Head
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._train.config import TrainConfig

EpochRecord = dict[str, Any]
"""One epoch's entry in `history`."""

BOOKKEEPING = (
    *("epoch", "rows", "compile", "learning_rate"),
    *("seconds", "data_seconds", "compute_seconds", "communication_seconds"),
)
"""The entries of an `EpochRecord` that say nothing of how good the network is."""

STEPS_PER_SYNC = 32
"""How often the loss is read, which waits for the device and for the other ranks."""


@dataclass(frozen=True, kw_only=True)
class TrainSetup:
    """All that a `Trainer` is given beside the network."""

    config: TrainConfig
    heads: tuple[Head, ...]
    """The outputs that have a label, in the labels' order."""
    rows: int
    rows_are_known: bool
    """False before staging, when `rows` is made up."""
    validates: bool
    example: Batch
    """One of the training rows, or as many as the network must get."""
    equal_rows: bool
    """Whether all rows count the same: there are no weights, and no labels that a loss ignores."""
    preprocesses: bool = False
    label_names: tuple[str, ...] = ()
    batch_keys: tuple[str, ...] | None = None
    """The keys of the inputs, labels and weight, if a user's step gets them as a dict."""
    traits: Any = None
    """What the framework's dry run has found out about the step."""


@dataclass(frozen=True, kw_only=True)
class SavedState:
    """What `Trainer.save` gave on the ranks that wrote a checkpoint."""

    first: Any
    others: Iterator[Any]
    """The other ranks' parts. Each is read only when it is asked for."""
    own: Any
    """This rank's part, if the checkpoint is from within an epoch, and else None."""


class Trainer(ABC):
    """Trains one rank's copy of the network. All ranks make the same calls, in the same order."""

    replica: int
    """The data-parallel index. Ranks that split one replica share it, and their rows."""
    is_sharded = False
    """Whether every rank has state of its own to save, even between epochs."""
    learning_rate: float | None = None
    """The rate of the latest step."""
    running_loss: float | None = None
    """The mean loss so far in this epoch."""
    compiled_as = "off"
    """What ran the latest epoch's steps, as `history` shows it under `compile`."""
    hint: str | None = None
    """Advice for the user, who sees it once."""
    accelerator: Accelerator | None = None
    """The device to which the loader should copy batches ahead of time, if any."""

    @abstractmethod
    def communication_seconds(self) -> float:
        """Return the time spent on other ranks since training began, waiting included."""

    @abstractmethod
    def broadcast(self, value: float) -> float:
        """Return rank 0's value."""

    @abstractmethod
    def begin(self, history: list[EpochRecord], saved: SavedState | None) -> None: ...

    @abstractmethod
    def save(self, within_epoch: bool) -> Any:
        """Return this rank's part of a checkpoint. It must name no class of ours."""

    @abstractmethod
    def augment(self, inputs: Inputs, seed: int) -> Inputs:
        """Seed the framework, and call `augment`."""

    @abstractmethod
    def end_epoch(self, history: list[EpochRecord]) -> bool:
        """Run the callbacks, and return whether one on any rank wants to stop."""

    def kept_epoch(self) -> int | None:
        """Return the epoch whose weights a callback puts back at the end, if any does."""
        return None

    @abstractmethod
    def keep_weights(self) -> None:
        """Keep a copy of the current weights, for `restore_weights`."""

    @abstractmethod
    def restore_weights(self) -> None: ...

    @abstractmethod
    def end(self, history: list[EpochRecord]) -> None: ...

    @abstractmethod
    def pack(self) -> Files:
        """Serialize the trained network. This is called last. Each file comes from one rank."""


class SteppingTrainer(Trainer):
    """A trainer that `EpochLoop` calls for each epoch."""

    @abstractmethod
    def train(
        self, epoch: int, batches: Iterator[Batch], after_step: Callable[[int], None]
    ) -> dict[str, float]:
        """Train an epoch, or its rest. Returns the loss and metrics over all ranks' rows."""

    @abstractmethod
    def validate(self, batches: Iterator[Batch]) -> dict[str, float]: ...


class Epochs(Protocol):
    """A rank's epochs, as a `LoopingTrainer` goes through them."""

    @property
    def steps(self) -> int:
        """The number of an epoch's training batches."""

    @property
    def validation_steps(self) -> int: ...

    def begin(self) -> int | None:
        """Start the next epoch and return its number, or None if none is to follow."""

    def training_batches(self) -> Iterator[Batch]: ...

    def validation_batches(self) -> Iterator[Batch]: ...

    def end(self, scores: dict[str, float]) -> bool:
        """Record the epoch, and return whether another is to follow."""


class LoopingTrainer(Trainer):
    """A trainer whose library has its own loop over epochs, as Lightning has."""

    @abstractmethod
    def fit(self, epochs: Epochs) -> None:
        """Train and validate until the epochs end."""


def check_finite(losses: np.ndarray, epoch: int, last_step: int) -> None:
    """Refuse a NaN or an infinity among the `losses` of the latest steps."""
    for index in np.flatnonzero(~np.isfinite(losses)).tolist():
        step = last_step - len(losses) + index + 1
        raise TrainingError(
            f"The loss became {losses[index]} in epoch {epoch}, step {step}. Lower learningRate, "
            "set maxGradNorm, or scale the features and labels."
        )


def plateau_loss(record: EpochRecord) -> float:
    return record["val_loss" if "val_loss" in record else "loss"]


def quality_metrics(record: EpochRecord) -> EpochRecord:
    return {name: value for name, value in record.items() if name not in BOOKKEEPING}
