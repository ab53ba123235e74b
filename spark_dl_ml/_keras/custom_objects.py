"""Finds the classes and functions of the user's that a Keras object's config refers to."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import keras

from spark_dl_ml._keras import internals

# Describing an object changes it for a moment, and CrossValidator fits from several threads.
LOCK = threading.RLock()


def scope(objects: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """Enter Keras's custom object scope, keeping the objects of the scope around it."""
    return keras.saving.custom_object_scope(internals.scoped_objects() | dict(objects))


def look_up(given: Any, get: Callable[[Any], Any]) -> Any:
    """Resolve a loss or a metric with Keras's `get`, the user's own names first. Else None."""
    registered = isinstance(given, str) and keras.saving.get_registered_object(given)
    try:
        return get(registered or given)
    except (TypeError, ValueError):
        return None


def describe(root: Any, serialize: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
    """Return the config of `root` that `serialize` gives, and the objects needed to rebuild it.

    A config refers to code by name, so during the call duplicate names are made unique. Lambdas get
    names too, since Keras would otherwise save them without the variables that they use.
    """
    with LOCK, ExitStack() as stack:
        found = list({id(each): each for each in code_in(root)}.values())
        taken = {each.__name__ for each in found if is_from_keras(each)}
        named: dict[str, Any] = {}
        for each in (each for each in found if not is_from_keras(each)):
            name = keras.saving.get_registered_name(each)
            if name in taken or each.__name__ == "<lambda>":
                stack.callback(setattr, each, "__name__", each.__name__)
                name = each.__name__ = f"{each.__name__.strip('<>')}_{len(named)}"
            taken.add(name)
            named[name] = each
            named.setdefault(keras.saving.get_registered_name(each), each)
        config = serialize()
    words = {leaf for leaf in keras.tree.flatten(config) if isinstance(leaf, str)}
    # A subclass's constructor may use a registered name that no config shows.
    registered = {
        name: each
        for name, each in keras.saving.get_custom_objects().items()
        if not is_from_keras(each) and (name in words or any(each is other for other in found))
    }
    used = {name: each for name, each in named.items() if name in words}
    return config, internals.scoped_objects() | registered | used


def code_in(root: Any) -> Iterator[Any]:
    """Yield the classes of all that has a config within `root`, and the functions in them."""
    seen, waiting = set(), [root]
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if inspect.isfunction(item) or inspect.isclass(item):
            if not inspect.ismethod(getattr(item, "__wrapped__", None)):  # Not Keras's `build`.
                yield item
        elif isinstance(item, Mapping):
            waiting += item.values()
        elif isinstance(item, list | tuple | set):
            waiting += item
        elif hasattr(type(item), "get_config") and hasattr(item, "__dict__"):
            yield type(item)
            waiting += vars(item).values()
        elif arguments := internals.constructor_arguments(item):
            waiting.append(arguments)


def is_from_keras(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] == "keras"
