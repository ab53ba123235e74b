"""Which output a label trains, and how large a builder is to make that output."""

from collections.abc import Sequence
from math import prod

from spark_dl_ml._core.heads import Head
from spark_dl_ml._data.columns import Column, Shape
from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._errors import ConfigError, DataError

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
