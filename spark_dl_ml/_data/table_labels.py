"""Numbers the classes of a label that holds strings, booleans or whole numbers."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.manifest import Manifest, ValueRange
from spark_dl_ml._data.table_cells import folded, to_numbers
from spark_dl_ml._errors import DataError

# Whole numbers from 0 are their own indices, as long as that leaves no more than so many unused.
_MOST_GAPS = 50
# With fewer rows, a feature can match the classes by chance, as an id does.
_ROWS_PER_CLASS = 10


def indexed(label: Column, manifest: Manifest) -> tuple[Column, Manifest]:
    """Return the label as a column of indices, and the manifest with those counted."""
    manifest.profile.check_classes(label)
    values = sorted(manifest.profile.classes)
    counts = dict(zip(*manifest.profile.counts[label.key].to_pydict().values(), strict=True))
    if label.dtype == "string":
        _check_spellings(label.name, values, counts)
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
    manifest = replace(
        manifest,
        ranges=manifest.ranges | {label.key: ValueRange.of(np.arange(len(values)))},
        class_counts=Counter({places[v]: n for v, n in counts.items()}),
    )
    return label, manifest


def _check_spellings(name: str, values: list[str], counts: dict[str, int]) -> None:
    """Refuse strings that may or may not be classes. Unlike a feature's, they are the answer."""
    by_word = defaultdict(list)
    for value in values:
        by_word[folded(value)].append(value)
    problems = []
    if missing := by_word.pop(None, []):
        problems.append(f"{missing} may mean that it is unknown: make those null")
    if alike := [spelled for spelled in by_word.values() if len(spelled) > 1]:
        problems.append(f"{alike[:5]} differ only in case or spaces: use lower(trim(...))")
    if name in values and len(by_word) > 2 and counts.get(name, 0) < sum(counts.values()) / 10:
        problems.append(f"{name!r} is its name, as in a repeated header: filter those rows out")
    if problems:
        raise DataError(
            f"In label column {name!r}, {'; '.join(problems)}. If they are classes of their own, "
            "rename them, or index the label with StringIndexer and drop the original."
        )


def renames(label: Column, feature: Column, sample: pa.Table) -> bool:
    """Whether a feature is a copy of the label, or has one value of its own for each class."""
    if label.shape or label.depth or feature.depth or feature.kind == "vector":
        return False
    ours, theirs = (sample[each.key].to_pandas() for each in (label, feature))
    if label.class_names and {*label.class_names} == {*theirs}:
        return True
    if (classes := ours.nunique()) < 2 or len(sample) < _ROWS_PER_CLASS * 2:
        return False
    if not (label.encoded_as or label.class_names):
        numbers = to_numbers(theirs.tolist()) if feature.is_text else theirs.to_numpy()
        # The label may have been staged as float32.
        return numbers.dtype.kind in "if" and np.allclose(numbers, ours, 0, 1e-5 * ours.std())
    if len(sample) < _ROWS_PER_CLASS * classes or theirs.nunique(dropna=False) != classes:
        return False
    return len({*zip(ours, pd.factorize(theirs)[0], strict=True)}) == classes
