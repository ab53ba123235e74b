"""Hooks into the training of a TorchEstimator."""

from dataclasses import dataclass
from typing import Any


@dataclass
class TrainingState:
    """What a callback is given: `model`, `optimizer`, `rank`, `history`, `step` and `stop()`."""

    model: Any
    optimizer: Any
    rank: int
    history: list[dict[str, Any]]
    step: int = 0
    """The optimizer steps so far, over all epochs."""
    _stop_requested: bool = False

    def stop(self) -> None:
        """End training on all workers. From `onStepEnd`, this also ends the epoch."""
        self._stop_requested = True


class Callback:
    """Hooks into a `TorchEstimator`'s training. Subclass it; each worker runs its own copy.

    `state` has `model`, `optimizer`, `rank`, `history`, `step` and `stop()`. Use
    `state.rank == 0` for what should happen once.

    >>> class StopWhenGood(Callback):
    ...     def onEpochEnd(self, state):
    ...         if state.history[-1]["loss"] < 0.1:
    ...             state.stop()
    >>> net.setCallbacks([StopWhenGood()])
    """

    # A saved subclass refers to its base class by this name.
    __module__ = "spark_dl_ml"

    def onTrainBegin(self, state: TrainingState) -> None:
        """Called before the first epoch, and again before training goes on from a checkpoint."""

    def onStepEnd(self, state: TrainingState) -> None:
        """Called after each optimizer step."""

    def onEpochEnd(self, state: TrainingState) -> None:
        """Called after validation, when `state.history[-1]` is this epoch's."""

    def onTrainEnd(self, state: TrainingState) -> None:
        """Called last, after early stopping has restored the best weights."""
