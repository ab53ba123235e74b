"""Learns each column's encoding from a `Profile`, or finds that the column is of no use."""

import re
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import to_arrays
from spark_dl_ml._data.columns import Arrays, Column
from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._data.profile import MOST_CATEGORIES
from spark_dl_ml._encoding import spellings, text
from spark_dl_ml._encoding.columns import TIMES, AsCategories, AsNumbers, read, standardize
from spark_dl_ml._encoding.content import Content, content_of

_BINS = 32
_WIDEST_WITH_BINS = 64
_WIDEST = 10_000
_SAMPLE_VALUES = 1 << 21
_MOST_WORDS_FOR_NULL = 32
# A column is id-like if fewer of its rows than this have a value that another row has too.
_LEAST_REPEATED = 0.05
_NAMED_LIKE_AN_ID = re.compile(r"(?i:(^|[\W_])(u{0,2}id|key|index)$|^id[\W_])|[a-z](Id|ID|Key)$")


class _Useless(Exception):
    """Says why a column is left out."""


@dataclass(kw_only=True)
class EncodingLearner:
    manifest: Manifest
    categorical: set[str]
    """The columns that the user has called categories."""
    hides_categories: bool
    """Whether the network trains index 0 by itself, by hiding categories from some rows."""
    keeps_ids: bool
    """Whether the user has chosen the columns, so that numbers stay even if they look like ids."""
    left_out: dict[str, str] = field(default_factory=dict)
    """By column, the reason."""

    def learn(self, column: Column, kind: str) -> AsNumbers | AsCategories | None:
        try:
            return self._learn(column, kind)
        except _Useless as reason:
            self.left_out[column.name] = str(reason)
            return None

    def _learn(self, column: Column, kind: str) -> AsNumbers | AsCategories:
        extent = self.manifest.profile.extents[column.key]
        if extent.nulls == count_rows(self.manifest.train):
            raise _Useless("empty")
        if kind != "array" and extent.is_one_value and not extent.nulls:
            raise _Useless("constant")
        if (
            kind == "string"
            and column.name not in self.categorical
            and (content := content_of(column.name, self._cells(column), [*self._counts(column)]))
        ):
            return self._as_numbers(column, kind, content)
        if column.encoded_as == "categories":
            return self._as_categories(column, kind)
        if kind in TIMES:
            return self._as_numbers(column, kind, Content("times"))
        return self._as_numbers(column, kind, Content("numbers", text.WHOLE * column.is_integer))

    def _counts(self, column: Column) -> dict[Any, int]:
        order = [("counts", "descending"), ("values", "ascending")]
        commonest = self.manifest.profile.counts[column.key].sort_by(order)[:MOST_CATEGORIES]
        return dict(zip(*commonest.to_pydict().values(), strict=True))

    def _as_categories(self, column: Column, kind: str) -> AsCategories:
        rows = count_rows(self.manifest.train)
        counts = self._counts(column) | {None: self.manifest.profile.extents[column.key].nulls}
        counts = spellings.merged(counts) if kind == "string" else counts
        nulls = counts.pop(None, 0)
        counts = {value: count for value, count in counts.items() if count > 1}
        is_named = column.name in self.categorical
        if sum(counts.values()) < (1 if is_named else _LEAST_REPEATED * (rows - nulls)):
            raise _Useless("no category occurs twice" if is_named else "id-like")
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
        holds, style = content.holds, (content.format, content.unit)
        values = read(self._cells(column, width), column.name, kind, holds, width, *style)
        may_be_ids = content == Content("numbers", text.WHOLE) and not self.keeps_ids
        if may_be_ids and self._are_ids(column):
            raise _Useless("id-like")
        has_nulls = np.isnan(values).any(0) | bool(extent.nulls)
        if kind not in ("array", "string"):
            ends = extent.extremes.to_numpy(zero_copy_only=False)
            values = np.vstack([values, read(ends, column.name, kind, holds, width)])
        finite = [np.sort(each[np.isfinite(each)]) for each in values.T]
        varying = [place for place, each in enumerate(finite) if each.size and each[0] < each[-1]]
        # A sample may miss the few rows in which one value of a sparse Vector is set.
        places = list(range(width)) if kind == "array" and varying else varying
        flagged = np.flatnonzero(has_nulls).tolist()[: 1 if holds == "times" else None]
        if width > _WIDEST_WITH_BINS and extent.nulls:
            flagged = flagged[:1]
        if not places and not flagged:
            raise _Useless("constant")
        center = [float(np.median(finite[place])) if finite[place].size else 0 for place in places]
        spread = [_spread(finite[place]) for place in places]
        quantiles = [
            _quantiles(standardize(finite[place], *scale)) if width <= _WIDEST_WITH_BINS else []
            for place, *scale in zip(places, center, spread, strict=True)
        ]
        return AsNumbers(
            name=column.name,
            type=kind,
            holds=holds,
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
        values = read(cells, column.name, "string", content.holds, 1, content.format, content.unit)
        unread = compress(cells, np.isnan(values[:, 0]))
        return [cell for cell in unread if not text.is_blank(cell)][:_MOST_WORDS_FOR_NULL]

    def _width(self, column: Column, kind: str) -> int:
        if kind != "array":
            return 1
        extent = self.manifest.profile.extents[column.key]
        if column.kind != "vector" and not extent.is_one_value:
            raise _Useless("arrays of varying length")
        (width,) = self.manifest.shapes[column.key] or [extent.extremes[0].as_py()]
        if not 0 < width <= _WIDEST:
            raise _Useless(f"wider than {_WIDEST:,}" if width else "empty")
        return width

    def _are_ids(self, column: Column) -> bool:
        """Whether whole numbers never repeat, where chance or their name would not explain it."""
        cells = [each for each in self._cells(column) if each is not None]
        if len(cells) < 2 or len(set(cells)) < len(cells):
            return False
        numbers = np.array(cells, float) if column.is_integer else text.to_numbers(cells)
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
