"""Keras as a `Framework`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras

from spark_dl_ml._data.collator import as_one_value
from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._keras import forward, internals, packing, subclasses
from spark_dl_ml._keras.backend import ON_TENSORFLOW, backend, on_cpu, on_device_of
from spark_dl_ml._network.framework import DeclaredInput, Framework, Predict
from spark_dl_ml._network.ignored import own_methods
from spark_dl_ml._predict.steps import without_tensors
from spark_dl_ml._storage.lazy_files import Files


class Keras(Framework):
    name = "keras"
    variant = keras.backend.backend()
    packages = ("keras", keras.backend.backend())
    device = backend().device
    initializes_once = takes_strings = ON_TENSORFLOW
    pickler, unpickler = packing.KerasPickler, packing.KerasUnpickler

    pack = staticmethod(packing.pack)
    restore = staticmethod(packing.restore)
    as_scored = staticmethod(forward.as_scored)
    probe = staticmethod(forward.probe)
    cut_at = staticmethod(forward.cut_at)
    export_onnx = staticmethod(forward.export_onnx)

    def is_network(self, candidate: object) -> bool:
        return isinstance(candidate, keras.Model)

    @contextmanager
    def building(self, seed: int) -> Iterator[None]:
        with on_cpu(), backend().device.seeded(seed), subclasses.noting_arguments():
            yield

    def copy(self, network: keras.Model) -> keras.Model:
        with on_cpu():
            return packing.duplicate(network)[0]

    def unpack(self, files: Files) -> tuple[keras.Model | None, dict[str, Any]]:
        with on_cpu():
            network, _, extras = packing.unpack(files)
        return network, extras

    def load(self, files: Files, gpu: int | None) -> keras.Model:
        with keras.device(backend().device_name(gpu)):
            return packing.unpack(files)[0]

    def input_counts(self, network: keras.Model) -> range:
        if count := len(forward.inputs_of(network)):
            return range(count, count + 1)
        return range(1, 2 if isinstance(network, keras.Sequential) else sys.maxsize)

    def declared_inputs(self, network: keras.Model, count: int) -> list[DeclaredInput]:
        return forward.inputs_of(network) or [DeclaredInput()] * count

    def declared_rows(self, network: keras.Model) -> int | None:
        """Return the batch size of the `Input`, if a stateful layer holds the model to it."""
        first = keras.tree.flatten(internals.input_structure(network))[0]
        return first.shape[0] if first is not None and forward.stateful_layers(network) else None

    def float_type(self, network: keras.Model) -> str:
        """Return the inputs' float type. Under a mixed policy, layers narrow their own inputs."""
        return "float64" if network.compute_dtype == "float64" else "float32"

    def unused_methods(self, network: keras.Model) -> list[str]:
        own = own_methods(network, ("keras.",))
        return [name for name in own if name in forward.PREDICT_METHODS]

    def predictor(self, network: keras.Model, precision: str) -> Predict:
        def call(inputs: Inputs) -> dict[str, Any]:
            return forward.by_key(network, forward.call(network, inputs))

        return _predictor(network, precision, call, network.run_eagerly)

    def step_predictor(
        self, network: keras.Model, precision: str, step: Any
    ) -> Callable[[Inputs], Any]:
        return _predictor(network, precision, lambda x: step(network, as_one_value(x)), eager=True)


def _predictor(
    network: keras.Model, precision: str, call: Callable[[Inputs], Any], eager: bool
) -> Callable[[Inputs], Any]:
    forward.set_precision(network, precision)
    check_ids = backend().watch_ids(network)
    run = backend().callable(call, eager=eager, learns=False)

    def predict(inputs: Inputs) -> Any:
        with on_device_of(network):
            returned = run(inputs)
            check_ids()
            return without_tensors(returned, keras.ops.is_tensor, forward.to_numpy)

    return predict
