"""All that we need of Keras and that it offers no public name for."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state, variables
from keras.src.saving import saving_lib, serialization_lib

# Unlike their public namesakes, these take a file object.
save_model, load_model = saving_lib.save_model, saving_lib.load_model


def mend_for_numpy_1() -> None:
    """Keras 3.16 passes `copy=None`, which NumPy 1 refuses, so it could save no weights there."""
    if np.__version__.startswith("1."):
        variables.Variable.__array__.__kwdefaults__ = {"copy": True}


def all_layers(network: keras.Layer) -> list[keras.Layer]:
    """The network itself, and its layers at any depth."""
    return network._flatten_layers()


def all_optimizers(network: keras.Layer) -> list[keras.Optimizer]:
    """The compiled one, and any that a layer holds for a custom `train_step`."""
    held = (value for layer in all_layers(network) for value in vars(layer).values())
    found = {id(each): each for each in held if isinstance(each, keras.Optimizer)}
    return list(found.values())


def trained_by(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return optimizer._trainable_variables if optimizer.built else []


def compile_arguments(network: keras.Layer) -> dict[str, Any]:
    """What `compile` was given. Empty if it has not been called."""
    compiled = getattr(network, "compiled", False) and hasattr(network, "_compile_config")
    return dict(network._compile_config.config) if compiled else {}


def asks_for_xla(network: keras.Model) -> bool:
    """Where TensorFlow lists a GPU, `compile` turns its default into True, which is no request."""
    is_on = compile_arguments(network).get("jit_compile") is True
    return is_on and not network._resolve_auto_jit_compile()


def compile_unseen(network: keras.Model, **arguments: Any) -> None:
    """Compile anew, while `save` goes on describing the way it was compiled before."""
    described = network._compile_config
    network._compile_metrics = None
    network.compile(**arguments)
    network._compile_config = described


@contextmanager
def with_arguments(model: keras.Model, arguments: dict[str, Any]) -> Iterator[None]:
    """Meanwhile, the stock `get_config` gives these as the constructor's."""
    before = model._auto_config
    known = (before.config if before else {}) | arguments
    vars(model)["_auto_config"] = serialization_lib.SerializableDict(**known)
    try:
        yield
    finally:
        vars(model)["_auto_config"] = before


def output_loss_names(network: keras.Model) -> set[str]:
    """Under which Keras logs the loss of each of several outputs."""
    compiled = network._compile_loss
    return {metric.name for metric in compiled.metrics} if compiled else set()


def keep_to_this_rank(network: keras.Model) -> None:
    """On torch, Keras would otherwise talk to the other ranks by itself, even in `predict`."""
    if keras.backend.backend() == "torch":
        from keras.src.trainers.trainer import BaseTrainer

        vars(network)["_initialize_ddp"] = lambda: None
        vars(network)["get_metrics_result"] = lambda: BaseTrainer.get_metrics_result(network)


def input_structure(network: keras.Model) -> Any:
    """The `Input`s as they were given to a functional or built sequential model, or else None."""
    functional = getattr(network, "_functional", None) or network
    return getattr(functional, "_inputs_struct", None)


def output_layers(network: keras.Model) -> list[Any]:
    return [tensor._keras_history.operation for tensor in getattr(network, "outputs", [])]


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def has_logits_behind_it(tensor: Any) -> bool:
    """Whether it is the result of a softmax or sigmoid."""
    return hasattr(tensor, "_keras_logits")


def direction(metric: keras.Metric) -> str | None:
    return getattr(metric, "_direction", None)


def wrapper_arguments(metric: keras.metrics.MeanMetricWrapper) -> dict[str, Any]:
    return {"fn": metric._fn, "name": metric.name, "dtype": metric.dtype, **metric._fn_kwargs}


def wrapped_function(value: Any) -> dict[str, Any]:
    """The function within a metric or a loss that wraps one, and its arguments."""
    return {name: vars(value)[name] for name in ("_fn", "_fn_kwargs") if name in vars(value)}


def learning_rate(optimizer: keras.Optimizer) -> Any:
    """A number, or the schedule itself."""
    rate = optimizer._learning_rate
    return rate if callable(rate) else float(keras.ops.convert_to_numpy(rate))


def without_decay(optimizer: keras.Optimizer) -> tuple[bool, str | None]:
    """Whether weight decay leaves out single variables, and the pattern of names that it does."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return bool(getattr(optimizer, "_exclude_from_weight_decay", ())), pattern and pattern.pattern


def scoped_objects() -> dict[str, Any]:
    """Those of the innermost `custom_object_scope`."""
    return global_state.get_global_attribute("custom_objects_scope_dict", {})


def config_of(network: keras.Model) -> Any:
    """As in an archive."""
    return json.loads(saving_lib._serialize_model_as_json(network)[0])


def copy_of(network: keras.Model, config: Any) -> keras.Model:
    """As loaded from an archive. TensorFlow shares a variable's memory until one side writes."""
    copy = saving_lib._model_from_config(json.dumps(config), None, compile=False, safe_mode=False)
    weights, assets = _Variables(), saving_lib.DiskIOStore("assets", mode="w")
    try:
        saving_lib._save_state(network, weights, assets, "", set())
        saving_lib._load_state(copy, weights, assets, "", visited_saveables=set())
    finally:
        assets.close()
    return copy


class _Variables(saving_lib.H5IOStore):
    """Holds what layers save, by their paths, and writes no file."""

    def __init__(self) -> None:
        self._by_path: dict[str, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return True

    def has_path(self, path: str) -> bool:
        return any(f"{each}/".startswith(f"{path}/") for each in self._by_path)

    def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
        return self._by_path.setdefault(path, {})

    def get(self, path: str) -> dict[str, Any]:
        saved = self._by_path.get(path, {}).items()
        return {key: v if isinstance(v, keras.Variable) else np.array(v) for key, v in saved}


def load_state(network: keras.Model, archive: zipfile.ZipFile) -> list[str]:
    """As `load_weights`, but with vocabularies too. Returns what went wrong."""
    weights = saving_lib.H5IOStore("model.weights.h5", archive, mode="r")
    assets = saving_lib.DiskIOStore("assets", archive=archive, mode="r")
    errors: dict[int, tuple[Any, Exception]] = {}
    try:
        saving_lib._load_state(
            network,
            weights_store=weights,
            assets_store=assets,
            inner_path="",
            visited_saveables=set(),
            failed_saveables=set(),
            error_msgs=errors,
        )
    finally:
        weights.close()
        assets.close()
    return [str(error) for _, error in errors.values()]
