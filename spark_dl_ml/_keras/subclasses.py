"""Keeps the constructor arguments of a Model subclass that has no `get_config`.

Keras notes those of a layer. A model it saves as if it had been made with the defaults, so a copy
of `Net(dropout=0.5)` would silently be another network.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import keras

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._keras import custom_objects, internals

_NOTED = "_arguments_are_noted"
_PARTS = "_arguments_with_layers"
# Attributes that say what has happened to a layer, and not how it was made.
_STATE = ("name", "built", "compiled", "loss", "training", "steps_per_execution", "supports_jit")
_STATE_SUFFIXES = ("_function", "stop_training", "stop_evaluating", "stop_predicting")


@dataclass(frozen=True)
class _Parts:
    """Arguments that are not all plain, such as a VAE's encoder and decoder. Keras drops these."""

    arguments: dict[str, Any]


@contextmanager
def building_parts() -> Iterator[None]:
    """Have a model without `from_config` get the layers in its config as layers, for a block."""

    def from_config(cls: Any, config: dict[str, Any], custom_objects: Any = None) -> Any:
        if not _is_graph(config):
            config = config | {name: _built(config[name]) for name in config.keys() - {"dtype"}}
        return stock.__func__(cls, config, custom_objects)

    with custom_objects.LOCK:
        stock = vars(keras.Model)["from_config"]
        keras.Model.from_config = classmethod(from_config)
        try:
            yield
        finally:
            keras.Model.from_config = stock


def _is_graph(config: dict[str, Any]) -> bool:
    return {"layers", "input_layers", "output_layers"} <= config.keys()


def _built(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_built, value))
    is_object = isinstance(value, dict) and {"class_name", "config"} <= value.keys()
    return keras.saving.deserialize_keras_object(value, safe_mode=False) if is_object else value


@contextmanager
def noting_arguments() -> Iterator[None]:
    """Models that are made in this block remember their arguments, as layers do."""

    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if custom_objects.is_from_keras(cls):
            return stock.__func__(cls, *args, **kwargs)
        model = super(keras.Model, cls).__new__(cls, *args, **kwargs)
        vars(model)[_NOTED] = True
        if not internals.remembers_arguments(model):
            with suppress(TypeError):
                given = inspect.signature(cls.__init__).bind(None, *args, **kwargs).arguments
                vars(model)[_PARTS] = _Parts(
                    {n: given[n] for n in _parameters(model) if n in given}
                )
        return model

    with custom_objects.LOCK:
        stock = vars(keras.Model)["__new__"]
        keras.Model.__new__ = staticmethod(new)
        try:
            yield
        finally:
            keras.Model.__new__ = stock


@contextmanager
def with_arguments_from_attributes(network: keras.Model) -> Iterator[bool]:
    """Take models' attributes for their arguments of those names. Yields whether any needs it."""
    unnoted = [each for each in internals.all_layers(network) if _has_lost_arguments(each)]
    with ExitStack() as stack:
        for model in unnoted:
            kept = {name: vars(model)[name] for name in _parameters(model) if name in vars(model)}
            plain = {name: value for name, value in kept.items() if _is_plain(value, keras.Layer)}
            stack.enter_context(internals.with_arguments(model, plain))
        stack.enter_context(with_noted_parts(network))
        yield bool(unnoted)


@contextmanager
def with_noted_parts(network: keras.Layer) -> Iterator[None]:
    """Have `get_config` give the noted arguments that Keras drops, for a block."""
    with ExitStack() as stack:
        for model in internals.all_layers(network):
            if _PARTS in vars(model):
                stack.enter_context(internals.with_arguments(model, vars(model)[_PARTS].arguments))
        yield


def check_same(network: keras.Model, copy: keras.Model) -> None:
    ours, theirs = internals.all_layers(network), internals.all_layers(copy)
    if len(ours) != len(theirs) or not all(map(_is_alike, ours, theirs)):
        raise ConfigError(
            f"A copy of this {type(network).__name__} has other settings, because Keras does not "
            "remember the arguments of a Model subclass. Keep each in an attribute of its name, "
            "add get_config, or pass the class as model and the arguments as modelParams."
        )


def _has_lost_arguments(layer: keras.Layer) -> bool:
    if not isinstance(layer, keras.Model) or custom_objects.is_from_keras(type(layer)):
        return False
    stock_config = custom_objects.is_from_keras(type(layer).get_config)
    return stock_config and _NOTED not in vars(layer) and bool(_parameters(layer))


def _parameters(model: keras.Model) -> list[str]:
    if custom_objects.is_from_keras(type(model).__init__):
        return []
    _, *parameters = inspect.signature(type(model).__init__).parameters.values()
    named = (
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )
    return [each.name for each in named if each.name != "name"]


def _is_alike(layer: keras.Layer, copy: keras.Layer) -> bool:
    ours, theirs = _settings(layer), _settings(copy)
    return type(layer) is type(copy) and all(theirs.get(k, v) == v for k, v in ours.items())


def _settings(layer: keras.Layer) -> dict[str, Any]:
    visible = {
        name: value.__name__ if inspect.isfunction(value) else value
        for name, value in vars(layer).items()
        if not name.startswith("_") and name not in _STATE and not name.endswith(_STATE_SUFFIXES)
    }
    return {name: keras.tree.flatten(value) for name, value in visible.items() if _is_plain(value)}


def _is_plain(value: Any, *others: type) -> bool:
    return all(
        isinstance(leaf, (str, int, float, type(None), *others))
        for leaf in keras.tree.flatten(value)
    )
