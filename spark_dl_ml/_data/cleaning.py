"""Finds the invalid rows, and puts the others into the one layout that all else reads.

In that layout a scalar is a primitive column, and an array of any depth is one flat list. A Vector
is a list of values beside a list of indices, so a sparse row stays sparse. A column for
`preprocess` keeps its nesting.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_dl_ml._data import limits
from spark_dl_ml._data.arrays import is_list, list_array, with_leaves
from spark_dl_ml._data.columns import Column, Shape
from spark_dl_ml._errors import DataError, InvalidRow, InvalidRows

T = TypeVar("T")

REMEDY = "Filter such rows out, or set handleInvalid to 'skip' or 'keep'."

Reasons = dict[int, str]
"""Why rows are invalid, by their numbers."""


@dataclass(frozen=True)
class CleanedRows:
    table: pa.Table
    """The valid rows."""
    shapes: dict[str, Shape]
    """Each column's row shape. Empty if no row is valid."""
    valid: np.ndarray
    """For each row that came in, whether it is in `table`."""


def clean(
    batch: pa.RecordBatch,
    columns: Sequence[Column],
    *,
    drop_invalid: bool,
    sizes: Mapping[str, int] | None = None,
    reasons: Reasons | None = None,
) -> CleanedRows:
    """Cast, then refuse or drop rows with a null, NaN or infinity, then check the shapes.

    A row is also invalid if a column has another number of values than `sizes` gives for it.
    """
    arrays = {column.key: _typed(batch[column.key], column) for column in columns}
    valid = np.ones(batch.num_rows, dtype=bool)

    def drop(invalid: np.ndarray, reason: str) -> None:
        if invalid.any() and not drop_invalid:
            raise DataError(f"{reason} Clean the column, or set handleInvalid to 'skip' or 'keep'.")
        if reasons is not None:
            reasons.update(dict.fromkeys(np.flatnonzero(invalid & valid).tolist(), reason))
        valid[invalid] = False

    for column in (each for each in columns if not each.nullable):
        others = f", a NaN, or a number that is infinite as {column.dtype}"
        reason = f"Column {column.name!r} holds a null{others if 'float' in column.dtype else ''}."
        drop(_invalid_rows(arrays[column.key]), reason)
        if size := (sizes or {}).get(column.key):
            found = _count_values(arrays[column.key])
            if column.kind == "vector":
                declared = _cast(batch[column.size_key], "int32")
                found = pc.coalesce(declared, pa.array(found, pa.int32())).to_numpy()
            drop(found != size, f"Column {column.name!r} does not have the model's {size} values.")
    if not valid.any():
        return CleanedRows(pa.table({}), {}, valid)

    def kept(array: pa.Array) -> pa.Array:
        return array if valid.all() else array.filter(pa.array(valid))

    table: dict[str, pa.Array] = {}
    shapes: dict[str, Shape] = {}
    for column in columns:
        array = kept(arrays[column.key])
        if column.kind == "free" or column.is_text:
            _check_sizes(array, f"Column {column.name!r}")
        if column.kind == "free":
            table[column.key], shapes[column.key] = array, ()
        elif column.kind == "vector":
            declared = _cast(kept(batch[column.size_key]), "int32")
            if size := _vector_size(pc.coalesce(declared, pc.list_value_length(array)), column):
                shapes[column.key] = (size,)
            table[column.key] = array
            table[column.indices_key] = _cast(kept(batch[column.indices_key]), "int32")
        else:
            table[column.key], shapes[column.key] = _flatten(array, column)
        limits.check_values(f"Column {column.name!r}", shapes.get(column.key, ()))
    return CleanedRows(pa.table(table), shapes, valid)


def ragged_error(column: Column, lengths: Iterable[object]) -> DataError:
    return DataError(
        f"Column {column.name!r} must have the same length in every row, but has lengths "
        f"{', '.join(map(str, lengths))}. Pad or cut its rows to one length, as "
        "preprocess=PadSequences() does."
    )


def _typed(array: pa.Array, column: Column) -> pa.Array:
    if column.encoded_as and pa.types.is_string(array.type):
        return array  # Its encoding reads strings, whatever type the column had in fit.
    if column.free_type is not None:
        return array.cast(column.free_type, safe=False)
    if column.kind == "vector" and array.null_count == len(array):
        return pa.nulls(len(array), column.cleaned_type)  # From pandas, such a batch has no type.
    if not column.nullable or column.kind != "scalar":
        return _cast(array, column.dtype)
    try:
        return array.cast(column.dtype).fill_null(np.nan)
    except pa.ArrowInvalid:
        raise DataError(
            f"Under handleInvalid 'pass' numbers are doubles, but column {column.name!r} holds an "
            "integer that no double can. Cast it to a string."
        ) from None


def _vector_size(sizes: pa.Array, column: Column) -> int | None:
    if sizes.null_count < len(sizes):
        return _only_length(sizes.drop_null(), column)
    if column.shape is None and not column.encoded_as:  # An encoding learns it from other rows.
        raise DataError(
            f"Column {column.name!r} is null in a whole batch, so its size is unknown. Declare "
            "that with VectorSizeHint."
        )
    return column.shape[0] if column.shape else None


def _cast(array: pa.Array, dtype: str) -> pa.Array:
    """Cast the innermost values. A double that float32 cannot hold becomes infinite."""
    return array.cast(with_leaves(array.type, lambda _: pa.type_for_alias(dtype)), safe=False)


def _check_sizes(array: pa.Array, what: str) -> None:
    if pa.types.is_struct(array.type):
        for field in array.flatten():
            _check_sizes(field, what)
    elif is_list(array.type):
        limits.check_values(what, (pc.max(pc.list_value_length(array)).as_py() or 0,))
        _check_sizes(array.flatten(), what)
    elif array.type in (pa.string(), pa.binary()):
        limits.check_bytes(what, pc.max(pc.binary_length(array)).as_py() or 0)


def _invalid_rows(array: pa.Array) -> np.ndarray:
    if pa.types.is_floating(array.type):
        return ~np.isfinite(array.to_numpy(zero_copy_only=False))  # A null arrives as NaN.
    invalid = np.zeros(len(array), dtype=bool)
    if array.null_count:
        invalid |= array.is_null().to_numpy(zero_copy_only=False)
    if is_list(array.type):
        elements = np.flatnonzero(_invalid_rows(array.flatten()))
        if elements.size:
            ends = np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy())
            invalid[np.searchsorted(ends, elements, side="right")] = True
    return invalid


def _count_values(array: pa.Array) -> np.ndarray:
    if not is_list(array.type):  # From pandas, a batch of nulls has no lists.
        return np.zeros(len(array), np.int64)
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    if not is_list(array.type.value_type):
        return lengths
    rows = np.repeat(np.arange(len(array)), lengths)
    return np.bincount(rows, _count_values(array.flatten()), len(array)).astype(np.int64)


def _flatten(array: pa.Array, column: Column) -> tuple[pa.Array, Shape]:
    values, shape = array, []
    while is_list(values.type):
        shape.append(_only_length(pc.list_value_length(values), column))
        values = values.flatten()
    if len(shape) > 1:
        array = list_array(values, np.full(len(array), len(values) // len(array)))
    return array, tuple(shape)


def _only_length(lengths: pa.Array, column: Column) -> int:
    found = sorted(pc.unique(lengths).to_pylist())
    if len(found) > 1:
        raise ragged_error(column, found if len(found) <= 6 else [*found[:5], "...", found[-1]])
    if found == [0]:
        raise DataError(f"Column {column.name!r} has rows of length 0. Fill them or filter them.")
    return found[0]


def without_invalid(
    function: Callable[[np.ndarray], T], rows: np.ndarray, reasons: Reasons | None = None
) -> Iterator[tuple[np.ndarray, T]]:
    """Yield the groups of `rows` that a user's function takes, with its results for them.

    Where it raises `InvalidRow`, the group is split until that row is alone, and goes to `reasons`.
    """
    try:
        result = function(rows)
    except InvalidRow as error:
        if len(rows) == 1:
            if reasons is not None:
                reasons[rows.item()] = str(error)
            return
        groups = np.array_split(rows, 2)
        named = np.array(error.invalid if isinstance(error, InvalidRows) else (), bool)
        if isinstance(error, InvalidRows) and error.others is not None:
            if reasons is not None:
                reasons.update(dict.fromkeys(rows[named].tolist(), str(error)))
            yield from [] if named.all() else [(rows[~named], error.others)]
            return
        if len(named) == len(rows) and named.any():
            # Its message is about one of them, so each is asked for its own.
            groups = [rows[~named], *(() if reasons is None else rows[named, None])]
    else:
        yield rows, result
        return
    for group in filter(len, groups):
        yield from without_invalid(function, group, reasons)


def renumbered(reasons: Reasons, numbers: np.ndarray) -> Reasons:
    """Turn reasons by place in a subset into reasons by the subset's row `numbers`."""
    return {int(numbers[row]): reason for row, reason in reasons.items()}
