"""Turns `classWeight` into a weight for each class's index."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._errors import ConfigError, suggest
from spark_dl_ml._network.heads import Head

_MOST_CLASSES = 1 << 24


def weights_by_class(
    given: Any, labels: Sequence[Column], heads: Sequence[Head], manifest: Manifest | None
) -> np.ndarray:
    if len(labels) != 1 or any(head.task in ("regression", "multilabel") for head in heads):
        found = f"task is {heads[0].task!r}" if len(labels) == 1 else f"there are {len(labels)}"
        raise ConfigError(f"classWeight needs one label of classes, but {found}. Use weightCol.")
    label = labels[0]
    if given == "balanced":
        weights = _balanced(label, manifest)
    else:
        weights = {_index(key, label): weight for key, weight in given.items()}
    known = (head.width for head in heads if head.task == "classification")
    classes = next(known, label.num_classes or _MOST_CLASSES)
    if max(weights, default=0) >= classes:
        raise ConfigError(
            f"classWeight has class {max(weights)}, but the classes are 0 to {classes - 1}."
        )
    result = np.ones(max(weights, default=0) + 1)
    result[list(weights)] = list(weights.values())
    return result


def _balanced(label: Column, manifest: Manifest | None) -> Mapping[int, float]:
    """Give each class of the training rows the same weight in all, as scikit-learn does."""
    if label.kind == "made":
        raise ConfigError(
            "classWeight 'balanced' counts the classes in a column, but preprocess makes the "
            "label. Give a dict by class."
        )
    counts = manifest.class_counts if manifest else {}
    rows = sum(counts.values())
    return {each: rows / (len(counts) * count) for each, count in counts.items()}


def _index(key: Any, label: Column) -> int:
    """Read a key as a class's index or its name. JSON has turned every index into text."""
    if label.class_values:
        return _index_of_value(key, label.class_values, label)
    names, text = label.class_names or (), str(key).removesuffix(".0")
    index = int(key) if isinstance(key, bool) else int(text) if text.isdecimal() else None
    if isinstance(key, str) and key in names:
        if index not in (None, names.index(key)):
            raise ConfigError(
                f"classWeight has {key!r}, which is both an index and the name of class "
                f"{names.index(key)}. Give indices as numbers, or use weightCol."
            )
        return names.index(key)
    if index is None:
        advice = suggest(key, names) if names else "Classes are whole numbers from 0."
        raise ConfigError(f"classWeight has {key!r}, which is no class of {label.name!r}. {advice}")
    return index


def _index_of_value(key: Any, values: Sequence[Any], label: Column) -> int:
    """Read a key as one of a label's own values, or as that value in JSON's text."""
    for index, value in enumerate(values):
        if key in (value, json.dumps(value), json.dumps(value).removesuffix(".0")):
            return index
    advice = suggest(key, map(str, values))
    raise ConfigError(f"classWeight has {key!r}, which is no class of {label.name!r}. {advice}")
