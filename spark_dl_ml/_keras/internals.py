"""All that we need of Keras and that it offers no public name for."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import IO, Any

import keras
import numpy as np

from spark_dl_ml._errors import private_name

_private = partial(private_name, "keras")
_saving = partial(_private, "keras.src.saving.saving_lib")


def save_model(network: keras.Model, file: IO[bytes]) -> None:
    """Write a `.keras` archive. Unlike Keras's public function, this takes a file object."""
    _saving("save_model")(network, file)


def load_model(file: IO[bytes]) -> keras.Model:
    return _saving("load_model")(file, compile=False, safe_mode=False)


def tensorflow(module: str, name: str) -> Any:
    """Look up a name in a module of `tensorflow.python`."""
    return private_name("tensorflow", f"tensorflow.python.{module}", name)


def tensorflow_has_started() -> bool:
    return private_name("tensorflow", tensorflow("eager.context", "context")(), "_initialized")


def patch_for_numpy_1() -> None:
    """Let Keras 3.16 save weights under NumPy 1, which refuses the `copy=None` that it passes."""
    if np.__version__.startswith("1."):
        array = _private("keras.src.backend.common.variables", "Variable.__array__")
        array.__kwdefaults__ = {"copy": True}


def all_layers(network: keras.Layer) -> list[keras.Layer]:
    """List the network itself, and its layers at any depth."""
    return _private(network, "_flatten_layers")()


def all_optimizers(network: keras.Layer) -> list[keras.Optimizer]:
    """List the compiled optimizer, and any that a layer holds for a custom `train_step`."""
    held = (value for layer in all_layers(network) for value in vars(layer).values())
    found = {id(each): each for each in held if isinstance(each, keras.Optimizer)}
    return list(found.values())


def trained_by(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return _private(optimizer, "_trainable_variables") if optimizer.built else []


def compile_arguments(network: keras.Layer) -> dict[str, Any]:
    """Return what `compile` was given, which is empty if it has not been called."""
    compiled = getattr(network, "compiled", False) and hasattr(network, "_compile_config")
    return dict(_private(network, "_compile_config.config")) if compiled else {}


def asks_for_xla(network: keras.Model) -> bool:
    """Whether the user chose XLA. With a GPU, `compile` turns its default into True by itself."""
    is_on = compile_arguments(network).get("jit_compile") is True
    return is_on and not _private(network, "_resolve_auto_jit_compile")()


def compile_for_fit_only(network: keras.Model, **arguments: Any) -> None:
    """Compile anew, while `save` goes on describing the way it was compiled before."""
    described = _private(network, "_compile_config")
    network._compile_metrics = None
    network.compile(**arguments)
    network._compile_config = described


@contextmanager
def with_arguments(model: keras.Model, arguments: dict[str, Any]) -> Iterator[None]:
    """Make the stock `get_config` give these as the constructor's arguments, for a block."""
    before = _private(model, "_auto_config")
    known = (before.config if before else {}) | arguments
    vars(model)["_auto_config"] = _arguments_class()(**known)
    try:
        yield
    finally:
        vars(model)["_auto_config"] = before


def _arguments_class() -> Any:
    return _private("keras.src.saving.serialization_lib", "SerializableDict")


def constructor_arguments(value: Any) -> Any:
    """Return the arguments, if this is the object in which a subclass keeps those. Else None."""
    return value.config if isinstance(value, _arguments_class()) else None


def output_loss_names(network: keras.Model) -> set[str]:
    """Return the names under which Keras logs the loss of each of several outputs."""
    compiled = _private(network, "_compile_loss")
    return {metric.name for metric in compiled.metrics} if compiled else set()


def disable_own_ddp(network: keras.Model) -> None:
    """Stop Keras on torch from talking to the other ranks by itself, even in `predict`."""
    if keras.backend.backend() == "torch":
        own_result = _private("keras.src.trainers.trainer", "BaseTrainer.get_metrics_result")
        vars(network)["_initialize_ddp"] = lambda: None
        vars(network)["get_metrics_result"] = lambda: own_result(network)


def input_structure(network: keras.Model) -> Any:
    """Return the `Input`s as a functional or built sequential model has them, or else None."""
    functional = getattr(network, "_functional", None) or network
    return getattr(functional, "_inputs_struct", None)


def output_layers(network: keras.Model) -> list[Any]:
    return [
        _private(tensor, "_keras_history.operation") for tensor in getattr(network, "outputs", [])
    ]


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def is_probability(tensor: Any) -> bool:
    """Whether it is the result of a softmax or sigmoid, on which Keras notes the logits."""
    return hasattr(tensor, "_keras_logits")


def direction(metric: keras.Metric) -> str | None:
    return getattr(metric, "_direction", None)


def wrapper_arguments(metric: keras.metrics.MeanMetricWrapper) -> dict[str, Any]:
    return {
        "fn": _private(metric, "_fn"),
        "name": metric.name,
        "dtype": metric.dtype,
        **_private(metric, "_fn_kwargs"),
    }


def wrapped_function(value: Any) -> dict[str, Any]:
    """Return the function within a metric or a loss that wraps one, and its arguments."""
    return {name: vars(value)[name] for name in ("_fn", "_fn_kwargs") if name in vars(value)}


def inner_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Return the optimizer within one that scales the loss, and any other as it is."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def learning_rate(optimizer: keras.Optimizer) -> Any:
    """Return the learning rate as a number, or the schedule itself."""
    rate = _private(optimizer, "_learning_rate")
    return rate if callable(rate) else float(keras.ops.convert_to_numpy(rate))


def without_decay(optimizer: keras.Optimizer) -> tuple[bool, str | None]:
    """Return whether weight decay leaves out single variables, and the names that it skips."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return bool(getattr(optimizer, "_exclude_from_weight_decay", ())), pattern and pattern.pattern


def scoped_objects() -> dict[str, Any]:
    """Return the objects of the innermost `custom_object_scope`."""
    get = _private("keras.src.backend.common.global_state", "get_global_attribute")
    return get("custom_objects_scope_dict", {})


def config_of(network: keras.Model) -> Any:
    """Return the model's config as an archive would hold it."""
    return json.loads(_saving("_serialize_model_as_json")(network)[0])


def copy_of(network: keras.Model, config: Any) -> keras.Model:
    """Copy a model as if through an archive. TensorFlow shares the memory until one side writes."""
    copy = _saving("_model_from_config")(json.dumps(config), None, compile=False, safe_mode=False)
    weights, assets = _variable_store(), _saving("DiskIOStore")("assets", mode="w")
    with closing(assets):
        _saving("_save_state")(network, weights, assets, "", set())
        for error in _load_state(copy, weights, assets):
            raise error
    return copy


def _variable_store() -> Any:
    """Make a store that holds what layers save, by their paths, and writes no file."""

    class Variables(_saving("H5IOStore")):  # type: ignore[misc]
        def __init__(self) -> None:
            self.by_path: dict[str, dict[str, Any]] = {}

        def __bool__(self) -> bool:
            return True

        def has_path(self, path: str) -> bool:
            return any(f"{each}/".startswith(f"{path}/") for each in self.by_path)

        def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
            return self.by_path.setdefault(path, {})

        def get(self, path: str) -> dict[str, Any]:
            saved = self.by_path.get(path, {}).items()
            return {key: v if isinstance(v, keras.Variable) else np.array(v) for key, v in saved}

    return Variables()


def load_state(network: keras.Model, archive: zipfile.ZipFile) -> list[str]:
    """Load weights and vocabularies from an archive, and return what went wrong."""
    weights = _saving("H5IOStore")("model.weights.h5", archive, mode="r")
    assets = _saving("DiskIOStore")("assets", archive=archive, mode="r")
    with closing(weights), closing(assets):
        return list(map(str, _load_state(network, weights, assets)))


def _load_state(network: keras.Model, weights: Any, assets: Any) -> list[Exception]:
    errors: dict[int, tuple[Any, Exception]] = {}
    found = {"visited_saveables": set[int](), "failed_saveables": set[int]()}
    _saving("_load_state")(network, weights, assets, "", error_msgs=errors, **found)
    return [error for _, error in errors.values()]


def global_seed_generator() -> keras.random.SeedGenerator:
    """Return the generator from which `keras.random` draws where it is given no seed."""
    return _private("keras.src.random.seed_generator", "global_seed_generator")()


def remembers_arguments(layer: keras.Layer) -> bool:
    return _private(layer, "_auto_config") is not None
