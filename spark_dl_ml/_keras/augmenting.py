"""Calls `augment` with NumPy arrays, and seeds the Keras layers that it uses."""

from functools import partial
from typing import Any

import keras
import numpy as np

from spark_dl_ml._core.pickling import Pickler
from spark_dl_ml._data.columns import Inputs, map_inputs
from spark_dl_ml._keras import internals, variables
from spark_dl_ml._keras.backend import backend
from spark_dl_ml._keras.forward import to_numpy
from spark_dl_ml._train.augmenting import augmented


class Augment:
    def __init__(self, function: Any) -> None:
        is_layer = isinstance(function, keras.Layer)
        self._function = partial(function, training=True) if is_layer else function
        self._random = Pickler.find(function, keras.Layer | keras.random.SeedGenerator)

    def __call__(self, inputs: Inputs, seed: int) -> Inputs:
        backend().reseed(seed)
        states = [internals.global_seed_generator().state]
        for each in self._random:
            states += each.variables if isinstance(each, keras.Layer) else [each.state]
        variables.reseed_states(states, seed)
        return augmented(self._function, map_inputs(_writable, inputs), _like)


def _writable(values: Any) -> np.ndarray:
    return np.array(to_numpy(values))


def _like(new: Any, old: np.ndarray) -> np.ndarray:
    new = to_numpy(new)
    keeps_kind = (new.dtype.kind == "f") == (old.dtype.kind == "f")
    return np.ascontiguousarray(new, old.dtype if keeps_kind else None)
