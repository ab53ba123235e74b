"""Arrow's types and arrays, and the one conversion of cleaned rows to NumPy."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_dl_ml._data.columns import Arrays, Column, Shape, Shapes
from spark_dl_ml._errors import DataError


def to_arrays(table: pa.Table, columns: Iterable[Column], shapes: Shapes) -> Arrays:
    """Convert columns to dense arrays of shape (rows, *row shape), which may be read-only views."""
    return {column.key: _to_array(table, column, shapes[column.key]) for column in columns}


def _to_array(table: pa.Table, column: Column, shape: Shape) -> Any:
    cells, rows, width = table[column.key], table.num_rows, prod(shape)
    if column.class_values:
        return pc.index_in(cells, pa.array(column.class_values, cells.type)).to_numpy()
    if column.encoded_as and cells.null_count and pa.types.is_integer(cells.type):
        return cells.to_pandas(integer_object_nulls=True).to_numpy()  # Floats would round ids.
    if column.kind == "free":
        cells = _to_cells(cells.combine_chunks())
        # Always a list, though the arrays of one batch may happen to have the same length.
        return list(cells) if column.depth else cells
    if cells.null_count:  # Of a Vector.
        cells = cells.fill_null([np.nan] * width)
    values = leaf_values(cells)
    if len(values) == rows * width:
        return values.reshape(rows, *shape)

    # Some rows are sparse. A row that stores every value is dense, with or without indices.
    stored = pc.list_value_length(cells).to_numpy()
    indexed = pc.list_value_length(table[column.indices_key]).to_numpy() == stored
    from_indexed = np.repeat(indexed, stored)
    dense = np.zeros((rows, width), dtype=values.dtype)
    dense[~indexed] = values[~from_indexed].reshape(-1, width)
    row_numbers = np.repeat(np.flatnonzero(indexed), stored[indexed])
    dense[row_numbers, leaf_values(table[column.indices_key])] = values[from_indexed]
    return dense


def _to_cells(array: pa.Array) -> Any:
    """Convert a column for `preprocess`: regular numbers and times to arrays, all else to lists."""
    if pa.types.is_primitive(array.type):
        return array.to_numpy(zero_copy_only=False, writable=True)
    if not is_list(array.type):
        return array.to_pylist()
    if array.null_count:
        present = iter(_to_cells(array.drop_null()))
        return [next(present) if is_valid else None for is_valid in array.is_valid().to_pylist()]
    values, lengths = _to_cells(array.flatten()), pc.list_value_length(array).to_numpy()
    if isinstance(values, np.ndarray) and len(np.unique(lengths)) == 1:
        return values.reshape(len(lengths), lengths[0], *values.shape[1:])
    cells = [values[start:stop] for start, stop in pairwise([0, *np.cumsum(lengths)])]
    return cells if isinstance(values, np.ndarray) else list(map(_stack_if_regular, cells))


def _stack_if_regular(parts: list[Any]) -> Any:
    shapes = {part.shape if isinstance(part, np.ndarray) else None for part in parts}
    return np.stack(parts) if len(shapes) == 1 and None not in shapes else parts


def leaf_values(column: pa.ChunkedArray) -> np.ndarray:
    """Return all the values that a cleaned column stores, in order."""
    if pa.types.is_nested(column.type):
        column = pc.list_flatten(column)
    return column.to_numpy()


def list_array(values: pa.Array, lengths: np.ndarray) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)


def is_list(data_type: pa.DataType) -> bool:
    return type(data_type) in (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def to_python(values: pa.Array) -> list[Any]:
    """List the cells. Arrow alone would give a map as a list of pairs."""
    cells = values.to_pylist()
    return [cell and dict(cell) for cell in cells] if pa.types.is_map(values.type) else cells


def with_leaves(
    data_type: pa.DataType,
    leaf: Callable[[pa.DataType], pa.DataType],
    make_list: Callable[[pa.DataType], pa.DataType] = pa.list_,
) -> pa.DataType:
    """Return the same nest of lists and structs around other innermost types."""
    if is_list(data_type):
        return make_list(with_leaves(data_type.value_type, leaf, make_list))
    if pa.types.is_struct(data_type):
        return pa.struct([(f.name, with_leaves(f.type, leaf, make_list)) for f in data_type])
    return leaf(data_type.value_type if pa.types.is_dictionary(data_type) else data_type)


def plain(data_type: pa.DataType) -> pa.DataType:
    """Return the type with 32-bit offsets, which Spark and Petastorm use."""
    small = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}
    return with_leaves(data_type, lambda leaf: small.get(leaf, leaf))


def large(data_type: pa.DataType) -> pa.DataType:
    """Return the type with 64-bit offsets. A plain chunk ends at 2**31 values or bytes."""
    wide = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}
    return with_leaves(data_type, lambda leaf: wide.get(leaf, leaf), pa.large_list)


def to_text(data_type: pa.DataType) -> str:
    """Write a type for JSON, as Arrow serializes a schema."""
    return pa.schema({"value": data_type}).serialize().to_pybytes().hex()


def from_text(text: str) -> pa.DataType:
    return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(text))).types[0]


def _classes_of(label: np.ndarray) -> np.ndarray:
    """Return each row's class, from indices or from one-hot rows."""
    flat = label.reshape(len(label), -1)
    is_one_hot = flat.shape[1] > 1 and np.isin(flat, (0, 1)).all() and (flat.sum(1) == 1).all()
    if is_one_hot:
        return flat.argmax(1)
    if flat.shape[1] > 1 or (flat != np.floor(flat)).any():
        raise DataError(
            "classWeight needs one class for each row, as a whole number or a one-hot Vector, but "
            "the label has other values. Use weightCol, or weigh them in the loss."
        )
    return flat[:, 0].astype(np.int64)


def count_by_class(label: np.ndarray) -> Counter[int]:
    """Count the rows of each class. A negative label is one that the loss ignores."""
    classes, counts = np.unique(_classes_of(label), return_counts=True)
    return Counter({c: n for c, n in zip(classes.tolist(), counts.tolist(), strict=True) if c >= 0})


def weigh_by_class(label: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Look up each row's weight. A class that `weights` lacks has 1."""
    classes = _classes_of(label)
    is_known = (classes >= 0) & (classes < len(weights))
    return np.where(is_known, weights[classes * is_known], 1).astype(weights.dtype)
