"""What only scoring asks of a Keras model: a layer's output, and ONNX."""

from collections.abc import Iterator
from functools import wraps
from typing import Any

import keras

from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import ConfigError, suggest, summarize
from spark_dl_ml._keras import forward, internals
from spark_dl_ml._keras.backend import ON_TENSORFLOW, on_cpu
from spark_dl_ml._log import muted_logging
from spark_dl_ml._network.framework import DeclaredInput


@on_cpu()
def export_onnx(network: keras.Model, inputs: Inputs, path: str) -> None:
    def call(*tensors: Any, **by_keyword: Any) -> dict[str, Any]:
        return forward.by_key(network, forward.call(network, by_keyword or tensors))

    if not ON_TENSORFLOW:
        from spark_dl_ml._torch.scoring import exporting

        return exporting.export_onnx(network, inputs, path, call)
    require("tf2onnx", "Exporting a Keras model on TensorFlow")
    import tensorflow as tf
    import tf2onnx

    named = inputs if isinstance(inputs, dict) else {f"input_{i}": x for i, x in enumerate(inputs)}
    declared = forward.inputs_of(network) or [DeclaredInput()] * len(named)
    by_name = {each.name: each for each in declared}
    signature = []
    for (name, array), in_order in zip(named.items(), declared, strict=True):
        axes = (0, *by_name.get(name, in_order).open_axes)
        shape = [None if axis in axes else size for axis, size in enumerate(array.shape)]
        signature.append(tf.TensorSpec(shape, array.dtype, name))

    @tf.function(autograph=False)
    def function(*tensors: Any) -> dict[str, Any]:
        by_keyword = dict(zip(inputs, tensors, strict=True)) if isinstance(inputs, dict) else {}
        return {f"output_{key}": value for key, value in call(*tensors, **by_keyword).items()}

    try:
        with muted_logging():
            tf2onnx.convert.from_function(function, signature, output_path=path)
    except Exception as error:
        raise ConfigError(f"The model cannot be exported to ONNX. {summarize(error)}") from error


def cut_at(network: keras.Model, name: str) -> keras.Model:
    layers = dict(_named(network))
    if name not in layers:
        raise ConfigError(f"outputLayer is {name!r}, which model lacks. {suggest(name, layers)}")
    layer, outputs = layers[name], list[Any]()
    if not forward.has_call(network):  # It only holds its parts, as a VAE does.
        part = next(each for each in network.layers if layer in internals.all_layers(each))
        if part is not layer:
            return cut_at(part, name)
        return part if isinstance(part, keras.Model) else keras.Sequential([part])
    inner, outer = layer.call, network.call

    @wraps(inner)
    def keep(*args: Any, **kwargs: Any) -> Any:
        outputs.append(output := inner(*args, **kwargs))
        return output

    @wraps(outer)
    def answer(*args: Any, **kwargs: Any) -> Any:
        outputs.clear()
        whole = outer(*args, **kwargs)
        if len(outputs) != 1:
            raise ConfigError(
                f"outputLayer {name!r} runs {len(outputs)} times in a call of the model. Name a "
                "layer that runs once, or call it in a predictStep."
            )
        first = keras.tree.flatten(outputs.pop())[0]
        return keras.tree.map_structure(lambda _: first, whole)  # Its outputs keep their names.

    vars(layer)["call"], vars(network)["call"] = keep, answer
    return network


def _named(network: keras.Model) -> Iterator[tuple[str, keras.Layer]]:
    """Yield the layers by the attributes that hold them, and by their own names."""
    held = vars(network) | dict(getattr(network, "named_children", tuple)())  # Torch's are apart.
    yield from ((k, v) for k, v in held.items() if isinstance(v, keras.Layer) and k[0] != "_")
    yield from ((each.name, each) for each in internals.all_layers(network)[:0:-1])
