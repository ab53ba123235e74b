"""Reads the numbers and times that a column of strings may hold, as that of an untyped CSV does."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timezone
from functools import lru_cache
from itertools import compress
from typing import Any, Literal

import numpy as np
import pandas as pd
from dateutil.parser import isoparse

_BLANKS = {"", "na", "n/a", "nan", "null", "none", "\\n", "?", "-", "."}
_NEARLY_ALL = 0.9
_ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_FORMATTED = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?=.*\d)(?:[-+\d\s.,:/()$€£¥%']|(?<=\d)[tze]|[ap]m|utc|gmt|{_MONTH})+",
    re.IGNORECASE,
)


def content(cells: Sequence[str | None]) -> Literal["numbers", "times", "formatted"] | None:
    """Say what the strings hold. What is "formatted" looks like either, but cannot be read."""
    if not (texts := without_blanks(cells)):
        return None
    if np.mean(~np.isnan(to_numbers(texts))) >= _NEARLY_ALL:
        return "numbers"
    if np.mean(~np.isnat(to_times(texts))) >= _NEARLY_ALL:
        return "times"
    return "formatted" if np.mean(list(map(_looks_formatted, texts))) > 0.5 else None


def without_blanks(cells: Iterable[str | None]) -> list[str]:
    return [text for cell in cells if cell and (text := cell.strip()).lower() not in _BLANKS]


def unreadable(cells: Iterable[str | None], values: np.ndarray) -> list[str]:
    """List the strings that have become nulls among the rows of `values`, and were none."""
    return without_blanks(compress(cells, np.isnan(values[:, 0])))


def to_numbers(cells: Sequence[str | None]) -> np.ndarray:
    """Read numbers, with NaN for all else."""
    return np.asarray(pd.to_numeric(np.array(cells, object), errors="coerce"), np.float64)


def to_times(cells: Sequence[str | None]) -> np.ndarray:
    """Read ISO 8601 times as UTC, with NaT for all else."""
    return np.array(list(map(to_time, cells)), "datetime64[us]")


@lru_cache(maxsize=1 << 14)
def to_time(text: str | None) -> Any:
    if text and _ISO_DAY.match(text := text.strip()):
        with suppress(ValueError, OverflowError):
            time = isoparse(text)
            return (time.astimezone(timezone.utc) if time.tzinfo else time).replace(tzinfo=None)
    return None


def _looks_formatted(text: str) -> bool:
    return len(text) < 40 and bool(_FORMATTED.fullmatch(text))
