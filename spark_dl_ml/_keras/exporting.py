"""A model as an ONNX file, by way of its backend's exporter."""

from typing import Any

import keras

from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._keras import forward
from spark_dl_ml._predict.onnx import muted_logging


def export_onnx(network: keras.Model, inputs: Inputs, path: str) -> None:
    def call(*tensors: Any, **by_keyword: Any) -> dict[str, Any]:
        return forward.by_key(network, forward.call(network, by_keyword or tensors))

    if keras.backend.backend() == "torch":
        from spark_dl_ml._torch import exporting

        return exporting.export_onnx(network, inputs, path, call)
    require("tf2onnx", "Exporting a Keras model on TensorFlow")
    import tensorflow as tf
    import tf2onnx

    named = inputs if isinstance(inputs, dict) else {f"input_{i}": x for i, x in enumerate(inputs)}
    declared = forward.declared_inputs(network, len(named))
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
