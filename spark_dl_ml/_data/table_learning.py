"""Learns each column's encoding from a `Profile`, or finds that the column is of no use."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_dl_ml._data import table_cells
from spark_dl_ml._data.arrays import to_arrays
from spark_dl_ml._data.columns import Arrays, Column
from spark_dl_ml._data.encode_table import TIMES, AsCategories, AsNumbers, read, standardize
from spark_dl_ml._data.manifest import Manifest, ValueRange, count_rows
from spark_dl_ml._data.profile import MOST_CATEGORIES
from spark_dl_ml._data.table_cells import folded, to_numbers
from spark_dl_ml._errors import DataError

_NEARLY_ALL = 0.9
# So many values are learned as well from categories, as are the bands "0-5%" and "5-10%".
_FEW_VALUES = 32
_CURRENCY = re.compile(r"[$€£¥₹]")
_PADDED = re.compile(r"0\d+")
_FORMATTED = re.compile(
    r"\d{1,2}([-/])\w{1,3}\1\d\d\b.*|(.{0,20}\s)?\d\d?:\d\d(:\d\d)?(\s.{0,12})?"
    rf"|.{{0,4}}{_CURRENCY.pattern} ?\d.{{0,20}}|.{{0,20}}\d ?({_CURRENCY.pattern}|%).{{0,2}}"
)
_OR_CATEGORIES = "Or, if they are codes, name the column in categoricalCols."


@dataclass(frozen=True)
class Content:
    holds: str
    """Either "numbers" or "times"."""
    format: str = ""
    unit: str = ""


def content_of(
    name: str, sample: table_cells.Cells, others: table_cells.Cells = ()
) -> Content | None:
    """Return None for categories. `others` are further values, which a sample could miss."""
    counts = Counter(sample)
    if not (texts := [each for each in counts if each and not table_cells.is_blank(each)]):
        return None
    rows = np.array([counts[each] for each in texts])

    def share(marked: list[bool] | np.ndarray) -> float:
        return float(np.average(marked, weights=rows))

    def is_read(readings: dict[str, np.ndarray]) -> bool:
        read = ~np.logical_and(*map(np.isnan, readings.values()))
        return max(share(read), read.mean()) >= _NEARLY_ALL

    signs = Counter(_CURRENCY.findall("".join(texts))).most_common(1)
    unit = "%" if share(["%" in each for each in texts]) > 0.5 else signs[0][0] if signs else ""
    known = list(dict.fromkeys([*texts, *filter(None, others)]))
    if is_read(table_cells.time_readings(texts)):
        found = Content("times", _order_of_days(name, known))
        unread = np.isnan(table_cells.to_times(known, found.format))
    elif is_read(table_cells.number_readings(texts, unit)):
        padded = [bool(_PADDED.fullmatch(each.strip())) for each in texts]
        if share(padded) >= 0.01 or (any(padded) and len(set(map(len, texts))) == 1):
            return None
        found = Content("numbers", _decimal_mark(name, known, unit), unit)
        unread = np.isnan(table_cells.to_numbers(known, found.format, unit))
    else:
        formatted = [bool(_FORMATTED.fullmatch(each)) for each in texts]
        if len(texts) > _FEW_VALUES and share(formatted) > 0.5:
            raise _unreadable(name, next(compress(texts, formatted)))
        return None
    lost = [each for each in compress(known, unread) if table_cells.has_number(each)]
    if lost and len(known) > _FEW_VALUES:
        raise _unreadable(name, lost[0])
    return None if lost else found


def _decimal_mark(name: str, texts: list[str], unit: str) -> str:
    point, comma = table_cells.number_readings(texts, unit).values()
    is_point, is_comma = ~np.isnan(point), ~np.isnan(comma)
    needs_point, needs_comma = (is_point & ~is_comma).any(), (is_comma & ~is_point).any()
    if needs_comma and not needs_point:
        return table_cells.COMMA
    is_open = is_point & is_comma & (point != comma)
    with_comma = np.array(["," in each for each in texts])
    if not is_open.any() or (needs_point and not needs_comma):
        if (with_comma & is_point).any() and not needs_comma:
            return table_cells.POINT
        return "" if is_open.any() or (np.fmin(point, comma) % 1 > 0).any() else table_cells.WHOLE
    has_bare = (point == comma).any()
    if not (has_bare or with_comma.any()):
        return ""
    # Who writes 1,2 as "1,200" does not write 35 as "35", and dollars have no decimal comma.
    is_grouped = unit in ("$", "£") or (has_bare and (point[is_open] % 10 == 0).any())
    if is_grouped and with_comma[is_open].all() and not needs_comma:
        return table_cells.POINT
    cast = "try_cast(translate({}, '{}', '{}') AS double)".format
    raise DataError(
        f"Column {name!r} holds {texts[is_open.argmax()]!r}, and its other values do not settle "
        f"which mark is the decimal one. For a point, convert it with "
        f"{cast(_quoted(name), f',{unit} ', '')}, and for a comma with "
        f"{cast(_quoted(name), f',.{unit} ', '.')}. {_OR_CATEGORIES}"
    )


def _order_of_days(name: str, texts: list[str]) -> str:
    readings = table_cells.time_readings(texts)
    days, months = readings.values()
    is_read = ~(np.isnan(days) & np.isnan(months))
    fitting = [format for format, times in readings.items() if not np.isnan(times[is_read]).any()]
    if len(fitting) == 1:
        return fitting[0]
    if not (is_open := (days < months) | (days > months)).any():
        return ""
    reorder = f"regexp_replace({_quoted(name)}, '^([0-9]+).([0-9]+).([0-9]+)', '$3-$2-$1')"
    raise DataError(
        f"Column {name!r} holds {texts[is_open.argmax()]!r}, and its other values do not settle "
        f"whether the day or the month is first. If the day is, convert it with {reorder}, and "
        f"else with '$3-$1-$2' there. {_OR_CATEGORIES}"
    )


def _unreadable(name: str, cell: str) -> DataError:
    return DataError(
        f"Column {name!r} holds numbers or times, but {cell!r:.40} cannot be read as one. Correct "
        f"such cells, or make them null with df.replace(cell, None, {name!r}). If all have another "
        f"format, convert them, as with to_timestamp({_quoted(name)}, 'd/M/yy'). {_OR_CATEGORIES}"
    )


def _quoted(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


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
        return self._as_numbers(
            column, kind, Content("numbers", table_cells.WHOLE * column.is_integer)
        )

    def _counts(self, column: Column) -> dict[Any, int]:
        order = [("counts", "descending"), ("values", "ascending")]
        commonest = self.manifest.profile.counts[column.key].sort_by(order)[:MOST_CATEGORIES]
        return dict(zip(*commonest.to_pydict().values(), strict=True))

    def _as_categories(self, column: Column, kind: str) -> AsCategories:
        rows = count_rows(self.manifest.train)
        counts = self._counts(column) | {None: self.manifest.profile.extents[column.key].nulls}
        counts = table_cells.merged(counts) if kind == "string" else counts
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
        may_be_ids = content == Content("numbers", table_cells.WHOLE) and not self.keeps_ids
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
        return [cell for cell in unread if not table_cells.is_blank(cell)][:_MOST_WORDS_FOR_NULL]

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
        numbers = np.array(cells, float) if column.is_integer else table_cells.to_numbers(cells)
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
