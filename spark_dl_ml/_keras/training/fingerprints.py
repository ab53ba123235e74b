"""What defines Keras's objects, for a fingerprint. Names and trainable weights do not."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import keras

from spark_dl_ml._keras import custom_objects, internals, packing, subclasses
from spark_dl_ml._keras.forward import flatten_with_path, to_numpy
from spark_dl_ml._keras.packing import KerasOptimizerSpec
from spark_dl_ml._train.fingerprints import attributes

# In a config, these differ from one process to the next, or only say how weights start.
_INCIDENTAL = re.compile(r"shared_object_id|compile_config|module|.*_initializer")
# What a layer or a callback gains by being used. `vector_u` is SpectralNormalization's.
_STATE = ("name", "built", "params", "_model", "_variables", "_tracker", "vector_u")


def settings_of(value: Any) -> Any:
    if isinstance(value, keras.Variable):
        return list(value.shape) if value.trainable else to_numpy(value)
    if keras.ops.is_tensor(value):
        return to_numpy(value)
    if isinstance(value, keras.Layer):
        return _layer(value)
    if isinstance(value, keras.Optimizer):
        return vars(KerasOptimizerSpec.of(value).changed(name=None))
    if isinstance(value, keras.Loss | keras.Metric | keras.callbacks.Callback):
        own = attributes(value) | internals.wrapped_function(value)
        kept = {
            k: v for k, v in own.items() if k not in _STATE and not isinstance(v, keras.Variable)
        }
        return [type(value), kept]
    return None


def _layer(layer: keras.Layer) -> list[Any]:
    with custom_objects.LOCK, packing.uncompiled(layer), subclasses.with_noted_parts(layer):
        config, _ = custom_objects.describe(
            layer, partial(keras.saving.serialize_keras_object, layer)
        )
        code = [
            each for each in custom_objects.code_in(layer) if not custom_objects.is_from_keras(each)
        ]
    fixed = [each for each in layer.non_trainable_weights if each.name not in _STATE]
    compiled = internals.compile_arguments(layer)
    trained_by = [compiled.get(name) for name in ("loss", "loss_weights", "optimizer")]
    return [_without_names(config), code, fixed, [keras.tree.flatten(e) for e in trained_by]]


def _without_names(config: Any) -> Any:
    """Renumber a config's names as they appear, since Keras numbers them through the process."""
    paths = flatten_with_path(config)
    leaves = [
        (path, leaf)
        for path, leaf in paths
        if not any(_INCIDENTAL.fullmatch(str(key)) for key in path)
    ]
    names = dict.fromkeys(
        leaf for path, leaf in leaves if path[-1] == "name" and "dtype" not in path
    )
    numbers: Mapping[Any, int] = {name: number for number, name in enumerate(names)}
    return [
        (path, numbers.get(leaf, leaf) if isinstance(leaf, str) else leaf) for path, leaf in leaves
    ]
