"""Takes rows from a table in any order, faster than Arrow's `take`, which copies lists by value."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrow_types import is_list


def taker(table: pa.Table) -> Callable[[np.ndarray], pa.Table]:
    """Make a fast `table.take`, for a table with one chunk of large types in each column."""
    columns = [_column_taker(column.chunk(0)) for column in table.columns]
    return lambda rows: pa.Table.from_arrays([take(rows) for take in columns], schema=table.schema)


def _column_taker(array: pa.Array) -> Callable[[np.ndarray], pa.Array]:
    matrix = _as_matrix(array)
    if matrix is None:
        return array.take

    def take(rows: np.ndarray) -> pa.Array:
        offsets = np.arange(len(rows) + 1) * matrix.shape[1]
        return pa.LargeListArray.from_arrays(offsets, matrix.take(rows, axis=0).ravel())

    return take


def _as_matrix(array: pa.Array) -> np.ndarray | None:
    """View the array as a matrix, if it holds lists of numbers that all have one length."""
    if not is_list(array.type) or array.null_count:
        return None
    values, lengths = array.flatten(), np.diff(array.offsets.to_numpy())
    numbers = pa.types.is_floating(values.type) or pa.types.is_integer(values.type)
    if not numbers or values.null_count or np.ptp(lengths):
        return None
    return values.to_numpy().reshape(len(array), lengths[0])
