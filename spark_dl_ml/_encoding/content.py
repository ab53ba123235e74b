"""Decides whether a column of strings holds numbers or times, and in which format."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import compress

import numpy as np

from spark_dl_ml._encoding import text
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


def content_of(name: str, sample: text.Cells, others: text.Cells = ()) -> Content | None:
    """Return None for categories. `others` are further values, which a sample could miss."""
    counts = Counter(sample)
    if not (texts := [each for each in counts if each and not text.is_blank(each)]):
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
    if is_read(text.time_readings(texts)):
        found = Content("times", _order_of_days(name, known))
        unread = np.isnan(text.to_times(known, found.format))
    elif is_read(text.number_readings(texts, unit)):
        padded = [bool(_PADDED.fullmatch(each.strip())) for each in texts]
        if share(padded) >= 0.01 or (any(padded) and len(set(map(len, texts))) == 1):
            return None
        found = Content("numbers", _decimal_mark(name, known, unit), unit)
        unread = np.isnan(text.to_numbers(known, found.format, unit))
    else:
        formatted = [bool(_FORMATTED.fullmatch(each)) for each in texts]
        if len(texts) > _FEW_VALUES and share(formatted) > 0.5:
            raise _unreadable(name, next(compress(texts, formatted)))
        return None
    lost = [each for each in compress(known, unread) if text.has_number(each)]
    if lost and len(known) > _FEW_VALUES:
        raise _unreadable(name, lost[0])
    return None if lost else found


def _decimal_mark(name: str, texts: list[str], unit: str) -> str:
    point, comma = text.number_readings(texts, unit).values()
    is_point, is_comma = ~np.isnan(point), ~np.isnan(comma)
    needs_point, needs_comma = (is_point & ~is_comma).any(), (is_comma & ~is_point).any()
    if needs_comma and not needs_point:
        return text.COMMA
    is_open = is_point & is_comma & (point != comma)
    with_comma = np.array(["," in each for each in texts])
    if not is_open.any() or (needs_point and not needs_comma):
        if (with_comma & is_point).any() and not needs_comma:
            return text.POINT
        return "" if is_open.any() or (np.fmin(point, comma) % 1 > 0).any() else text.WHOLE
    has_bare = (point == comma).any()
    if not (has_bare or with_comma.any()):
        return ""
    # Who writes 1,2 as "1,200" does not write 35 as "35", and dollars have no decimal comma.
    is_grouped = unit in ("$", "£") or (has_bare and (point[is_open] % 10 == 0).any())
    if is_grouped and with_comma[is_open].all() and not needs_comma:
        return text.POINT
    cast = "try_cast(translate({}, '{}', '{}') AS double)".format
    raise DataError(
        f"Column {name!r} holds {texts[is_open.argmax()]!r}, and its other values do not settle "
        f"which mark is the decimal one. For a point, convert it with "
        f"{cast(_quoted(name), f',{unit} ', '')}, and for a comma with "
        f"{cast(_quoted(name), f',.{unit} ', '.')}. {_OR_CATEGORIES}"
    )


def _order_of_days(name: str, texts: list[str]) -> str:
    readings = text.time_readings(texts)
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
