"""Makes a network of our own from the `model` Param: a network, a class or a function."""

import inspect
from collections.abc import Sequence
from typing import Any

from spark_dl_ml._errors import ConfigError, suggest, summarize
from spark_dl_ml._network.framework import Framework
from spark_dl_ml._network.seeds import seeded


def check_model(framework: Framework, model: Any, params: dict[str, Any]) -> None:
    if framework.is_network(model):
        if params:
            raise ConfigError(
                "modelParams is set, but model is already built. Pass its class, or a "
                "function that builds it, as model."
            )
    elif not callable(model):
        raise ConfigError(
            f"model must be a {framework.name} network, or a class or function that "
            f"builds one, but is {type(model).__name__}."
        )
    else:
        check_keywords("modelParams", params, model)


def build_network(framework: Framework, model: Any, arguments: dict[str, Any], seed: int) -> Any:
    if framework.is_network(model):
        return framework.copy(model)
    try:
        with seeded(framework, seed):
            network = framework.adopt(model(**arguments))
    except Exception as error:
        raise ConfigError(
            f"Calling model with {_brief(arguments)} failed. {summarize(error)}"
        ) from error
    if not framework.is_network(network):
        raise ConfigError(
            f"model must return a {framework.name} network, but returned {type(network).__name__}."
        )
    # The function may have returned a network that the user still holds.
    return framework.copy(network)


def check_keywords(
    param: str, keywords: Sequence[str] | dict[str, Any], function: Any, strict: bool = False
) -> None:
    """Refuse a keyword that `function` does not take. `strict` distrusts its `**kwargs`."""
    known = parameters_of(function)
    if not known and inspect.isbuiltin(function):
        return
    if not strict and any(each.kind == each.VAR_KEYWORD for each in known.values()):
        return
    for keyword in keywords:
        if keyword not in known:
            name = getattr(function, "__name__", "the function")
            advice = suggest(keyword, known) if known else "It takes no arguments."
            raise ConfigError(f"{param} has {keyword!r}, which {name} does not take. {advice}")


def parameters_of(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:
        return {}


def _brief(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={str(value)[:60]}" for name, value in arguments.items()) or "nothing"
