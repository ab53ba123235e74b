"""Keras as a `Framework`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._keras import forward, packing, scoring, subclasses
from spark_dl_ml._keras.backend import backend, on_cpu
from spark_dl_ml._network.framework import Framework
from spark_dl_ml._network.ignored import own_methods
from spark_dl_ml._storage.lazy_files import Files


class Keras(Framework):
    name = "keras"
    variant = keras.backend.backend()
    packages = ("keras", keras.backend.backend())
    device = backend().device
    initializes_once = backend().initializes_once
    takes_strings = backend().takes_strings
    pickler, unpickler = packing.KerasPickler, packing.KerasUnpickler

    pack = staticmethod(packing.pack)
    input_counts = staticmethod(forward.input_counts)
    declared_inputs = staticmethod(forward.declared_inputs)
    float_type = staticmethod(forward.float_type)
    as_scored = staticmethod(forward.as_scored)
    probe = staticmethod(forward.probe)
    predictor = staticmethod(forward.predictor)
    step_predictor = staticmethod(forward.step_predictor)
    cut_at = staticmethod(scoring.cut_at)
    declared_rows = staticmethod(forward.declared_rows)

    def is_network(self, candidate: object) -> bool:
        return isinstance(candidate, keras.Model)

    def unused_methods(self, network: keras.Model) -> list[str]:
        return [name for name in own_methods(network, ("keras.",)) if name in forward.OF_PREDICT]

    @contextmanager
    def building(self, seed: int) -> Iterator[None]:
        with on_cpu(), backend().device.seeded(seed), subclasses.noting_arguments():
            yield

    def copy(self, network: keras.Model) -> keras.Model:
        with on_cpu():
            return packing.duplicate(network)[0]

    def unpack(self, files: Files) -> tuple[keras.Model | None, dict[str, Any]]:
        with on_cpu():
            return packing.unpack(files)

    def restore(self, network: keras.Model, files: Files) -> None:
        with on_cpu():
            packing.restore(network, files)

    def load(self, files: Files, gpu: int | None) -> keras.Model:
        with keras.device(backend().device_name(gpu)):
            return packing.unpack(files)[0]

    def export_onnx(self, network: keras.Model, inputs: Inputs, path: str) -> None:
        with on_cpu():
            scoring.export_onnx(network, inputs, path)
