"""The `preprocess` that takes a raw table, and its form as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import date
from decimal import Decimal
from functools import cached_property
from importlib import import_module
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_dl_ml._data import table_cells
from spark_dl_ml._data.preprocessor import Preprocessor
from spark_dl_ml._data.table_columns import TIMES, AsCategories, AsNumbers
from spark_dl_ml._errors import ConfigError, DataError

ENCODING_FILE = "encoding.json"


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

    def __call__(self, columns: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        self._check_learned()
        numbers = [each(columns[each.name], self._in_fit) for each in self._of_kind(AsNumbers)]
        categories = [each(columns[each.name]) for each in self._of_kind(AsCategories)]
        # Frameworks take no input of width 0.
        nothing = [np.zeros((len((numbers or categories)[0]), 1), np.int8)]
        return (
            np.concatenate(numbers or nothing, 1, dtype=np.float32),
            np.concatenate(categories or nothing, 1, dtype=np.int64),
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

    def _with(self, encodings: Sequence[AsNumbers | AsCategories]) -> "EncodeTable":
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
    def _encodings(self) -> list[AsNumbers | AsCategories]:
        return [(AsCategories if "values" in each else AsNumbers)(**each) for each in self.columns]


def to_json(encoder: EncodeTable) -> bytes:
    return json.dumps(encoder._for_scoring().__getstate__()).encode()


def from_json(content: bytes) -> EncodeTable:
    vars(encoder := EncodeTable()).update(json.loads(content))
    return encoder


def spans(encoder: EncodeTable) -> list[tuple[int, slice]]:
    """Say for each column in which of the two results its values are, and where."""
    found, ends = [], [0, 0]
    for each in encoder._encodings:
        result, width = (0, len(each.quantiles)) if isinstance(each, AsNumbers) else (1, 1)
        found.append((result, slice(ends[result], ends[result] + width)))
        ends[result] += width
    return found


def summarize(encoder: EncodeTable, sample: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return what `data_summary` says of its two results, given a sample of the training rows."""
    numbers, categories = encoder._of_kind(AsNumbers), encoder._of_kind(AsCategories)
    statistics: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
    of_numbers, of_categories = (
        {name: measure(values, 0).tolist() for name, measure in statistics.items()}
        for values in (np.sort(each, 0).astype(float) for each in encoder(sample))
    )
    counts = [each.counts for each in categories] or [[0]]
    of_numbers["quantiles"] = [edges for each in numbers for edges in each.quantiles] or [[]]
    of_numbers["columns"] = [each.name for each in numbers for _ in each.quantiles] or [""]
    of_categories["columns"] = [each.name for each in categories] or [""]
    return [of_numbers, of_categories | {"categories": list(map(len, counts)), "counts": counts}]


_EXACT_IN_A_FLOAT = 2**53
_KINDS: dict[str, Any] = {
    "string": str,
    "boolean": (bool, np.bool_),
    "number": (Real, Decimal),
    "time": date,
    "array": (list, tuple, np.ndarray),
}


def from_cells(
    cells: pd.Series, data_type: pa.DataType, encoding: AsNumbers | AsCategories
) -> pa.Array:
    """Convert to strings, in which cells of several types fit, unless all are as in `fit`."""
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


def _check_kind(cell: Any, encoding: AsNumbers | AsCategories) -> str:
    kind = next((kind for kind, types in _KINDS.items() if isinstance(cell, types)), None)
    if kind == "time":  # pandas does not tell dates from times.
        kind = encoding.type if encoding.type in TIMES else "timestamp"
    if kind is None or not encoding.takes(kind):
        raise ValueError(f"It now holds the {type(cell).__name__} {cell!r:.40}.")
    return kind


def _as_text(cell: Any, encoding: AsNumbers | AsCategories) -> str:
    if isinstance(cell, str | np.bool_ | Integral | date):
        return str(cell)
    if isinstance(encoding, AsNumbers):  # With an exponent it has only one reading.
        return f"{float(cell):.17e}".replace(
            ".", "," if encoding.format == table_cells.COMMA else "."
        )
    if isinstance(cell, float) and abs(cell) > _EXACT_IN_A_FLOAT:
        raise ValueError(
            f"It now holds {cell}, a float that may have been rounded. pandas makes floats of "
            "integers beside a null, so send such rows apart."
        )
    return str(cell)


def _numbers(cell: Any) -> list[float | None]:
    return [each if each is None else float(each) for each in np.asarray(cell, object).tolist()]
