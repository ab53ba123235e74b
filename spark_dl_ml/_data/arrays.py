"""The one conversion from cleaned Arrow rows to NumPy, for fit and transform alike."""

from collections.abc import Iterable
from math import prod

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_dl_ml._data.columns import Column, Shape, Shapes


def to_arrays(table: pa.Table, columns: Iterable[Column], shapes: Shapes) -> dict[str, np.ndarray]:
    """A dense array of shape (rows, *row shape) for each column. They may be read-only views."""
    return {column.key: _to_array(table, column, shapes[column.key]) for column in columns}


def leaf_values(column: pa.ChunkedArray) -> np.ndarray:
    """All the values that a cleaned column stores, in order."""
    if pa.types.is_nested(column.type):
        column = pc.list_flatten(column)
    return column.to_numpy()


def _to_array(table: pa.Table, column: Column, shape: Shape) -> np.ndarray:
    values = leaf_values(table[column.key])
    rows, width = table.num_rows, prod(shape)
    if len(values) == rows * width:
        return values.reshape(rows, *shape)

    # Some rows are sparse. A row that stores every value is dense, with or without indices.
    stored = pc.list_value_length(table[column.key]).to_numpy()
    indexed = pc.list_value_length(table[column.indices_key]).to_numpy() == stored
    from_indexed = np.repeat(indexed, stored)
    dense = np.zeros((rows, width), dtype=values.dtype)
    dense[~indexed] = values[~from_indexed].reshape(-1, width)
    row_numbers = np.repeat(np.flatnonzero(indexed), stored[indexed])
    dense[row_numbers, leaf_values(table[column.indices_key])] = values[from_indexed]
    return dense
