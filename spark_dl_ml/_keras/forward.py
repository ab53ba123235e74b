"""Calls a model with arrays, names what it takes and returns, and cuts or exports it."""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from math import prod
from typing import Any

import keras
import numpy as np

from spark_dl_ml._data.columns import Inputs, Shape
from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import ConfigError, suggest, summarize, warn
from spark_dl_ml._keras import internals
from spark_dl_ml._keras.backend import ON_TENSORFLOW, backend, on_cpu, on_device_of
from spark_dl_ml._log import muted_logging
from spark_dl_ml._network.framework import DeclaredInput, OwnCode
from spark_dl_ml._network.heads import Link, link_of

PREDICT_METHODS = ("predict", "predict_on_batch", "make_predict_function")

_POLICIES = {"bf16": "mixed_bfloat16", "fp16": "mixed_float16"}
_LINKS = ("softmax", "log_softmax", "sigmoid")
_CALLS_PREDICT_STEP = "_scores_with_predict_step"


def has_call(network: keras.Model) -> bool:
    """Whether it can be called, and does not only hold its parts for a `train_step`."""
    return type(network).call is not keras.Model.call


def count_weights(network: keras.Model) -> int:
    return sum(prod(each.shape) for each in network.weights)


def inputs_of(network: keras.Model) -> list[DeclaredInput]:
    """Describe the model's inputs. There are none for a subclass that has not been called."""
    structure = _input_structure(network)
    if structure is None:
        return []
    return [
        DeclaredInput(
            shape=None if None in tensor.shape[1:] else tuple(tensor.shape[1:]),
            dtype=tensor.dtype,
            name=key if isinstance(key, str) else tensor.name,
            open_axes=tuple(axis for axis, size in enumerate(tensor.shape) if size is None),
        )
        if isinstance(tensor, keras.KerasTensor)
        else DeclaredInput(name=key if isinstance(key, str) else None)
        for (*_, key), tensor in flatten_with_path([structure])
    ]


def _input_structure(network: keras.Model) -> Any:
    """Return a nest with a leaf for each input. A subclass has one only once it has been called."""
    structure = internals.input_structure(network)
    if structure is not None:
        return structure
    shapes = (network.get_build_config() or {}).get("input_shape") if network.built else None
    return shapes and keras.tree.map_shape_structure(lambda shape: "tensor", shapes)


def arrange_inputs(network: keras.Model, inputs: Sequence[Any] | dict[str, Any]) -> Any:
    """Put the inputs into the list, tuple or dict that the model takes."""
    structure = _input_structure(network)
    if isinstance(inputs, dict):
        if structure is None:
            return inputs
        names = [str(each.name) for each in inputs_of(network)]
        if sorted(names) != sorted(inputs):
            raise ConfigError(
                f"preprocess returns the keys {list(inputs)}, but the model's inputs are named "
                f"{names}. Use those names, or return a tuple."
            )
        inputs = [inputs[name] for name in names]
    if structure is None:
        return inputs[0] if len(inputs) == 1 else tuple(inputs)
    return keras.tree.pack_sequence_as(structure, list(inputs))


def output_keys(network: keras.Model, outputs: Any) -> list[str]:
    """Name each flattened output: by its key, the name that its layer was given, or its index."""
    paths = [path for path, _ in flatten_with_path(outputs)]
    keys = ["_".join(map(str, path)) or "0" for path in paths]
    if isinstance(outputs, Mapping) or internals.input_structure(network) is None:
        return keys
    layers = internals.output_layers(network)
    names = [
        layer.name if _has_own_name(layer) else key for key, layer in zip(keys, layers, strict=True)
    ]
    return names if len(set(names)) == len(names) else keys


def _has_own_name(layer: Any) -> bool:
    """Whether the user named the layer. Keras's own names are like `conv2d_3`."""
    return not re.fullmatch(
        rf"{re.escape(type(layer).__name__.lower().strip('_'))}\d*", layer.name.replace("_", "")
    )


def as_scored(network: keras.Model, own_code: OwnCode) -> keras.Model:
    """Have `call` go through the model's own `predict_step`, as Keras's `predict` does."""
    if own_code == "all" and type(network).predict_step is not keras.Model.predict_step:
        vars(network)[_CALLS_PREDICT_STEP] = True
    return network


def call(network: keras.Model, inputs: Sequence[Any] | dict[str, Any]) -> Any:
    if _CALLS_PREDICT_STEP in vars(network):
        x = arrange_inputs(network, inputs)
        return network.predict_step(keras.utils.pack_x_y_sample_weight(x))
    return network(arrange_inputs(network, inputs), training=False)


def run_once(network: keras.Model, inputs: Inputs) -> Any:
    """Call the model eagerly, and leave no state in a stateful layer."""
    with on_device_of(network):
        outputs = backend().callable(lambda x: call(network, x), eager=True, learns=False)(inputs)
        for layer in stateful_layers(network):
            getattr(layer, "reset_state", lambda: None)()
    return outputs


def by_key(network: keras.Model, outputs: Any) -> dict[str, Any]:
    """Name the outputs. Those of a dict keep its order, although Keras would sort them."""
    named = dict(zip(output_keys(network, outputs), keras.tree.flatten(outputs), strict=True))
    first = (
        [str(key) for key in outputs if str(key) in named] if isinstance(outputs, Mapping) else []
    )
    return {key: named[key] for key in [*first, *named] if keras.ops.is_tensor(named[key])}


def probe(network: keras.Model, inputs: Inputs) -> dict[str, tuple[Shape, Link | None]]:
    if not has_call(network) and _CALLS_PREDICT_STEP not in vars(network):
        raise ConfigError(f"{type(network).__name__} has no call. Add one, or set outputLayer.")
    with backend().recording_activations() as recorded:
        outputs = by_key(network, run_once(network, inputs))

    def link(output: Any) -> Link | None:
        if internals.is_probability(output):
            return "probabilities"
        return link_of(to_numpy(output), recorded, to_numpy)

    return {key: (tuple(value.shape), link(value)) for key, value in outputs.items()}


def stateful_layers(network: keras.Model) -> list[keras.Layer]:
    return [each for each in internals.all_layers(network) if getattr(each, "stateful", False)]


def to_numpy(tensor: Any) -> np.ndarray:
    array = np.asarray(
        tensor if isinstance(tensor, np.ndarray) else keras.ops.convert_to_numpy(tensor)
    )
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def set_precision(network: keras.Model, precision: str) -> Callable[[], None]:
    """Give the float32 layers a mixed policy. Return the function that undoes this."""
    if precision not in _POLICIES:
        return lambda: None
    layers = internals.all_layers(network)
    last = [layer for layer in layers if layer.weights][-1:]
    outputs = {id(layer) for layer in [*internals.output_layers(network), *last]}
    plain = [
        layer
        for layer in layers
        if layer.dtype_policy.name == "float32"
        and id(layer) not in outputs
        and not _needs_float32(layer)
    ]
    # A layer without weights passes on the type that it gets, which keeps ids in floats exact.
    passing = [layer for layer in plain if not layer.weights and layer.autocast]
    computing = [layer for layer in plain if layer.weights]

    if not computing:
        warn("precision does nothing, as the model has no float32 layer with weights but its last.")

    def apply(policy: str) -> None:
        for layer in computing:
            layer.dtype_policy = policy
        for layer in passing:
            layer.autocast = policy == "float32"

    apply(_POLICIES[precision])
    return lambda: apply("float32")


def _needs_float32(layer: keras.Layer) -> bool:
    """Whether it sees raw values, such as ids and large numbers, or makes probabilities."""
    return (
        isinstance(layer, keras.Model | keras.layers.InputLayer | keras.layers.Softmax)
        or ".preprocessing." in type(layer).__module__
        or any(isinstance(each, keras.layers.Embedding) for each in internals.all_layers(layer)[1:])
        or getattr(getattr(layer, "activation", None), "__name__", None) in _LINKS
    )


def flatten_with_path(nest: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """Use Keras's own where there is one, since saved models have its paths as their keys."""
    return getattr(keras.tree, "flatten_with_path", walk)(nest)


def walk(nest: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """List the leaves in the order of `keras.tree.flatten`, each after the keys that lead to it."""
    if not keras.tree.is_nested(nest):
        return [((), nest)]
    if isinstance(nest, Mapping):
        keys = list(nest) if isinstance(nest, OrderedDict) else sorted(nest)
        parts = [(key, nest[key]) for key in keys]
    else:
        parts = list(enumerate(nest))
    return [((key, *path), leaf) for key, part in parts for path, leaf in walk(part)]


@on_cpu()
def export_onnx(network: keras.Model, inputs: Inputs, path: str) -> None:
    def outputs(*tensors: Any, **by_keyword: Any) -> dict[str, Any]:
        return by_key(network, call(network, by_keyword or tensors))

    if not ON_TENSORFLOW:
        from spark_dl_ml._torch.scoring import exporting

        return exporting.export_onnx(network, inputs, path, outputs)
    require("tf2onnx", "Exporting a Keras model on TensorFlow")
    import tensorflow as tf
    import tf2onnx

    named = inputs if isinstance(inputs, dict) else {f"input_{i}": x for i, x in enumerate(inputs)}
    declared = inputs_of(network) or [DeclaredInput()] * len(named)
    by_name = {each.name: each for each in declared}
    signature = []
    for (name, array), in_order in zip(named.items(), declared, strict=True):
        axes = (0, *by_name.get(name, in_order).open_axes)
        shape = [None if axis in axes else size for axis, size in enumerate(array.shape)]
        signature.append(tf.TensorSpec(shape, array.dtype, name))

    @tf.function(autograph=False)
    def function(*tensors: Any) -> dict[str, Any]:
        by_keyword = dict(zip(inputs, tensors, strict=True)) if isinstance(inputs, dict) else {}
        return {f"output_{key}": each for key, each in outputs(*tensors, **by_keyword).items()}

    try:
        with muted_logging():
            tf2onnx.convert.from_function(function, signature, output_path=path)
    except Exception as error:
        raise ConfigError(f"The model cannot be exported to ONNX. {summarize(error)}") from error


def cut_at(network: keras.Model, name: str) -> keras.Model:
    layers = dict(_named_layers(network))
    if name not in layers:
        raise ConfigError(f"outputLayer is {name!r}, which model lacks. {suggest(name, layers)}")
    layer, outputs = layers[name], list[Any]()
    if not has_call(network):  # It only holds its parts, as a VAE does.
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


def _named_layers(network: keras.Model) -> Iterator[tuple[str, keras.Layer]]:
    """Yield the layers by the attributes that hold them, and by their own names."""
    held = vars(network) | dict(getattr(network, "named_children", tuple)())  # Torch's are apart.
    yield from ((k, v) for k, v in held.items() if isinstance(v, keras.Layer) and k[0] != "_")
    yield from ((each.name, each) for each in internals.all_layers(network)[:0:-1])
