"""Numbers the classes of a label that holds strings, booleans or whole numbers."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.manifest import Manifest, ValueRange
from spark_dl_ml._errors import DataError

# Whole numbers from 0 are their own indices, as long as that leaves no more than so many unused.
_MOST_GAPS = 50


def indexed(label: Column, manifest: Manifest) -> tuple[Column, Manifest, list[str]]:
    """Return the label as a column of indices, the manifest with those counted, and warnings."""
    manifest.profile.check_classes(label)
    values, warnings = sorted(manifest.profile.classes), []
    is_number = label.dtype not in ("string", "bool")
    if is_number and (odd := [each for each in values if each != int(each)]):
        raise DataError(
            f"Label column {label.name!r} holds {odd[0]}, but classes are strings, booleans or "
            "whole numbers. To predict a number, use TabularRegressor."
        )
    if len(values) < 2:
        raise DataError(
            f"Label column {label.name!r} is {values[0]!r} in every row, but a classifier needs "
            "two classes or more."
        )
    is_indexed = is_number and 0 <= values[0] <= values[-1] < len(label.class_names or ())
    names = label.class_names if is_indexed else None
    if names or (is_number and values[0] == 0 and values[-1] < 2 * len(values) + _MOST_GAPS):
        values = list(map(type(values[0]), range(len(names) if names else int(values[-1]) + 1)))
    elif is_number:
        warnings.append(
            f"The classes in {label.name!r} are not numbered from 0, so prediction is an index "
            "into the model's labels. Give an evaluator predictedLabel, cast to a double."
        )
    label = replace(
        label,
        kind="scalar",
        dtype="int64",
        shape=(),
        free_type=None,
        num_classes=len(values),
        class_values=tuple(values),
        class_names=names or tuple(map(str, values)),
    )
    places: dict[Any, int] = {value: index for index, value in enumerate(values)}
    counts = manifest.profile.counts[label.key].to_pydict().values()
    manifest = replace(
        manifest,
        ranges=manifest.ranges | {label.key: ValueRange.of(np.arange(len(values)))},
        class_counts=Counter({places[v]: n for v, n in zip(*counts, strict=True)}),
    )
    return label, manifest, warnings
