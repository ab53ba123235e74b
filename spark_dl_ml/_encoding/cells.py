"""Checks and converts a raw table's column as pandas or JSON has it."""

from datetime import date, datetime, time, timezone
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_dl_ml._encoding import text
from spark_dl_ml._errors import DataError

_EXACT_IN_A_FLOAT = 2**53


def from_cells(cells: pd.Series, name: str, data_type: pa.DataType) -> pa.Array:
    """Convert to the type that the column had in `fit`, but never text to a number or back."""
    convert = _converter(data_type)
    try:
        pairs = zip(cells.astype(object), cells.isna(), strict=True)
        return pa.array([None if is_null else convert(cell) for cell, is_null in pairs], data_type)
    except (ValueError, OverflowError) as error:
        raise DataError(f"Column {name!r} was of type {data_type} in fit. {error}") from None


def _converter(data_type: pa.DataType) -> Any:
    kinds = (
        (pa.types.is_floating, _number),
        (pa.types.is_integer, _whole),
        (pa.types.is_boolean, _boolean),
        (pa.types.is_date, _date),
        (pa.types.is_timestamp, _time),
        (pa.types.is_list, _numbers),
    )
    return next((convert for matches, convert in kinds if matches(data_type)), _string)


def _expect(cell: Any, kind: Any, advice: str = "") -> Any:
    is_flag = isinstance(cell, bool | np.bool_)
    if not isinstance(cell, kind) or is_flag != isinstance(np.True_, kind):
        raise ValueError(f"It now holds the {type(cell).__name__} {cell!r:.40}.{advice}")
    return cell


def _string(cell: Any) -> str:
    return _expect(cell, str)


def _boolean(cell: Any) -> bool:
    return bool(_expect(cell, bool | np.bool_))


def _number(cell: Any) -> float:
    return float(_expect(cell, (Real, Decimal)))


def _whole(cell: Any) -> int:
    _expect(cell, (Real, Decimal))
    if not isinstance(cell, Integral | Decimal) and abs(cell) > _EXACT_IN_A_FLOAT:
        raise ValueError(
            f"It now holds {cell}, a float that may have been rounded. pandas makes floats of "
            "integers beside a null, so send such rows apart."
        )
    if cell != int(cell):
        raise ValueError(f"It now holds {cell}, which is no whole number.")
    return int(cell)


def _numbers(cell: Any) -> list[float | None]:
    values = np.asarray(_expect(cell, (list, tuple, np.ndarray)), object).tolist()
    return [None if v is None else float(v) if isinstance(v, bool) else _number(v) for v in values]


def _date(cell: Any) -> date:
    """Take the day as it is written, whatever zone follows it."""
    day = _time(cell.strip()[:10]) if isinstance(cell, str) else _expect(cell, date)
    return date(day.year, day.month, day.day)


def _time(cell: Any) -> datetime:
    """Return the time in UTC, which it is taken to be in if it names no zone."""
    given: Any = (text.to_time(cell) or cell) if isinstance(cell, str) else cell
    given = _expect(given, date, " Write times as in ISO 8601: '2024-03-01T12:00:00Z'.")
    if not isinstance(given, datetime):
        return datetime.combine(given, time())
    return given.astimezone(timezone.utc).replace(tzinfo=None) if given.tzinfo else given
