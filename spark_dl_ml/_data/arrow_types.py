"""Arrow has several types for one kind of value. These functions choose among them."""

from collections.abc import Callable

import pyarrow as pa


def is_list(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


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
