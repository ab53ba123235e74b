"""The variables that no gradient changes: kept in step across ranks, and in checkpoints."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from spark_dl_ml._errors import TrainingError
from spark_dl_ml._keras import internals
from spark_dl_ml._keras.forward import to_numpy
from spark_dl_ml._keras.training.backend import Peers, training_backend
from spark_dl_ml._network.seeds import derive_seed


def synchronize_weights(network: keras.Model, peers: Peers, share: float) -> None:
    """Average running statistics by each rank's `share` of the rows; take the rest from rank 0."""
    if peers.world == 1:
        return
    weights = network.weights
    checksums = np.zeros((peers.world, len(weights)))
    checksums[peers.rank] = [zlib.crc32(to_numpy(each).tobytes()) for each in weights]
    statistics = {
        id(each)
        for layer in internals.all_layers(network)
        if isinstance(layer, keras.layers.BatchNormalization)
        for each in layer.non_trainable_weights
    }
    for index in np.flatnonzero(np.ptp(peers.total(checksums), axis=0)):
        variable, mine = weights[index], to_numpy(weights[index])
        part = share if id(variable) in statistics else peers.rank == 0
        agreed = peers.total(mine.astype(np.float64) * part).astype(mine.dtype)
        # GPUs may round differently. More than that means that a rank trained by itself.
        if variable.trainable and not np.allclose(mine, agreed, rtol=1e-3, atol=1e-5):
            raise TrainingError(
                f"The workers disagree on {variable.path!r}. train_step and callbacks must change "
                "trainable weights only through a Keras optimizer that the model holds, or else in "
                "the same way on every worker."
            )
        variable.assign(agreed)


def add_up_metrics(network: keras.Model, peers: Peers) -> None:
    """Sum the metrics' variables over the ranks, as Keras's own distribution does."""
    if peers.world == 1:
        return
    variables = list({id(each): each for each in network.metrics_variables}.values())
    own = values(variables)
    parts = {"mean": 1 / peers.world, "only_first_replica": peers.rank == 0}
    flat = [
        value.ravel() * parts.get(each.aggregation, 1)
        for each, value in zip(variables, own, strict=True)
    ]
    totals = peers.total(np.concatenate([[], *flat]))
    for variable, value in zip(variables, own, strict=True):
        variable.assign(totals[: value.size].reshape(value.shape).astype(value.dtype))
        totals = totals[value.size :]


@contextmanager
def discarding_statistics(network: keras.Model) -> Iterator[None]:
    """Undoes what a step does to metrics and running statistics."""
    statistics = [
        each
        for layer in internals.all_layers(network)
        if layer.trainable and not isinstance(layer, keras.Model)
        for each in layer.non_trainable_weights
    ]
    before = {id(each): np.array(to_numpy(each)) for each in statistics + network.metrics_variables}
    yield
    for each in statistics + network.metrics_variables:  # A metric makes some on its first update.
        each.assign(before[id(each)] if id(each) in before else np.zeros(each.shape, each.dtype))


def reseed(variables: list[keras.Variable], seed: int) -> None:
    """Reseed the backend, and the random states among the variables, such as dropout's."""
    training_backend().reseed(seed)
    states = (each for each in variables if each.name == "seed_generator_state")
    for index, state in enumerate(states):
        state.assign(np.array([derive_seed(seed, index), 0], dtype=state.dtype))


def values(variables: list[keras.Variable]) -> list[np.ndarray]:
    return [np.array(to_numpy(each)) for each in variables]


def assign(variables: list[keras.Variable], saved: list[np.ndarray]) -> None:
    for variable, value in zip(variables, saved, strict=True):
        variable.assign(value)


def save_optimizers(network: keras.Model) -> list[dict[str, Any]]:
    places = {id(each): place for place, each in enumerate(network.weights)}
    return [
        {
            "trains": [places[id(each)] for each in internals.trained_by(optimizer)],
            "state": values(optimizer.variables),
        }
        for optimizer in internals.all_optimizers(network)
    ]


def restore_optimizers(network: keras.Model, saved: list[dict[str, Any]]) -> None:
    weights = network.weights
    for optimizer, own in zip(internals.all_optimizers(network), saved, strict=True):
        if own["trains"] and not optimizer.built:
            optimizer.build([weights[place] for place in own["trains"]])
        assign(optimizer.variables, own["state"])
