"""The `precision` Param as dtype policies, on a model that was built without them."""

from collections.abc import Callable

import keras

from spark_dl_ml._keras import internals

_POLICIES = {"bf16": "mixed_bfloat16", "fp16": "mixed_float16"}
_LINKS = ("softmax", "log_softmax", "sigmoid")


def narrow(network: keras.Model, precision: str) -> Callable[[], None]:
    """Changes the layers that have the plain float32 policy. Returns what changes them back."""
    if precision == "fp32":
        return lambda: None
    outputs = {id(layer) for layer in internals.output_layers(network)}
    layers = [
        layer
        for layer in internals.all_layers(network)
        if layer.dtype_policy.name == "float32"
        and id(layer) not in outputs
        and not _is_delicate(layer)
    ]

    def apply(policy: str) -> None:
        for layer in layers:
            layer.dtype_policy = policy

    apply(_POLICIES[precision])
    return lambda: apply("float32")


def _is_delicate(layer: keras.Layer) -> bool:
    """Whether it sees raw values, such as ids and large numbers, or makes probabilities."""
    return (
        isinstance(layer, keras.Model | keras.layers.InputLayer | keras.layers.Softmax)
        or ".preprocessing." in type(layer).__module__
        or getattr(getattr(layer, "activation", None), "__name__", None) in _LINKS
    )
