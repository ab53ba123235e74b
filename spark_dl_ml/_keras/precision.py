"""The `precision` Param as dtype policies, on a model that was built without them."""

from collections.abc import Callable

import keras

from spark_dl_ml._errors import warn
from spark_dl_ml._keras import internals

_POLICIES = {"bf16": "mixed_bfloat16", "fp16": "mixed_float16"}
_LINKS = ("softmax", "log_softmax", "sigmoid")


def narrow(network: keras.Model, precision: str) -> Callable[[], None]:
    """Changes the layers that have the plain float32 policy. Returns what changes them back."""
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
        and not _is_delicate(layer)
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


def _is_delicate(layer: keras.Layer) -> bool:
    """Whether it sees raw values, such as ids and large numbers, or makes probabilities."""
    return (
        isinstance(layer, keras.Model | keras.layers.InputLayer | keras.layers.Softmax)
        or ".preprocessing." in type(layer).__module__
        or any(isinstance(each, keras.layers.Embedding) for each in internals.all_layers(layer)[1:])
        or getattr(getattr(layer, "activation", None), "__name__", None) in _LINKS
    )
