"""A model as an ONNX file, by way of its backend's exporter."""

from typing import Any

import keras

from spark_dl_ml._core.framework import DeclaredInput
from spark_dl_ml._core.onnx import quietly
from spark_dl_ml._data.columns import Inputs, Shape
from spark_dl_ml._errors import ConfigError, require, summarize
from spark_dl_ml._keras import forward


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
    signature = [
        tf.TensorSpec(_open_axes(x.shape, declared), x.dtype, name) for name, x in named.items()
    ]

    @tf.function(autograph=False)
    def function(*tensors: Any) -> dict[str, Any]:
        by_keyword = dict(zip(inputs, tensors, strict=True)) if isinstance(inputs, dict) else {}
        return {f"output_{key}": value for key, value in call(*tensors, **by_keyword).items()}

    try:
        with quietly():
            tf2onnx.convert.from_function(function, signature, output_path=path)
    except Exception as error:
        raise ConfigError(f"The model cannot be exported to ONNX. {summarize(error)}") from error


def _open_axes(shape: Shape, declared: list[DeclaredInput]) -> list[int | None]:
    """The rows can vary, and so can their length unless an `Input` fixes that."""
    is_fixed = any(each.shape == shape[1:] or each.dtype is None for each in declared)
    return [None, *shape[1:]] if is_fixed else [None, None, *shape[2:]][: len(shape)]
