"""Which output a label trains, and how much each of its classes weighs."""

import json
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from spark_dl_ml._data.columns import Column, Shape
from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._errors import ConfigError, DataError, suggest
from spark_dl_ml._network.heads import Head

# With more classes than this, of which hardly any occur, the labels are codes and not indices.
_MANY_CLASSES = 1 << 16
_MOST_CLASSES_PER_SEEN = 100


def heads_for(labels: Sequence[Column], heads: Sequence[Head]) -> list[Head]:
    """Give each label the output with its name. The others take the rest in order."""
    if len(heads) < len(labels):
        raise ConfigError(
            f"labelCols has {len(labels)} labels, but the model returns {len(heads)} outputs. "
            "Return a tuple or dict with one for each, or join the labels into one Vector."
        )
    by_key = {head.key: head for head in heads if not head.key.isdigit()}
    named = [by_key.get(label.name) for label in labels]
    rest = (head for head in heads if head not in named)
    return [head or next(rest) for head in named]


def count_classes(label: Column, shape: Shape, manifest: Manifest) -> int:
    values = manifest.ranges.get(label.key)
    if label.num_classes:
        return label.num_classes
    if shape or values is None or values.fraction is not None:
        return prod(shape)
    return max(2, int(values.extremes[-1]) + 1)


def check_classes_occur(label: Column, shape: Shape, manifest: Manifest) -> None:
    """Refuse a stray label, before a network gets an output for each number up to that."""
    values, count = manifest.ranges.get(label.key), count_classes(label, shape, manifest)
    if values is None or label.num_classes or shape or count <= _MANY_CLASSES:
        return
    seen = len(values.distinct) if values.distinct else count_rows(manifest.train)
    below_highest = max(0, values.extremes[-2:][0]) + 2
    if count > _MOST_CLASSES_PER_SEEN * min(seen, below_highest):
        raise DataError(
            f"Label column {label.name!r} holds {count - 1}, so the model would get {count:,} "
            "outputs, of which hardly any occur. Correct that label, index the classes with "
            "StringIndexer, or for a regression set task='regression'."
        )


def looks_like_classes(label: Column, shape: Shape, manifest: Manifest) -> bool:
    values = manifest.ranges.get(label.key)
    is_index = values is not None and values.fraction is None and values.extremes[0] >= 0
    return bool(label.num_classes) or (is_index and not shape)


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
