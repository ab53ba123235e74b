"""The paths of a nest's leaves, which Keras 3.5 has no function for."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import keras


def flatten_with_path(nest: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """Use Keras's own where there is one, since saved models have its paths as their keys."""
    return getattr(keras.tree, "flatten_with_path", walk)(nest)


def walk(nest: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """List the leaves in the order of `keras.tree.flatten`, each after the keys that lead to it."""
    if not keras.tree.is_nested(nest):
        return [((), nest)]
    if isinstance(nest, Mapping):
        keys = list(nest) if isinstance(nest, OrderedDict) else sorted(nest)
        parts = [(key, nest[key]) for key in keys]
    else:
        parts = list(enumerate(nest))
    return [((key, *path), leaf) for key, part in parts for path, leaf in walk(part)]
