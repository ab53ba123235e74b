"""How the backend runs training steps: one for each call or many, and with XLA or without."""

from collections.abc import Callable, Iterator
from itertools import groupby, islice
from typing import Any

import keras
import numpy as np

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._keras import forward, internals
from spark_dl_ml._keras.backend import backend
from spark_dl_ml._keras.training.backend import Peers, XlaRefusal, training_backend
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.trainer import STEPS_PER_SYNC

# Running many steps in a call costs a second trace, and gains only where a step is cheap.
_FEWEST_STEPS = 512
_LARGEST_BATCH_BYTES = 1 << 20
_MOST_WEIGHTS = 2_000_000


class Execution:
    """A training function, run with XLA if that is wanted and for as long as it works."""

    def __init__(self, function: Callable[..., Any], *, eager: bool, xla: bool) -> None:
        self._plain = backend().callable(function, eager=eager, learns=True)
        self._xla = training_backend().with_xla(function) if xla and not eager else None

    @property
    def uses_xla(self) -> bool:
        return self._xla is not None

    def __call__(self, *arguments: Any) -> Any:
        if self._xla:
            try:
                return self._xla(*arguments)
            except XlaRefusal:
                self._xla = None
        return self._plain(*arguments)


def wants_xla(network: keras.Model, asked: bool, config: TrainConfig, peers: Peers) -> bool:
    """Whether to try XLA. It cannot hold the all-reduce, so it is for a single worker."""
    return (
        config.compile == "auto"
        and peers.world == 1
        and (asked or (config.gpu_fast_paths and peers.gpu is not None))
        and all(layer.supports_jit for layer in internals.all_layers(network))
    )


def may_group_steps(network: keras.Model, config: TrainConfig, rows: int, example: Batch) -> bool:
    """Whether to run many steps in one call, as Keras's `steps_per_execution` does."""
    return (
        training_backend().traces
        and config.compile == "auto"
        and config.steps(rows) >= _FEWEST_STEPS
        and config.batch_size * sum(each.nbytes for each in example.arrays) <= _LARGEST_BATCH_BYTES
        and forward.count_weights(network) <= _MOST_WEIGHTS
    )


def in_groups(batches: Iterator[Batch]) -> Iterator[list[Batch]]:
    """Yield full groups of batches that have one shape, and the rest singly.

    So is the first, since a step may make variables, which cannot happen inside a loop.
    """
    yield list(islice(batches, 1))
    for _, alike in groupby(batches, lambda batch: [array.shape for array in batch.arrays]):
        while group := list(islice(alike, STEPS_PER_SYNC)):
            yield from [group] if len(group) == STEPS_PER_SYNC else ([each] for each in group)


def stacked(group: list[Batch]) -> list[np.ndarray]:
    """Stack the batches' arrays along a new first axis, for the steps."""
    return list(map(np.stack, zip(*(batch.arrays for batch in group), strict=True)))
