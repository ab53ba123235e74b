"""Finds the cells of a raw table that spell one category in different ways."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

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
