"""Learns from a `Profile` how to encode each column of a raw table, and the label's classes."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_dl_ml._data.arrays import to_arrays
from spark_dl_ml._data.columns import Arrays, Column
from spark_dl_ml._data.encode_table import TIMES, AsCategories, AsNumbers, Encoding, standardize
from spark_dl_ml._data.manifest import Manifest, ValueRange, count_rows
from spark_dl_ml._data.profile import MOST_CATEGORIES
from spark_dl_ml._data.table_formats import (
    WHOLE,
    Content,
    content_of,
    folded,
    is_blank,
    merge_spellings,
    read,
    to_numbers,
)
from spark_dl_ml._data.table_text import AsText, holds_sentences
from spark_dl_ml._errors import DataError

_BINS = 32
_WIDEST_WITH_BINS = 64
_WIDEST = 10_000
_SAMPLE_VALUES = 1 << 21
_MOST_WORDS_FOR_NULL = 32
# A column is id-like if fewer of its rows than this have a value that another row has too.
_LEAST_REPEATED = 0.05
_NAMED_LIKE_AN_ID = re.compile(r"(?i:(^|[\W_])(u{0,2}id|key|index)$|^id[\W_])|[a-z](Id|ID|Key)$")
# Whole numbers from 0 are their own indices, as long as that leaves no more than so many unused.
_MOST_GAPS = 50
# With fewer rows, a feature can match the classes by chance, as an id does.
_ROWS_PER_CLASS = 10


class UselessColumn(Exception):
    """Says why a column is left out."""


@dataclass
class EncodingLearner:
    """Learns one column's encoding at a time, or raises `UselessColumn`."""

    manifest: Manifest
    categorical: set[str]
    """The columns that the user has called categories."""
    texts: set[str] | None
    """The columns to read as text. None for those that hold sentences."""
    hides_categories: bool
    """Whether the network trains index 0 by itself, by hiding categories from some rows."""
    keeps_ids: bool
    """Whether the user has chosen the columns, so that numbers stay even if they look like ids."""

    def learn(self, column: Column, kind: str) -> Encoding:
        extent = self.manifest.profile.extents[column.key]
        if extent.nulls == count_rows(self.manifest.train):
            raise UselessColumn("empty")
        if kind != "array" and extent.is_one_value and not extent.nulls:
            raise UselessColumn("constant")
        if column.name in (self.texts or ()):
            return self._as_text(column)
        if kind == "string" and column.name not in self.categorical:
            if content := content_of(column.name, self._cells(column), [*self._counts(column)]):
                return self._as_numbers(column, kind, content)
            if self.texts is None and holds_sentences(self._cells(column)):
                return self._as_text(column)
        if column.encoded_as == "categories":
            return self._as_categories(column, kind)
        if kind in TIMES:
            return self._as_numbers(column, kind, Content("times"))
        return self._as_numbers(column, kind, Content("numbers", WHOLE * column.is_integer))

    def _counts(self, column: Column) -> dict[Any, int]:
        order = [("counts", "descending"), ("values", "ascending")]
        commonest = self.manifest.profile.counts[column.key].sort_by(order)[:MOST_CATEGORIES]
        return dict(zip(*commonest.to_pydict().values(), strict=True))

    def _as_text(self, column: Column) -> AsText:
        if not (text := AsText.learn(column.name, self._cells(column))).terms:
            raise UselessColumn("no word occurs twice")
        return text

    def _as_categories(self, column: Column, kind: str) -> AsCategories:
        rows = count_rows(self.manifest.train)
        counts = self._counts(column) | {None: self.manifest.profile.extents[column.key].nulls}
        counts = merge_spellings(counts) if kind == "string" else counts
        nulls = counts.pop(None, 0)
        counts = {value: count for value, count in counts.items() if count > 1}
        is_named = column.name in self.categorical
        if sum(counts.values()) < (1 if is_named else _LEAST_REPEATED * (rows - nulls)):
            raise UselessColumn("no category occurs twice" if is_named else "id-like")
        counts |= {None: nulls} if nulls else {}
        if sum(counts.values()) == rows and not self.hides_categories:
            del counts[min(counts, key=counts.__getitem__)]  # Or no row would train index 0.
        return AsCategories(
            name=column.name,
            type=kind,
            values=list(counts),
            counts=[rows - sum(counts.values()), *counts.values()],
        )

    def _as_numbers(self, column: Column, kind: str, content: Content) -> AsNumbers:
        extent, width = self.manifest.profile.extents[column.key], self._width(column, kind)
        values = read(self._cells(column, width), column.name, kind, content, width)
        may_be_ids = content == Content("numbers", WHOLE) and not self.keeps_ids
        if may_be_ids and self._are_ids(column):
            raise UselessColumn("id-like")
        has_nulls = np.isnan(values).any(0) | bool(extent.nulls)
        if kind not in ("array", "string"):
            ends = extent.extremes.to_numpy(zero_copy_only=False)
            values = np.vstack([values, read(ends, column.name, kind, content)])
        finite = [np.sort(each[np.isfinite(each)]) for each in values.T]
        varying = [place for place, each in enumerate(finite) if each.size and each[0] < each[-1]]
        # A sample may miss the few rows in which one value of a sparse Vector is set.
        places = list(range(width)) if kind == "array" and varying else varying
        flagged = np.flatnonzero(has_nulls).tolist()[: 1 if content.holds == "times" else None]
        if width > _WIDEST_WITH_BINS and extent.nulls:
            flagged = flagged[:1]
        if not places and not flagged:
            raise UselessColumn("constant")
        center = [float(np.median(finite[place])) if finite[place].size else 0 for place in places]
        spread = [_spread(finite[place]) for place in places]
        quantiles = [
            _quantiles(standardize(finite[place], *scale)) if width <= _WIDEST_WITH_BINS else []
            for place, *scale in zip(places, center, spread, strict=True)
        ]
        return AsNumbers(
            name=column.name,
            type=kind,
            holds=content.holds,
            width=width,
            places=places,
            center=center,
            spread=spread,
            flagged=flagged,
            quantiles=quantiles + [[0, 1]] * len(flagged),
            unreadable=self._words_for_null(column, content) if kind == "string" else [],
            format=content.format,
            unit=content.unit,
        )

    def _words_for_null(self, column: Column, content: Content) -> list[str]:
        """List the unreadable strings that recur, as a category would. No others are stored."""
        cells = [cell for cell, count in self._counts(column).items() if count > 1]
        values = read(cells, column.name, "string", content)
        unread = compress(cells, np.isnan(values[:, 0]))
        return [cell for cell in unread if not is_blank(cell)][:_MOST_WORDS_FOR_NULL]

    def _width(self, column: Column, kind: str) -> int:
        if kind != "array":
            return 1
        extent = self.manifest.profile.extents[column.key]
        if column.kind != "vector" and not extent.is_one_value:
            raise UselessColumn("arrays of varying length")
        (width,) = self.manifest.shapes[column.key] or [extent.extremes[0].as_py()]
        if not 0 < width <= _WIDEST:
            raise UselessColumn(f"wider than {_WIDEST:,}" if width else "empty")
        return width

    def _are_ids(self, column: Column) -> bool:
        """Whether whole numbers never repeat, and are named like ids or too dense for chance."""
        cells = [each for each in self._cells(column) if each is not None]
        if len(cells) < 2 or len(set(cells)) < len(cells):
            return False
        numbers = np.array(cells, float) if column.is_integer else to_numbers(cells)
        if np.isnan(numbers).any():
            return False
        pairs_by_chance = len(cells) ** 2 / 2 / max(1, np.ptp(numbers))
        return pairs_by_chance > 10 or bool(_NAMED_LIKE_AN_ID.search(column.name))

    def _cells(self, column: Column, width: int = 1) -> Any:
        return sample_of(self.manifest, [column], width)[column.key]


def sample_of(manifest: Manifest, columns: list[Column], width: int) -> Arrays:
    """Convert as many of the sampled rows as can be dense, at `width` values each."""
    rows: pa.Table = manifest.profile.sample
    if (most := max(1, _SAMPLE_VALUES // width)) < len(rows):
        rows = rows.take(np.linspace(0, len(rows) - 1, most, dtype=int))
    return to_arrays(rows, columns, manifest.shapes)


def _spread(values: np.ndarray) -> float:
    """The standard deviation, in which outliers count only if nothing else varies."""
    if not values.size:
        return 1.0
    usual = values.clip(*np.quantile(values, [0.01, 0.99], method="nearest"))
    for each in (usual, values):
        if size := np.abs(each - each[0]).max():
            return float(((each - each[0]) / size).std() * size)  # Squares could overflow.
    return 1.0


def _quantiles(values: np.ndarray) -> list[float]:
    edges = np.unique(values)
    if len(edges) > _BINS + 1:
        edges = np.unique(np.quantile(values, np.linspace(0, 1, _BINS + 1), method="nearest"))
    return edges.tolist() if len(edges) > 1 else []


def index_classes(label: Column, manifest: Manifest) -> tuple[Column, Manifest]:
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
    """Refuse labels that look like mistakes. Unlike a feature's, they are not merged quietly."""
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


def is_copy_of(feature: Column, label: Column, sample: pa.Table) -> bool:
    """Whether a feature equals the label, or has one value of its own for each class."""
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
