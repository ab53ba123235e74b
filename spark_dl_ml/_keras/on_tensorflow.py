"""Calls a Keras model on TensorFlow, as a traced function."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import keras
import tensorflow as tf

from spark_dl_ml._errors import DataError, warn
from spark_dl_ml._keras import internals
from spark_dl_ml._keras.backend import Backend, on_device_of
from spark_dl_ml._network.heads import Activations, Link

_LINKS: dict[str, Link] = {
    "Sigmoid": "probabilities",
    "Softmax": "probabilities",
    "LogSoftmax": "log_probabilities",
}
_ARITHMETIC = (
    *("AddV2", "Mul", "RealDiv", "Sub", "Mean", "Sum", "Maximum", "Minimum", "Max"),
    *("ConcatV2", "Pack", "Reshape", "StridedSlice", "Squeeze", "ExpandDims"),
)


class _Device:
    def gpu_count(self) -> int:
        return len(tf.config.list_physical_devices("GPU"))

    def claim(self, gpu: int | None, cores: int | None) -> None:
        wanted = [] if gpu is None else [tf.config.list_physical_devices("GPU")[gpu]]
        with suppress(RuntimeError):  # None of this can be changed after the first op.
            tf.config.set_visible_devices(wanted, "GPU")
            for device in wanted:
                tf.config.experimental.set_memory_growth(device, True)
            if cores:
                tf.config.threading.set_intra_op_parallelism_threads(cores)
                tf.config.threading.set_inter_op_parallelism_threads(cores)

    def release(self) -> None:
        """Do nothing. TensorFlow never frees GPU memory, so its process ends instead."""

    def warn_if_gpu_memory_is_taken(self) -> None:
        grows = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true"
        if grows or not internals.tensorflow_has_started():
            return
        if any(
            not tf.config.experimental.get_memory_growth(device)
            and not tf.config.get_logical_device_configuration(device)
            for device in tf.config.get_visible_devices("GPU")
        ):
            warn(
                "TensorFlow has taken nearly all GPU memory in this process, so Spark's tasks will "
                "find little. Restart Python, and set the environment variable "
                "TF_FORCE_GPU_ALLOW_GROWTH=true before you build a model."
            )

    def has_bfloat16(self) -> bool:
        details = map(
            tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU")
        )
        return any(each.get("compute_capability", (0, 0)) >= (8, 0) for each in details)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        before = internals.tensorflow("eager.context", "global_seed")()
        tf.random.set_seed(seed)
        try:
            yield
        finally:
            tf.random.set_seed(before)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)

    def explain(self, error: Exception) -> str | None:
        return None

    def accelerator(self, gpu: int) -> None:
        return None

    def multiplying(self, precision: str) -> AbstractContextManager[None]:
        return nullcontext()  # TensorFlow takes TensorFloat-32 by itself.


class OnTensorFlow(Backend):
    device = _Device()

    def device_name(self, gpu: int | None) -> str:
        return "cpu:0" if gpu is None else "gpu:0"  # No other is visible.

    def device_of(self, variable: keras.Variable) -> str:
        device = tf.DeviceSpec.from_string(variable.value.device)
        return f"{device.device_type.lower()}:{device.device_index}"

    def callable(self, function: Callable[..., Any], *, eager: bool, learns: bool) -> Any:
        def to_tensor(value: Any) -> Any:
            return (
                value if value is None or isinstance(value, bool) else tf.convert_to_tensor(value)
            )

        if eager:
            return lambda *arguments: function(*tf.nest.map_structure(to_tensor, arguments))
        # As in `model.fit`, AutoGraph is off. A batch of a new size makes that size variable.
        return tf.function(function, autograph=False, reduce_retracing=True)

    @contextmanager
    def recording_activations(self) -> Iterator[Activations]:
        recorded = Activations()

        def note(name: str, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
            if not tf.executing_eagerly():
                return
            if name in _LINKS:
                recorded.note(outputs[0], _LINKS[name])
            elif name == "Mul" and any(map(_stretches, inputs)):
                return  # A sigmoid that is stretched over the labels' range.
            elif name in _ARITHMETIC:
                floats = [x for x in inputs if tf.is_tensor(x) and x.dtype.is_floating and x.ndim]
                if name != "Sub" or not getattr(inputs[0], "ndim", 0):  # As in 1 - p.
                    recorded.note_arithmetic(outputs[0], floats)

        internals.tensorflow("framework.op_callbacks", "add_op_callback")(note)
        try:
            yield recorded
        finally:
            internals.tensorflow("framework.op_callbacks", "remove_op_callback")(note)

    def watch_ids(self, network: keras.Model) -> Callable[[], None]:
        with on_device_of(network):
            layers = internals.all_layers(network)
            watched = [_IdWatcher(e) for e in layers if type(e).call is keras.layers.Embedding.call]

        def check() -> None:
            for each in watched:
                each.check()

        return check


def _stretches(factor: Any) -> bool:
    return len(getattr(factor, "shape", ())) == 0 and bool(abs(factor) > 1)


class _IdWatcher:
    """Watches an embedding's ids. For one beyond it, a GPU gives zeros and XLA the last row."""

    def __init__(self, layer: keras.layers.Embedding) -> None:
        self._layer, self._look_up = layer, layer.call
        # XLA drops assertions, so the step only keeps a note.
        self._farthest = tf.Variable(0, trainable=False, dtype=tf.int64)
        vars(layer)["call"] = self._call

    def _call(self, inputs: Any) -> Any:
        ids = tf.cast(getattr(inputs, "values", inputs), tf.int64)
        ids = tf.maximum(ids, -1 - ids)  # Keras counts a negative one from the end.
        self._farthest.assign(tf.maximum(self._farthest, tf.reduce_max(ids)))
        return self._look_up(inputs)

    def check(self) -> None:
        if (farthest := int(self._farthest)) >= self._layer.input_dim:
            self._farthest.assign(0)
            raise DataError(
                f"Embedding {self._layer.name!r} has {self._layer.input_dim} rows, but got an id "
                f"that needs {farthest + 1}. Raise its input_dim, or map unknown ids to one."
            )


BACKEND = OnTensorFlow()
