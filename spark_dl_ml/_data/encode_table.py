"""The `preprocess` that takes a raw table, and how it encodes each column."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import date
from decimal import Decimal
from functools import cached_property
from importlib import import_module
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_dl_ml._data import table_formats as formats
from spark_dl_ml._data import table_formats as spellings
from spark_dl_ml._data.preprocessing import Preprocessor
from spark_dl_ml._data.table_text import AsText
from spark_dl_ml._errors import ConfigError, DataError, InvalidRows

ENCODING_FILE = "encoding.json"
TIMES = ("date", "timestamp", "timestamp_ntz")

# Beyond about this many spreads from the centre, a value grows only as its logarithm.
_SOFT_LIMIT = 5
_INVALID = -1
_EXACT_IN_A_FLOAT = 2**53
_KINDS: dict[str, Any] = {
    "string": str,
    "boolean": (bool, np.bool_),
    "number": (Real, Decimal),
    "time": date,
    "array": (list, tuple, np.ndarray),
}


class EncodeTable(Preprocessor):
    """Turns a raw table into `(numbers, categories)`, in a way that it learns in `fit`.

    Numbers are standardized floats. Categories are indices, where 0 is for rare and unseen values.
    `categoricalCols` names numbers that are ids. A builder gets the sizes from `data_summary`.

    >>> TorchEstimator(model=build, loss="mse", preprocess=EncodeTable()).fit(raw)
    """

    __module__ = "spark_dl_ml.preprocess"

    # It is safe in threads too, but holds the GIL, for which they would make the steps wait.
    rowWise = True
    _in_fit = False

    def __init__(self, categoricalCols: Sequence[str] = ()) -> None:
        if isinstance(categoricalCols, str) or not all(isinstance(n, str) for n in categoricalCols):
            raise ConfigError(f"categoricalCols must be a list of names, not {categoricalCols!r}.")
        self.categoricalCols = list(categoricalCols)
        self.columns: list[dict[str, Any]] = []
        """What it has learned of each column. Only a fitted Model's copy has any."""

    def __call__(self, columns: Mapping[str, Any]) -> tuple[np.ndarray, ...]:
        self._check_learned()
        numbers = [each(columns[each.name], self._in_fit) for each in self._of_kind(AsNumbers)]
        categories = [each(columns[each.name]) for each in self._of_kind(AsCategories)]
        terms = [each(columns[each.name]) for each in self._of_kind(AsText)]
        # Frameworks take no input of width 0.
        nothing = [np.zeros((len((numbers or categories or terms)[0]), 1), np.int8)]
        return (
            np.concatenate(numbers or nothing, 1, dtype=np.float32),
            np.concatenate(categories or nothing, 1, dtype=np.int64),
            *([np.concatenate(terms, 1)] if terms else []),  # Only the tabular stages read text.
        )

    def __repr__(self) -> str:
        return f"EncodeTable(categoricalCols={self.categoricalCols})"

    def __getstate__(self) -> dict[str, Any]:
        import_module(self.__module__)  # Or cloudpickle would not find the class there.
        state = {"categoricalCols": self.categoricalCols, "columns": self.columns}
        return state | {"_in_fit": True} if self._in_fit else state

    def _check_learned(self) -> None:
        if not self.columns:
            raise ConfigError(
                "This EncodeTable has learned nothing. Give it to an estimator as its whole "
                "preprocess, or take the one of a fitted model: model.getPreprocess()."
            )

    def _with(self, encodings: Sequence["Encoding"]) -> "EncodeTable":
        """Return the copy that a fit trains with."""
        learned = EncodeTable(self.categoricalCols)
        learned.columns = list(map(asdict, encodings))
        learned._in_fit = True
        return learned

    def _for_scoring(self) -> "EncodeTable":
        (strict := EncodeTable(self.categoricalCols)).columns = self.columns
        return strict

    def _of_kind(self, kind: type) -> list[Any]:
        return [each for each in self._encodings if isinstance(each, kind)]

    @cached_property
    def _encodings(self) -> list["Encoding"]:
        """The `columns` as objects. All their fields are JSON values."""
        return [
            (AsCategories if "values" in each else AsText if "terms" in each else AsNumbers)(**each)
            for each in self.columns
        ]


def to_json(encoder: EncodeTable) -> bytes:
    return json.dumps(encoder._for_scoring().__getstate__()).encode()


def from_json(content: bytes) -> EncodeTable:
    vars(encoder := EncodeTable()).update(json.loads(content))
    return encoder


def spans(encoder: EncodeTable) -> list[tuple[int, slice]]:
    """Say for each column in which of the results its values are, and where."""
    found, ends = [], [0, 0, 0]
    for each in encoder._encodings:
        result, width = (0, len(each.quantiles)) if isinstance(each, AsNumbers) else (1, 1)
        result, width = (2, each.width) if isinstance(each, AsText) else (result, width)
        found.append((result, slice(ends[result], ends[result] + width)))
        ends[result] += width
    return found


def summarize(encoder: EncodeTable, sample: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return what `data_summary` says of its results, given a sample of the training rows."""
    numbers, categories = encoder._of_kind(AsNumbers), encoder._of_kind(AsCategories)
    statistics: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
    of_numbers, of_categories = (
        {name: measure(values, 0).tolist() for name, measure in statistics.items()}
        for values in (np.sort(each, 0).astype(float) for each in encoder(sample)[:2])
    )
    counts = [each.counts for each in categories] or [[0]]
    of_numbers["quantiles"] = [edges for each in numbers for edges in each.quantiles] or [[]]
    of_numbers["columns"] = [each.name for each in numbers for _ in each.quantiles] or [""]
    of_categories["columns"] = [each.name for each in categories] or [""]
    of_categories |= {"categories": list(map(len, counts)), "counts": counts}
    texts = encoder._of_kind(AsText)
    of_texts = {"shares": [each.shares for each in texts], "widths": [each.width for each in texts]}
    return [of_numbers, of_categories, *[of_texts] * bool(texts)]


@dataclass(frozen=True, kw_only=True)
class AsCategories:
    """Gives each cell's index: from 1 among the `values`, and 0 for a rare or unseen one."""

    name: str
    type: str
    values: list[Any]
    """None among them stands for null."""
    counts: list[int]
    """The training rows of each index."""
    indexed_as: str = ""
    """A digest of the labels that the values stand for, if they come from a `StringIndexer`."""

    def __call__(self, cells: Any) -> np.ndarray:
        if isinstance(cells, np.ndarray):
            cells = [cell if cell == cell else None for cell in cells.tolist()]  # NaN is a null.
        found = {cell: self._index_of(cell) for cell in set(cells)}
        indices = np.fromiter(map(found.get, cells), np.int64)
        _refuse(self.name, f"{self.type}s", cells, indices == _INVALID)
        return indices[:, None]

    def takes(self, kind: str) -> bool:
        """Whether it can read a column of this type."""
        if kind in (self.type, "string") or (self._are_flags and kind in ("number", "boolean")):
            return True
        return kind == "number" and not any(isinstance(self._meaning(v), str) for v in self.values)

    def _index_of(self, cell: Any) -> int:
        if cell in self._indices or (self.type != "string" and not isinstance(cell, str)):
            return self._indices.get(cell, 0)
        for spell, indices in self._by_spelling:
            if (key := spell(cell)) in indices:
                return indices[key]
        return _INVALID if self.type != "string" and isinstance(key, str) else 0

    def _meaning(self, cell: Any) -> Any:
        return spellings.meaning(cell, self._are_flags)

    @cached_property
    def _are_flags(self) -> bool:
        return self.type != "number" and spellings.are_flags(self.values)

    @cached_property
    def _indices(self) -> dict[Any, int]:
        return {value: index for index, value in enumerate(self.values, start=1)}

    @cached_property
    def _by_spelling(self) -> list[tuple[Callable[[Any], Any], dict[Any, int]]]:
        """Ever looser ways to match a cell. In a tie the null wins, and then the commonest."""
        values = sorted(self.values, key=lambda value: value is not None)[::-1]
        return [
            (spell, {spell(value): self._indices[value] for value in values})
            for spell in (spellings.tidy, spellings.folded, self._meaning)
        ]


@dataclass(frozen=True, kw_only=True)
class AsNumbers:
    """Gives a column's standardized values, and then a flag for each that was ever null."""

    name: str
    type: str
    holds: str
    """Whether the column holds "numbers" or "times"."""
    width: int
    places: list[int]
    """Which of the values that `read` gives are used."""
    center: list[float]
    spread: list[float]
    flagged: list[int]
    """The places whose nulls get a flag."""
    quantiles: list[list[float]]
    """For each result, increasing values that cut the training rows into bins. Empty if wide."""
    unreadable: list[str] = field(default_factory=list)
    """The words that recur among the training rows' numbers or times, and stand for a null."""
    format: str = ""
    unit: str = ""
    """With `format`, how its strings are written: see `table_formats`."""

    def __call__(self, cells: Any, in_fit: bool = False) -> np.ndarray:
        """In a fit any word counts as a null, as only some of the recurring ones are known."""
        content = formats.Content(self.holds, self.format, self.unit)
        values = formats.read(cells, self.name, self.type, content, self.width)
        invalid = np.zeros(len(values), bool)
        if isinstance(cells, list) and self.type != "array":
            for row in np.flatnonzero(np.isnan(values[:, 0])):
                word = spellings.folded(cells[row])
                if self._is_flag and word in spellings.FLAGS:
                    values[row] = spellings.FLAGS[word]
                else:
                    invalid[row] = word is not None and self._is_invalid(word, in_fit)
        if self.type == "boolean":
            invalid |= ~np.isin(np.nan_to_num(values[:, 0]), (0, 1))
        written = " ".join(filter(None, [self.holds, self.unit and f"in {self.unit}"]))
        _refuse(self.name, written + f" ({self.format})" * bool(self.format), cells, invalid)
        scaled = standardize(values[:, self.places], self.center, self.spread)
        return np.concatenate([scaled, np.isnan(values[:, self.flagged])], 1, dtype=np.float32)

    def takes(self, kind: str) -> bool:
        """Whether it can read a column of this type."""
        if kind == self.type or "array" in (kind, self.type):
            return kind == self.type
        if kind in TIMES:
            return (self.type, self.holds) == ("string", "times")
        is_plain = self.holds == "numbers" and self.unit != "%"
        return {"string": True, "number": is_plain, "boolean": self._is_flag}[kind]

    def _is_invalid(self, word: str, in_fit: bool) -> bool:
        """Whether a string that is no number or time makes its row invalid, and is no null."""
        if formats.is_blank(word) or word in map(spellings.folded, self.unreadable):
            return False
        return not in_fit or formats.has_number(word)

    @cached_property
    def _is_flag(self) -> bool:
        """Whether training had only 0 and 1."""
        if self.type == "boolean" or self.holds != "numbers" or not self.places:
            return self.type == "boolean"
        ends = standardize(np.array([0.0, 1.0]), self.center[0], self.spread[0])
        return self.quantiles[0] == ends.tolist()


Encoding = AsNumbers | AsCategories | AsText


def _refuse(name: str, held: str, cells: Any, invalid: np.ndarray) -> None:
    if invalid.any():
        raise InvalidRows(
            f"Column {name!r} held {held} in fit, but {cells[invalid.argmax()]!r:.40} cannot be "
            "read as one, or has two readings. Write it as in fit, or make it null.",
            invalid.tolist(),
        )


def standardize(values: np.ndarray, center: Any, spread: Any) -> np.ndarray:
    """Scale the values so that none is huge. A null becomes the centre, which is 0."""
    with np.errstate(over="ignore"):
        scaled = np.nan_to_num((values - center) / spread).clip(-1e6, 1e6)
    return (_SOFT_LIMIT * np.arcsinh(scaled / _SOFT_LIMIT)).astype(np.float32)


def from_cells(cells: pd.Series, data_type: pa.DataType, encoding: Encoding) -> pa.Array:
    """Convert a pandas column. Unless all are floats or arrays, cells of any type become text."""
    values = cells.astype(object).where(cells.notna(), None).tolist()
    examples = {type(cell): cell for cell in values if cell is not None}.values()
    try:
        kinds = {_check_kind(cell, encoding) for cell in examples}
        if kinds == {"array"}:
            return pa.array(
                [cell if cell is None else _numbers(cell) for cell in values], data_type
            )
        if kinds == {"number"} and pa.types.is_floating(data_type):
            return pa.array(np.array(values, np.float64))
        texts = [cell if cell is None else _as_text(cell, encoding) for cell in values]
        return pa.array(texts, pa.string())
    except (ValueError, TypeError, OverflowError) as error:
        raise DataError(
            f"Column {encoding.name!r} was of type {data_type} in fit. {error}"
        ) from None


def _check_kind(cell: Any, encoding: Encoding) -> str:
    kind = next((kind for kind, types in _KINDS.items() if isinstance(cell, types)), None)
    if kind == "time":  # pandas does not tell dates from times.
        kind = encoding.type if encoding.type in TIMES else "timestamp"
    if kind is None or not encoding.takes(kind):
        raise ValueError(f"It now holds the {type(cell).__name__} {cell!r:.40}.")
    return kind


def _as_text(cell: Any, encoding: Encoding) -> str:
    if isinstance(cell, str | np.bool_ | Integral | date):
        return str(cell)
    if isinstance(encoding, AsNumbers):  # With an exponent it has only one reading.
        text = f"{float(cell):.17e}"
        return text.replace(".", ",") if encoding.format == formats.COMMA else text
    if isinstance(cell, float) and abs(cell) > _EXACT_IN_A_FLOAT:
        raise ValueError(
            f"It now holds {cell}, a float that may have been rounded. pandas makes floats of "
            "integers beside a null, so send such rows apart."
        )
    return str(cell)


def _numbers(cell: Any) -> list[float | None]:
    return [each if each is None else float(each) for each in np.asarray(cell, object).tolist()]
