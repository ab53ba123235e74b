"""Converts a raw table's column as pandas or JSON has it, to what its encoding reads."""

from datetime import date
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_dl_ml._encoding import text
from spark_dl_ml._encoding.columns import TIMES, AsCategories, AsNumbers
from spark_dl_ml._errors import DataError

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
        return f"{float(cell):.17e}".replace(".", "," if encoding.format == text.COMMA else ".")
    if isinstance(cell, float) and abs(cell) > _EXACT_IN_A_FLOAT:
        raise ValueError(
            f"It now holds {cell}, a float that may have been rounded. pandas makes floats of "
            "integers beside a null, so send such rows apart."
        )
    return str(cell)


def _numbers(cell: Any) -> list[float | None]:
    return [each if each is None else float(each) for each in np.asarray(cell, object).tolist()]
