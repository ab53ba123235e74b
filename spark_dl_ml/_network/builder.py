"""Turns the `model` Param into a network of our own, sized for the data."""

import inspect
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from spark_dl_ml._errors import ConfigError, suggest, summarize
from spark_dl_ml._network.framework import Framework
from spark_dl_ml._network.seeds import seed_python

FILLED_IN = ("input_shapes", "num_classes", "data_summary")

# Random state belongs to the process, and CrossValidator fits from several threads.
_RANDOM_STATE = threading.RLock()


@dataclass(frozen=True)
class NetworkBuilder:
    framework: Framework
    model: Any
    params: dict[str, Any]
    seed: int
    spills: bool = False
    """Whether the weights may be too large for this process, and so stay on disk."""

    def __post_init__(self) -> None:
        if self.framework.is_network(self.model):
            if self.params:
                raise ConfigError(
                    "modelParams is set, but model is already built. Pass its class, or a "
                    "function that builds it, as model."
                )
        elif not callable(self.model):
            raise ConfigError(
                f"model must be a {self.framework.name} network, or a class or function that "
                f"builds one, but is {type(self.model).__name__}."
            )
        else:
            check_keywords("modelParams", self.params, self.model)

    @property
    def needs(self) -> set[str]:
        """The arguments that must be filled in from the data."""
        if self.framework.is_network(self.model):
            return set()
        return set(FILLED_IN) & set(_parameters(self.model)) - set(self.params)

    def build(self, facts: dict[str, Any]) -> Any:
        with self.framework.spilling() if self.spills else nullcontext():
            return self._build(facts)

    def widen(self, network: Any) -> None:
        with self.framework.spilling() if self.spills else nullcontext():
            self.framework.widen(network)

    def _build(self, facts: dict[str, Any]) -> Any:
        if self.framework.is_network(self.model):
            return self.framework.copy(self.model)
        arguments = {name: facts[name] for name in self.needs} | self.params
        try:
            with self.seeded():
                network = self.framework.adopt(self.model(**arguments))
        except Exception as error:
            raise ConfigError(
                f"Calling model with {_brief(arguments)} failed. {summarize(error)}"
            ) from error
        if not self.framework.is_network(network):
            raise ConfigError(
                f"model must return a {self.framework.name} network, but returned "
                f"{type(network).__name__}."
            )
        # The function may have returned a network that the user still holds.
        return self.framework.copy(network)

    @contextmanager
    def seeded(self) -> Iterator[None]:
        with _RANDOM_STATE, self.framework.seeded(self.seed):
            before = random.getstate(), np.random.get_state()
            seed_python(self.seed)
            try:
                yield
            finally:
                random.setstate(before[0])
                np.random.set_state(before[1])


def check_keywords(
    param: str, keywords: Sequence[str] | dict[str, Any], function: Any, strict: bool = False
) -> None:
    """Refuse a keyword that `function` does not take. `strict` distrusts its `**kwargs`."""
    known = _parameters(function)
    if not known and inspect.isbuiltin(function):
        return
    if not strict and any(each.kind == each.VAR_KEYWORD for each in known.values()):
        return
    for keyword in keywords:
        if keyword not in known:
            name = getattr(function, "__name__", "the function")
            advice = suggest(keyword, known) if known else "It takes no arguments."
            raise ConfigError(f"{param} has {keyword!r}, which {name} does not take. {advice}")


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:
        return {}


def _brief(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={str(value)[:60]}" for name, value in arguments.items()) or "nothing"
