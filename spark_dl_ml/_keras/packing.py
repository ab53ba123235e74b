"""A model as two files: a `.keras` archive, and a pickle of the user's code and other objects."""

import inspect
import io
import json
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from operator import methodcaller
from pkgutil import resolve_name
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

from spark_dl_ml._errors import ConfigError, suggest, summarize
from spark_dl_ml._keras import custom_objects, internals, subclasses
from spark_dl_ml._keras.backend import backend, on_cpu
from spark_dl_ml._network import pickling
from spark_dl_ml._storage.lazy_files import Files

_NAMED = {
    name.lower(): cls
    for name, cls in vars(keras.optimizers).items()
    if isinstance(cls, type)
    and issubclass(cls, keras.Optimizer)
    and cls not in (keras.Optimizer, LossScaleOptimizer)
}

MODEL_FILE = "model.keras"

ModelMetadata = dict[str, Any]
"""What a `.keras` archive does not keep: see `_describe`."""

_PUBLIC_MODULES = (
    *("", ".activations", ".callbacks", ".constraints", ".initializers", ".layers"),
    *(".losses", ".metrics", ".optimizers", ".optimizers.schedules", ".regularizers"),
)


@dataclass(frozen=True)
class KerasOptimizerSpec:
    """An optimizer's settings without its state. The fields' names are part of the saved format."""

    cls: type[keras.Optimizer]
    settings: dict[str, Any] = field(default_factory=dict)
    no_decay: str | None = None
    """The pattern of names that `exclude_from_weight_decay` was given."""
    loss_scaling: dict[str, Any] | None = None

    @classmethod
    def of(cls, given: Any) -> "KerasOptimizerSpec":
        if isinstance(given, str):
            name = given.lower().replace("_", "")
            if name not in _NAMED:
                raise ConfigError(f"Unknown optimizer {given!r}. {suggest(given, _NAMED)}")
            return cls(_NAMED[name])
        if isinstance(given, type) and issubclass(given, keras.Optimizer):
            return cls(given)
        if isinstance(given, LossScaleOptimizer):
            scaling = {
                key: getattr(given, key) for key in ("initial_scale", "dynamic_growth_steps")
            }
            return replace(cls.of(given.inner_optimizer), loss_scaling=scaling)
        if not isinstance(given, keras.Optimizer):
            raise ConfigError(
                f"optimizer must be a name, or a Keras class or instance, not {given!r}."
            )
        by_variable, no_decay = internals.without_decay(given)
        if by_variable:
            raise ConfigError(
                "The optimizer's exclude_from_weight_decay has a var_list, but workers train "
                "copies of those variables. Give var_names instead."
            )
        # On torch, a stock optimizer is a subclass that belongs to that backend.
        kind = next(
            c for c in type(given).__mro__ if not c.__module__.startswith("keras.src.backend")
        )
        return cls(
            kind, given.get_config() | {"learning_rate": internals.learning_rate(given)}, no_decay
        )

    def changed(self, **settings: Any) -> "KerasOptimizerSpec":
        return replace(self, settings=self.settings | settings)

    def build(self) -> keras.Optimizer:
        try:
            optimizer = self.cls(**self.settings)
        except Exception as error:
            raise ConfigError(
                f"Cannot make optimizer {self.cls.__name__}. Check optimizerParams, learningRate "
                f"and maxGradNorm. {summarize(error)}"
            ) from error
        if self.no_decay:
            optimizer.exclude_from_weight_decay(var_names=[self.no_decay])
        return (
            LossScaleOptimizer(optimizer, **self.loss_scaling) if self.loss_scaling else optimizer
        )


def pack(network: keras.Model | None, extras: dict[str, Any]) -> Files:
    if network is None:
        return {pickling.CODE_FILE: KerasPickler.dumps((None, extras), "A Param")}
    archive, metadata = _save(network)
    return {
        MODEL_FILE: archive,
        pickling.CODE_FILE: KerasPickler.dumps((metadata, extras), "model"),
    }


def unpack(files: Files) -> tuple[keras.Model | None, ModelMetadata, dict[str, Any]]:
    """Return the model if there is one, its metadata, and the extras."""
    metadata, extras = KerasUnpickler.loads(files[pickling.CODE_FILE])
    return metadata and _load(bytes(files[MODEL_FILE]), metadata), metadata, extras


@on_cpu()
def restore(network: keras.Model, files: Files) -> None:
    with zipfile.ZipFile(io.BytesIO(bytes(files[MODEL_FILE]))) as archive:
        shapes = json.loads(archive.read("config.json")).get("build_config")
        if shapes and not network.built:
            network.build_from_config(shapes)
        errors = internals.load_state(network, archive)
    if errors:
        raise ConfigError(f"model does not match the saved weights. {errors[0][:600]}")


def duplicate(network: keras.Model) -> tuple[keras.Model, ModelMetadata]:
    """Copy a model as saving and loading would, without an archive of the weights in between."""
    config, metadata, guessed = _describe(network, partial(internals.config_of, network))
    metadata = copied(metadata, "model")
    copy = _rebuild(partial(internals.copy_of, network, config), metadata)
    if guessed:
        subclasses.check_same(network, copy)
    return copy, metadata


def copied(value: Any, what: str) -> Any:
    """Copy objects of the user's as sending them to a worker would."""
    return KerasUnpickler.loads(KerasPickler.dumps(value, what))


def _save(network: keras.Model) -> tuple[bytes, ModelMetadata]:
    def save() -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not yet been built")
            internals.save_model(network, file)
        with zipfile.ZipFile(file) as archive:
            return json.loads(archive.read("config.json"))

    with tempfile.TemporaryFile() as file:  # Keras holds a copy of the weights while it writes.
        _, metadata, guessed = _describe(network, save)
        file.seek(0)
        content = file.read()
    if guessed:
        subclasses.check_same(network, _load(content, metadata))
    return content, metadata


def _describe(
    network: keras.Model, serialize: Callable[[], Any]
) -> tuple[Any, ModelMetadata, bool]:
    """Return the config, the metadata, and whether a subclass's arguments had to be guessed."""

    def without_optimizers() -> Any:
        with uncompiled(network):
            return serialize()

    with (
        _explained("saved"),
        custom_objects.LOCK,
        subclasses.with_arguments_from_attributes(network) as guessed,
    ):
        config, objects = custom_objects.describe(network, without_optimizers)
    metadata = {
        "objects": objects,
        # Compiled on one backend, an archive does not open on another.
        "compile": internals.compile_arguments(network),
        "xla": internals.asks_for_xla(network),
        # A subclass's constructor makes its layers anew: under the global policy, and trainable.
        "policy": network.dtype_policy.name,
        "frozen": [not layer.trainable for layer in internals.all_layers(network)],
    }
    return config, metadata, guessed


def _load(archive: bytes, metadata: ModelMetadata) -> keras.Model:
    return _rebuild(partial(internals.load_model, io.BytesIO(archive)), metadata)


def _rebuild(load: Callable[[], keras.Model], metadata: ModelMetadata) -> keras.Model:
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(metadata["policy"])
    try:
        with _explained("rebuilt from its config"), custom_objects.scope(metadata["objects"]):
            with subclasses.noting_arguments(), subclasses.building_parts():
                network = load()
            if metadata["compile"] and not overrides_compile(network):
                network.compile(**metadata["compile"])
    finally:
        keras.config.set_dtype_policy(policy)
    layers = internals.all_layers(network)
    if len(layers) == len(metadata["frozen"]):
        for layer, frozen in zip(layers, metadata["frozen"], strict=True):  # Outer ones come first.
            if layer.trainable == frozen:
                layer.trainable = not frozen
    return network


def overrides_compile(network: keras.Model) -> bool:
    return type(network).compile is not keras.Model.compile


@contextmanager
def uncompiled(network: keras.Model) -> Iterator[None]:
    """Hides each optimizer, with its state, and each loss from Keras's `save`."""
    with ExitStack() as stack:
        for layer in internals.all_layers(network):
            if internals.compile_arguments(layer):
                stack.callback(vars(layer).update, compiled=True, optimizer=layer.optimizer)
                vars(layer).update(compiled=False, optimizer=None)
        yield


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, TypeError) and cause.__context__:  # Each quotes a whole config.
            cause = cause.__context__
        raise ConfigError(
            f"model cannot be {what}, which is how Keras models reach the workers. A layer or "
            "model whose constructor takes more than plain values needs get_config and "
            "from_config, and so does an instance of a Model subclass that keeps its arguments "
            f"under other names. What they use by name goes into customObjects. {summarize(cause)}"
        ) from error


class KerasPickler(pickling.Pickler):
    """Pickles Keras's objects by their settings and public names, which any backend reads."""

    def persistent_id(self, value: object) -> tuple[Any, ...] | None:
        if isinstance(value, keras.Model):
            return ("model", *_save(value))
        if isinstance(value, keras.Optimizer):
            return ("optimizer", vars(KerasOptimizerSpec.of(value)))
        if type(value) is keras.metrics.MeanMetricWrapper:
            return None  # From a config, a name that is also its function's becomes that function.
        if isinstance(value, keras.Metric) and _describes_itself(value):
            serialize = partial(keras.saving.serialize_keras_object, value)
            return ("config", *custom_objects.describe(value, serialize))
        return None

    def reducer_override(self, value: Any) -> Any:
        if name := _public_names().get(id(value)):
            return resolve_name, (name,)
        if type(value) is keras.metrics.MeanMetricWrapper:
            wrapper: Any = type(value)
            return partial(wrapper, **internals.wrapper_arguments(value)), ()
        if isinstance(value, keras.Metric):
            metric: Any = type(value)
            return partial(metric, **_constructor_arguments(value)), ()
        if isinstance(value, keras.Loss) and id(type(value)) in _public_names():
            return methodcaller("from_config", value.get_config()), (type(value),)
        if isinstance(value, keras.Loss):  # Keras's own way would drop what has no config.
            return object.__new__, (type(value),), vars(value)
        if isinstance(value, keras.callbacks.Callback):  # It may remember an earlier fit's model.
            return object.__new__, (type(value),), vars(value) | {"_model": None}
        return backend().reduce_on_cpu(value) or super().reducer_override(value)


class KerasUnpickler(pickling.Unpickler):
    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        kind, *details = reference
        if kind == "model":
            return _load(*details)
        if kind == "optimizer":
            return KerasOptimizerSpec(**details[0]).build()
        with custom_objects.scope(details[1]):
            return keras.saving.deserialize_keras_object(details[0], safe_mode=False)


@cache
def _public_names() -> dict[int, str]:
    return {
        id(member): f"keras{module}:{name}"
        for module in _PUBLIC_MODULES
        for name, member in vars(resolve_name(f"keras{module}")).items()
        if (inspect.isclass(member) or inspect.isfunction(member)) and not name.startswith("_")
    }


def _describes_itself(metric: keras.Metric) -> bool:
    """Whether the class that wrote its constructor, or a subclass, also wrote `get_config`."""
    owners = (vars(cls) for cls in type(metric).__mro__)
    return "get_config" in next(own for own in owners if {"__init__", "get_config"} & own.keys())


def _constructor_arguments(metric: keras.Metric) -> dict[str, Any]:
    parameters = inspect.signature(type(metric)).parameters.values()
    names = [
        each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if any(each.kind == each.VAR_KEYWORD for each in parameters):
        names.append("name")
    known = metric.get_config() | {
        name: getattr(metric, name) for name in names if hasattr(metric, name)
    }
    if missing := [name for name in names if name not in known]:
        raise ConfigError(
            f"Metric {type(metric).__name__} cannot be sent to the workers without a get_config "
            f"that returns {missing}. Add one."
        )
    return {name: known[name] for name in names}
