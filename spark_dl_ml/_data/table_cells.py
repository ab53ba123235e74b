"""Reads a raw table's cells: the numbers and times in strings, and one value's spellings."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from spark_dl_ml._data.profile import LONGEST_CELL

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


def merged(counts: Mapping[str | None, int]) -> dict[str | None, int]:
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


# Reads the numbers and times that strings may hold, as those of an untyped CSV do. A cell such as
# `1,200` or `03/04/2024` has two readings, and its column's `format` chooses one. Where that is
# empty such a cell is unreadable, except that a lone point is a decimal point. Among whole numbers
# even that is in doubt.


POINT, COMMA, WHOLE = "decimal point", "decimal comma", "whole"
DAY_FIRST, MONTH_FIRST = "day first", "month first"

Cells = Sequence[str | None]

# These can be categories, but no numbers or times.
_BLANKS = {None, "none", "-", "0000-00-00", "0000-00-00 00:00:00"}
_TIME = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<left>\w{1,9})[-/., ]+(?P<middle>\w{1,9})[-/., ]+(?P<right>\d{1,4})"
    r"(?:[T, ]+(?P<hour>[01]?\d|2[0-3])"
    r"(?:(?P<minutes>:[0-5]\d)(?:(?P<seconds>:[0-5]\d)(?:(?P<fraction>\.\d{1,6})\d*)?)?)?"
    r"\pZ?(?P<half>[AP]M)? ?(?:Z|UTC|GMT)?(?P<zone>[-+](?:[01]\d|2[0-3])(?::?[0-5]\d)?)?)?$"
)


def is_blank(cell: str | None) -> bool:
    return folded(cell) in _BLANKS


def has_number(cell: str) -> bool:
    """Whether taking it for a null would lose a number, as of `>100` and unlike `unknown`."""
    return bool(re.search(r"\b\d", cell)) and not is_blank(cell)


def to_numbers(cells: Cells, format: str = "", unit: str = "") -> np.ndarray:
    """Read numbers, with NaN for all else. A currency's `unit` may be left out, but not "%"."""
    texts, values = np.array(cells, object), np.full(len(cells), np.nan)
    if format != COMMA and unit != "%":
        values[:] = pd.to_numeric(texts, errors="coerce")
    rest = np.isnan(values) & pd.notna(texts)
    if format == WHOLE:
        rest |= _to_numpy(pc.match_substring(pa.array(cells, pa.string()), ".").fill_null(False))
    if rest.any():
        point, comma = number_readings(texts[rest], unit).values()
        is_open = np.array([format == WHOLE or "," in each for each in texts[rest]])
        is_open &= (point < comma) | (point > comma)
        only = np.where(np.isnan(point), comma, np.where(is_open, np.nan, point))
        values[rest] = {POINT: point, COMMA: comma}.get(format, only)
    return values


def number_readings(cells: Any, unit: str) -> dict[str, np.ndarray]:
    """Read numbers in each format."""
    texts = pa.array(cells, pa.string())
    if unit == "%":
        texts = _matching(texts, "%")
    if unit:
        texts = pc.replace_substring(texts, unit, "", max_replacements=1)
    texts = pc.replace_substring(pc.utf8_trim_whitespace(texts), "\N{MINUS SIGN}", "-")
    texts = pc.replace_substring_regex(texts, r"^\((.*)\)$", r"-\1")  # As accountants write it.
    readings = {}
    for format, mark, other in ((POINT, ".", ","), (COMMA, ",", ".")):
        gap = rf"[{other}'\x{{2019}}\pZ]"
        grouped = rf"[1-9]\d{{0,2}}({gap}\d{{3}})+([{mark}]\d*)?"
        ungrouped = rf"(\d+([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
        fitting = _matching(texts, f"^[-+]?({grouped}|{ungrouped})$")
        plain = pc.replace_substring(pc.replace_substring_regex(fitting, gap, ""), ",", ".")
        readings[format] = pd.to_numeric(_to_numpy(plain), errors="coerce").astype(np.float64)
    return readings


def to_times(cells: Cells, format: str = "", days_only: bool = False) -> np.ndarray:
    """Read times as UTC, with NaT for all else. `days_only` takes the day as it is written."""
    readings = time_readings(cells, days_only)
    one, other = readings.values()
    only = np.where(np.isnat(one), other, one)
    only[(only != other) & ~np.isnat(other)] = np.datetime64("NaT")
    return readings.get(format, only)


def time_readings(cells: Cells, days_only: bool = False) -> dict[str, np.ndarray]:
    """Read times in each format. A year in front, or a month's name, reads the same in both."""
    parts = pc.extract_regex(pc.utf8_trim_whitespace(pa.array(cells, pa.string())), _TIME)
    left, middle, right, *clock = parts.flatten()
    certain = pc.coalesce(
        _days(left, middle, right, "%m"),
        _days(right, middle, left, "%b"),
        _days(right, left, middle, "%b"),
    )
    since_midnight = np.timedelta64(0, "us") if days_only else _since_midnight(*clock)
    orders = {DAY_FIRST: (right, middle, left), MONTH_FIRST: (right, left, middle)}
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
