"""What a column is, and how columns make up the arrays that a network is given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from spark_dl_ml._errors import DataError

Shape = tuple[int, ...]
"""The shape of one row: it never has a batch axis."""


Shapes = Mapping[str, Shape]
"""Row shapes by `Column.key`."""


Arrays = dict[str, Any]
"""A batch by `Column.key`: an array for each column, or a list of the rows for a free one."""


Inputs = list[np.ndarray] | dict[str, np.ndarray]
"""What a network is called with: in order, or by keyword."""


EncodedAs = Literal["numbers", "categories", "classes"]


@dataclass(frozen=True, kw_only=True)
class Column:
    """One column of the user's DataFrame, in one role."""

    name: str
    key: str
    """What Arrow batches and staged files call it, so that no user's text is ever parsed."""
    kind: Literal["scalar", "array", "vector", "free", "made"]
    """A "free" column goes to `preprocess` in any shape, and a "made" one comes from there."""
    dtype: str
    """The NumPy type in which its values travel, or "string"."""
    depth: int = 0
    """How many lists and structs are around a value."""
    free_type: pa.DataType | None = None
    nullable: bool = False
    """Whether its nulls and NaNs are passed on to `preprocess`."""
    keyword: str | None = None
    """The keyword under which the network gets it, if not by position."""
    shape: Shape | None = None
    """A row's shape, if the schema gives it: for a scalar, or a Vector with ML metadata."""
    num_classes: int | None = None
    class_names: tuple[str, ...] | None = None
    categories: tuple[tuple[int, int], ...] = ()
    """By ML metadata: the place of each value that is a category, and how many there are."""
    encoded_as: EncodedAs | None = None
    """What a raw table's column is taken for, before its values are seen."""
    class_values: tuple[Any, ...] | None = None
    """The values of a label that is converted to its index among them."""

    @property
    def is_integer(self) -> bool:
        return self.dtype.startswith(("int", "uint"))

    @property
    def is_text(self) -> bool:
        return self.dtype == "string"

    @property
    def item_bytes(self) -> int:
        return numpy_type(self.dtype).itemsize

    @property
    def cleaned_type(self) -> pa.DataType:
        if self.free_type is not None:
            return self.free_type
        leaf = pa.type_for_alias(self.dtype)
        return leaf if self.kind == "scalar" else pa.list_(leaf)

    @property
    def indices_key(self) -> str:
        """Where a Vector's indices are. They are empty in a dense row."""
        return f"{self.key}_indices"

    @property
    def size_key(self) -> str:
        """Where a Vector's size is, until it has been checked. It is null in a dense row."""
        return f"{self.key}_size"


@dataclass(frozen=True, kw_only=True)
class TensorSpec:
    """One input, label or weight: some columns side by side, in a given shape and type."""

    columns: tuple[Column, ...]
    shape: Shape
    dtype: str
    varies: bool = False
    """Whether each batch keeps the shape that `preprocess` gave it. `shape` is then an example."""

    def assemble(self, arrays: Arrays) -> Any:
        """Join the columns into a new array, which the network is free to overwrite.

        A `Scaled` that is the whole input stays one.
        """
        shapes = {column.key: arrays[column.key].shape[1:] for column in self.columns}
        shape = shapes[self.columns[0].key] if self.varies else self.shape
        check_size(self.columns, shapes, shape)
        dtype = numpy_type(self.dtype)
        first, parts = arrays[self.columns[0].key], []
        if isinstance(first, Scaled) and (first.shape[1:], first.dtype) == (shape, dtype):
            return first
        for column in self.columns:
            values = expanded(arrays[column.key])
            if dtype.kind not in "fO" and not np.can_cast(values.dtype, dtype):
                values = _cast_exactly(values, dtype, column)
            parts.append(values.reshape(len(values), prod(values.shape[1:])))
        joined = np.concatenate(parts, axis=1, dtype=dtype, casting="unsafe")
        return joined.reshape(len(joined), *shape)


def assemble_inputs(specs: Sequence[TensorSpec], arrays: Arrays) -> Inputs:
    by_keyword = {k: spec.assemble(arrays) for spec in specs if (k := spec.columns[0].keyword)}
    return by_keyword or [spec.assemble(arrays) for spec in specs]


def map_inputs(change: Callable[[Any], Any], inputs: Inputs) -> Inputs:
    if isinstance(inputs, dict):
        return {keyword: change(array) for keyword, array in inputs.items()}
    return [change(array) for array in inputs]


def numpy_type(dtype: str) -> np.dtype:
    # NumPy has no bfloat16: the framework narrows such an input itself.
    return np.dtype({"bfloat16": "float32", "string": "object"}.get(dtype, dtype))


def natural_shape(columns: tuple[Column, ...], shapes: Shapes) -> Shape:
    """Return the shape of an input for which `inputShapes` names none."""
    if len(columns) == 1 and shapes[columns[0].key]:
        return shapes[columns[0].key]
    return (sum(prod(shapes[column.key]) for column in columns),)


def check_size(columns: tuple[Column, ...], shapes: Shapes, wanted: Shape) -> None:
    size = prod(natural_shape(columns, shapes))
    if size != prod(wanted):
        raise DataError(
            f"A row of {describe(columns)} has {size} values, but the model's input has shape "
            f"{list(wanted)}, which takes {prod(wanted)}. Check featuresCol and inputShapes."
        )
    for column in (each for each in columns if _scrambles(shapes[each.key], wanted)):
        raise DataError(
            f"Column {column.name!r} has shape {list(shapes[column.key])} per row, but the model's "
            f"input has shape {list(wanted)}, and reshaping would scramble the values. Transpose "
            "them in the network or in preprocess, or flatten the column if that is meant."
        )


def _scrambles(shape: Shape, wanted: Shape) -> bool:
    """Whether a reshape does more than either join neighbouring axes or split some."""
    if len(shape) < 2:
        return False
    ours, theirs = (
        {stride for axis in range(len(each)) if 1 < (stride := prod(each[axis:])) < prod(shape)}
        for each in (shape, wanted)
    )
    return not (ours <= theirs or theirs <= ours)


def check_text(columns: tuple[Column, ...], dtype: str | None) -> None:
    for column in columns:
        if column.is_text and dtype != "string":
            raise DataError(
                f"Column {column.name!r} holds strings, but goes into an input of numbers. Index "
                "it with StringIndexer, or give it an input of its own with dtype 'string'."
            )
        if dtype == "string" and not column.is_text:
            raise DataError(
                f"Column {column.name!r} holds numbers, but goes into an input of strings. Cast "
                "it, or give it an input of its own."
            )


def describe(columns: Iterable[Column]) -> str:
    """Name columns for an error message."""
    names = [repr(column.name) for column in columns]
    if len(names) > 4:
        names[3:-1] = ["..."]
    return f"column{'s' if len(names) > 1 else ''} {', '.join(names)}"


def _cast_exactly(values: np.ndarray, dtype: np.dtype, column: Column) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        cast = values.astype(dtype)
    changed = values[cast != values]
    if changed.size:
        raise DataError(
            f"Column {column.name!r} holds {changed[0]}, which the model's {dtype} input cannot. "
            "Correct the column, or choose another type in inputTypes."
        )
    return cast


@dataclass(frozen=True)
class Scaled:
    """An input that travels as bytes, at a quarter of its size, and becomes floats on the device.

    It stands for `values * factor + offset` in float32. All three are arrays, or all are tensors.
    """

    values: Any
    factor: Any
    offset: Any

    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> "Scaled":
        return replace(self, values=self.values[rows])


def expanded(array: Any) -> Any:
    """Do the arithmetic of a `Scaled`, on the device that has it. All else stays as it is."""
    if not isinstance(array, Scaled):
        return array
    result = array.values * array.factor
    result += array.offset
    return result


def moved(put: Callable[[np.ndarray], Any], array: Any) -> Any:
    """Copy an array or a `Scaled` to a device."""
    if not isinstance(array, Scaled):
        return put(array)
    return Scaled(put(array.values), put(array.factor), put(array.offset))


def concatenated(parts: Sequence[Any]) -> Any:
    if not isinstance(parts[0], Scaled):
        return np.concatenate(parts)
    return replace(parts[0], values=np.concatenate([each.values for each in parts]))
