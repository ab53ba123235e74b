"""Reads a raw table's numbers and times, also from strings, as an untyped CSV has them.

A cell such as `1,200` or `03/04/2024` has two readings. A fit finds from the other cells which
`format` the column has, and that chooses one. In a column with no format such a cell is unreadable.
The exception is a lone point, which is a decimal point unless the column holds whole numbers.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from spark_dl_ml._data.profile import LONGEST_CELL
from spark_dl_ml._errors import DataError, InvalidRows

_POINT, COMMA, WHOLE = "decimal point", "decimal comma", "whole"
_DAY_FIRST, _MONTH_FIRST = "day first", "month first"

_Cells = Sequence[str | None]

_MICROS_PER_DAY = 86_400e6
# These can be categories, but no numbers or times.
_BLANKS = {None, "none", "-", "0000-00-00", "0000-00-00 00:00:00"}
_TIME = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<left>\w{1,9})[-/., ]+(?P<middle>\w{1,9})[-/., ]+(?P<right>\d{1,4})"
    r"(?:[T, ]+(?P<hour>[01]?\d|2[0-3])"
    r"(?:(?P<minutes>:[0-5]\d)(?:(?P<seconds>:[0-5]\d)(?:(?P<fraction>\.\d{1,6})\d*)?)?)?"
    r"\pZ?(?P<half>[AP]M)? ?(?:Z|UTC|GMT)?(?P<zone>[-+](?:[01]\d|2[0-3])(?::?[0-5]\d)?)?)?$"
)

_NEARLY_ALL = 0.9
# A column with so few values works as well as categories, such as the bands "0-5%" and "5-10%".
_FEW_VALUES = 32
_CURRENCY = re.compile(r"[$€£¥₹]")
_PADDED = re.compile(r"0\d+")
_FORMATTED = re.compile(
    r"\d{1,2}([-/])\w{1,3}\1\d\d\b.*|(.{0,20}\s)?\d\d?:\d\d(:\d\d)?(\s.{0,12})?"
    rf"|.{{0,4}}{_CURRENCY.pattern} ?\d.{{0,20}}|.{{0,20}}\d ?({_CURRENCY.pattern}|%).{{0,2}}"
)
_OR_CATEGORIES = "Or, if they are codes, name the column in categoricalCols."

FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1"), 1) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), 0
)

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"}
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?(e[-+]?\d{1,3})?")
_INVISIBLE = dict.fromkeys(map(ord, "\0\ufeff\u200b"))
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")
# A second spelling is a category of its own from so many rows, and this share of the first one's.
_OFTEN_ROWS = 20
_OFTEN_SHARE = 0.1


@dataclass(frozen=True)
class Content:
    """What a column that is no category holds, and how its strings are written."""

    holds: str
    """Either "numbers" or "times"."""
    format: str = ""
    unit: str = ""


def content_of(name: str, sample: _Cells, others: _Cells = ()) -> Content | None:
    """Find what a column's strings hold, or None for categories.

    `others` are further values of the column, which a sample could miss.
    """
    counts = Counter(sample)
    if not (texts := [each for each in counts if each and not is_blank(each)]):
        return None
    rows = np.array([counts[each] for each in texts])

    def share(marked: list[bool] | np.ndarray) -> float:
        return float(np.average(marked, weights=rows))

    def is_read(readings: dict[str, np.ndarray]) -> bool:
        readable = ~np.logical_and(*map(np.isnan, readings.values()))
        return max(share(readable), readable.mean()) >= _NEARLY_ALL

    signs = Counter(_CURRENCY.findall("".join(texts))).most_common(1)
    unit = "%" if share(["%" in each for each in texts]) > 0.5 else signs[0][0] if signs else ""
    known = list(dict.fromkeys([*texts, *filter(None, others)]))
    if is_read(_time_readings(texts)):
        found = Content("times", _order_of_days(name, known))
        unread = np.isnan(to_times(known, found.format))
    elif is_read(_number_readings(texts, unit)):
        padded = [bool(_PADDED.fullmatch(each.strip())) for each in texts]
        if share(padded) >= 0.01 or (any(padded) and len(set(map(len, texts))) == 1):
            return None
        found = Content("numbers", _decimal_mark(name, known, unit), unit)
        unread = np.isnan(to_numbers(known, found.format, unit))
    else:
        formatted = [bool(_FORMATTED.fullmatch(each)) for each in texts]
        if len(texts) > _FEW_VALUES and share(formatted) > 0.5:
            raise _unreadable(name, next(compress(texts, formatted)))
        return None
    lost = [each for each in compress(known, unread) if has_number(each)]
    if lost and len(known) > _FEW_VALUES:
        raise _unreadable(name, lost[0])
    return None if lost else found


def _decimal_mark(name: str, texts: list[str], unit: str) -> str:
    """Choose the format of a column of numbers, or refuse one that could have either."""
    point, comma = _number_readings(texts, unit).values()
    is_point, is_comma = ~np.isnan(point), ~np.isnan(comma)
    needs_point, needs_comma = (is_point & ~is_comma).any(), (is_comma & ~is_point).any()
    if needs_comma and not needs_point:
        return COMMA
    differs = is_point & is_comma & (point != comma)
    with_comma = np.array(["," in each for each in texts])
    if not differs.any() or (needs_point and not needs_comma):
        if (with_comma & is_point).any() and not needs_comma:
            return _POINT
        return "" if differs.any() or (np.fmin(point, comma) % 1 > 0).any() else WHOLE
    has_bare = (point == comma).any()
    if not (has_bare or with_comma.any()):
        return ""
    # Who writes 1,2 as "1,200" does not write 35 as "35", and dollars have no decimal comma.
    is_grouped = unit in ("$", "£") or (has_bare and (point[differs] % 10 == 0).any())
    if is_grouped and with_comma[differs].all() and not needs_comma:
        return _POINT
    cast = "try_cast(translate({}, '{}', '{}') AS double)".format
    raise DataError(
        f"Column {name!r} holds {texts[differs.argmax()]!r}, and its other values do not settle "
        f"which mark is the decimal one. For a point, convert it with "
        f"{cast(_quoted(name), f',{unit} ', '')}, and for a comma with "
        f"{cast(_quoted(name), f',.{unit} ', '.')}. {_OR_CATEGORIES}"
    )


def _order_of_days(name: str, texts: list[str]) -> str:
    """Choose the format of a column of times, or refuse one that could have either."""
    readings = _time_readings(texts)
    days, months = readings.values()
    is_read = ~(np.isnan(days) & np.isnan(months))
    fitting = [format for format, times in readings.items() if not np.isnan(times[is_read]).any()]
    if len(fitting) == 1:
        return fitting[0]
    if not (differs := (days < months) | (days > months)).any():
        return ""
    reorder = f"regexp_replace({_quoted(name)}, '^([0-9]+).([0-9]+).([0-9]+)', '$3-$2-$1')"
    raise DataError(
        f"Column {name!r} holds {texts[differs.argmax()]!r}, and its other values do not settle "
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


def read(cells: Any, name: str, kind: str, content: Content, width: int = 1) -> np.ndarray:
    """Return a row of doubles for each cell, with NaN for a null. Strings come as a list."""
    if kind == "array":
        return _rows(cells, name, width)
    is_text = isinstance(cells, list)
    if content.holds == "times":
        return _calendar(to_times(cells, content.format, kind == "date") if is_text else cells)
    numbers = to_numbers(cells, content.format, content.unit) if is_text else np.array(cells, float)
    return numbers[:, None]


def _calendar(cells: np.ndarray) -> np.ndarray:
    """Return the time in days, the day of the year, of the month and of the week, and the hour."""
    times = cells.astype("datetime64[us]")
    day = times.astype("datetime64[D]")
    parts = [
        times.astype(np.int64) / _MICROS_PER_DAY,
        *((day - day.astype(f"datetime64[{unit}]")).astype(np.int64) for unit in "YM"),
        (day.astype(np.int64) + 3) % 7,
        (times - day).astype(np.int64) / _MICROS_PER_DAY * 24,
    ]
    return np.where(np.isnat(times)[:, None], np.nan, np.column_stack(parts))


def _rows(cells: Sequence[Any], name: str, width: int) -> np.ndarray:
    wrong = [cell is not None and len(cell) != width for cell in cells]
    if any(wrong):
        found = len(cells[wrong.index(True)])
        raise InvalidRows(
            f"Column {name!r} had {width} values a row in fit, but has {found}.", wrong
        )
    null = np.full(width, np.nan)
    return np.array([null if cell is None else cell for cell in cells], np.float64)


def is_blank(cell: str | None) -> bool:
    return folded(cell) in _BLANKS


def has_number(cell: str) -> bool:
    """Whether taking it for a null would lose a number, as of `>100` and unlike `unknown`."""
    return bool(re.search(r"\b\d", cell)) and not is_blank(cell)


def to_numbers(cells: _Cells, format: str = "", unit: str = "") -> np.ndarray:
    """Read numbers, with NaN for all else. A currency's `unit` may be left out, but not "%"."""
    texts, values = np.array(cells, object), np.full(len(cells), np.nan)
    if format != COMMA and unit != "%":
        values[:] = pd.to_numeric(texts, errors="coerce")
    rest = np.isnan(values) & pd.notna(texts)
    if format == WHOLE:
        rest |= _to_numpy(pc.match_substring(pa.array(cells, pa.string()), ".").fill_null(False))
    if rest.any():
        point, comma = _number_readings(texts[rest], unit).values()
        differs = np.array([format == WHOLE or "," in each for each in texts[rest]])
        differs &= (point < comma) | (point > comma)
        only = np.where(np.isnan(point), comma, np.where(differs, np.nan, point))
        values[rest] = {_POINT: point, COMMA: comma}.get(format, only)
    return values


def _number_readings(cells: Any, unit: str) -> dict[str, np.ndarray]:
    """Read numbers in each format."""
    texts = pa.array(cells, pa.string())
    if unit == "%":
        texts = _matching(texts, "%")
    if unit:
        texts = pc.replace_substring(texts, unit, "", max_replacements=1)
    texts = pc.replace_substring(pc.utf8_trim_whitespace(texts), "\N{MINUS SIGN}", "-")
    texts = pc.replace_substring_regex(texts, r"^\((.*)\)$", r"-\1")  # As accountants write it.
    readings = {}
    for format, mark, other in ((_POINT, ".", ","), (COMMA, ",", ".")):
        gap = rf"[{other}'\x{{2019}}\pZ]"
        grouped = rf"[1-9]\d{{0,2}}({gap}\d{{3}})+([{mark}]\d*)?"
        ungrouped = rf"(\d+([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
        fitting = _matching(texts, f"^[-+]?({grouped}|{ungrouped})$")
        plain = pc.replace_substring(pc.replace_substring_regex(fitting, gap, ""), ",", ".")
        readings[format] = pd.to_numeric(_to_numpy(plain), errors="coerce").astype(np.float64)
    return readings


def to_times(cells: _Cells, format: str = "", days_only: bool = False) -> np.ndarray:
    """Read times as UTC, with NaT for all else. `days_only` takes the day as it is written."""
    readings = _time_readings(cells, days_only)
    one, other = readings.values()
    only = np.where(np.isnat(one), other, one)
    only[(only != other) & ~np.isnat(other)] = np.datetime64("NaT")
    return readings.get(format, only)


def _time_readings(cells: _Cells, days_only: bool = False) -> dict[str, np.ndarray]:
    """Read times in each format. A year in front, or a month's name, reads the same in both."""
    parts = pc.extract_regex(pc.utf8_trim_whitespace(pa.array(cells, pa.string())), _TIME)
    left, middle, right, *clock = parts.flatten()
    certain = pc.coalesce(
        _days(left, middle, right, "%m"),
        _days(right, middle, left, "%b"),
        _days(right, left, middle, "%b"),
    )
    since_midnight = np.timedelta64(0, "us") if days_only else _since_midnight(*clock)
    orders = {_DAY_FIRST: (right, middle, left), _MONTH_FIRST: (right, left, middle)}
    return {
        format: _to_numpy(pc.coalesce(certain, _days(*order, "%m"))) + since_midnight
        for format, order in orders.items()
    }


def _days(year: pa.Array, month: pa.Array, day: pa.Array, month_as: str) -> pa.Array:
    # With a year of two digits, neither the century nor the order would be known.
    joined = pc.binary_join_element_wise(_matching(year, r"^\d{4}$"), month, day, " ")
    days = pc.strptime(joined, f"%Y {month_as} %d", "us", error_is_null=True)
    # Arrow takes 30 February for a day in March.
    exists = pc.equal(pc.day(days).cast(pa.string()), pc.utf8_ltrim(day, "0"))
    return pc.if_else(exists, days, None)


def _since_midnight(hour: pa.Array, *rest: pa.Array) -> np.ndarray:
    minutes, seconds, fraction, half, zone = (each.fill_null("") for each in rest)
    hours = _to_numpy(pc.utf8_lpad(hour.fill_null(""), 1, "0").cast(pa.int64()))
    half = _to_numpy(pc.utf8_upper(half))
    hours = np.where(half == "", hours, hours % 12 + 12 * (half == "PM"))
    zone = pc.if_else(pc.equal(zone, ""), "Z", zone)
    joined = pc.binary_join_element_wise("1970-01-01T00", minutes, seconds, fraction, zone, "")
    micros = _to_numpy(joined.cast(pa.timestamp("us", "UTC")).cast(pa.int64()))
    return hours.astype("timedelta64[h]") + micros.astype("timedelta64[us]")


def _matching(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(texts, pattern), texts, None)


def _to_numpy(values: pa.Array) -> np.ndarray:
    return values.to_numpy(zero_copy_only=False)


def tidy(cell: Any) -> str | None:
    """Remove the differences that nobody can see: in spaces, and in how accents are composed."""
    if cell is None:
        return None
    text = str(cell)[:LONGEST_CELL].translate(_INVISIBLE)
    return " ".join(unicodedata.normalize("NFC", text).split())


def folded(cell: Any) -> str | None:
    """Also remove the case, the typography and a final period. None for a null, however spelled."""
    text = unicodedata.normalize("NFKC", tidy(cell) or "").casefold()
    text = text.translate(_TYPOGRAPHY).removesuffix(".")
    return None if text in _MISSING else text


def meaning(cell: Any, as_flag: bool) -> str | Decimal | None:
    """Also undo what spreadsheets and pandas do to a cell: `007` becomes 7, and `None` a null."""
    if (text := folded(cell)) is None or text == "none":
        return None
    if as_flag and text in FLAGS:
        return Decimal(FLAGS[text])
    return Decimal(text) if _NUMBER.fullmatch(text) else text


def are_flags(values: Iterable[Any]) -> bool:
    """Whether the categories say yes or no, with at most a "maybe" beside both."""
    words = set(filter(None, map(folded, values)))
    said, others = {FLAGS[word] for word in words & FLAGS.keys()}, words - FLAGS.keys()
    return bool(said) and len(others) < len(said)


def merge_spellings(counts: Mapping[str | None, int]) -> dict[str | None, int]:
    """Count each category's rows under its commonest spelling."""
    for key in (tidy, folded):
        commonest: dict[str | None, str | None] = {}
        totals: dict[str | None, int] = {}
        for value, rows in sorted(counts.items(), key=lambda pair: -pair[1]):
            first = commonest.setdefault(key(value), value)
            is_often = key is folded and rows >= max(_OFTEN_ROWS, _OFTEN_SHARE * counts[first])
            kept = value if is_often else first
            totals[kept] = totals.get(kept, 0) + rows
        counts = totals
    return totals
