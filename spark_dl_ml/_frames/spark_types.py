"""Spark's types in NumPy's and Arrow's terms, and the expressions that fetch them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyspark import sql
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, functions, types

from spark_dl_ml._data.arrays import is_list, plain
from spark_dl_ml._data.columns import Column

_DTYPES: dict[type[types.DataType], str] = {
    types.BooleanType: "bool",
    types.ByteType: "int8",
    types.ShortType: "int16",
    types.IntegerType: "int32",
    types.LongType: "int64",
    types.FloatType: "float32",
    types.DoubleType: "float64",
    types.StringType: "string",
}
_ARROW: dict[type[types.DataType], pa.DataType] = {
    **{cls: pa.type_for_alias(name) for cls, name in _DTYPES.items()},
    types.BinaryType: pa.binary(),
    types.DateType: pa.date32(),
}
_TIMES: dict[type[types.DataType], pa.DataType] = {
    types.TimestampType: pa.timestamp("us"),
    types.TimestampNTZType: pa.timestamp("us"),
}
_SPARK: dict[pa.DataType, types.DataType] = {
    **{arrow: cls() for cls, arrow in _ARROW.items()},
    pa.uint8(): types.ShortType(),
    pa.uint16(): types.IntegerType(),
    pa.uint32(): types.LongType(),
    pa.uint64(): types.LongType(),
    pa.float16(): types.FloatType(),
}


def innermost(data_type: types.DataType) -> types.DataType:
    """Return the type of the values in an array of any depth."""
    while isinstance(data_type, types.ArrayType):
        data_type = data_type.elementType
    return data_type


def depth(data_type: types.DataType) -> int:
    if isinstance(data_type, types.ArrayType):
        return 1 + depth(data_type.elementType)
    if isinstance(data_type, types.StructType):
        return 1 + max((depth(field.dataType) for field in data_type), default=0)
    return 0


def dtype_of(data_type: types.DataType) -> str | None:
    """Return the name that `Column.dtype` has for a number or a string. Else None."""
    if isinstance(data_type, types.DecimalType):
        # Databases hand over ids as decimals.
        return "int64" if data_type.scale == 0 and data_type.precision <= 18 else "float64"
    return _DTYPES.get(type(data_type))


def to_arrow(data_type: types.DataType, nested: bool = False) -> pa.DataType | None:
    """Return the type in which `preprocess` gets such a column, or None if it cannot."""
    if isinstance(data_type, types.ArrayType):
        element = to_arrow(data_type.elementType, nested=True)
        return None if element is None else pa.list_(element)
    if isinstance(data_type, types.StructType):
        fields = {field.name: to_arrow(field.dataType, nested=True) for field in data_type}
        return None if any(each is None for each in fields.values()) else pa.struct(fields)
    if dtype := dtype_of(data_type):
        return pa.type_for_alias(dtype)
    # Within a nest, Spark's two kinds of UDF would give times in different zones.
    return (_ARROW if nested else _ARROW | _TIMES).get(type(data_type))


def from_parquet(schema: pa.Schema) -> types.StructType:
    """Convert a file's schema. Spark's own reading of it would import the classes that it names."""
    metadata: dict[str, Any] = {}
    with suppress(KeyError, TypeError, ValueError):
        saved = json.loads(schema.metadata[b"org.apache.spark.sql.parquet.row.metadata"])
        metadata = {field["name"]: field["metadata"] for field in saved["fields"]}
    return types.StructType(
        [
            types.StructField(f.name, from_arrow(plain(f.type)), True, metadata.get(f.name))
            for f in schema
        ]
    )


def from_arrow(data_type: pa.DataType) -> types.DataType:
    if is_list(data_type):
        return types.ArrayType(from_arrow(data_type.value_type))
    if pa.types.is_struct(data_type):
        if [field.name for field in data_type] == VectorUDT.sqlType().names:
            return VectorUDT()
        return types.StructType([types.StructField(f.name, from_arrow(f.type)) for f in data_type])
    if pa.types.is_map(data_type):
        return types.MapType(from_arrow(data_type.key_type), from_arrow(data_type.item_type))
    if pa.types.is_decimal(data_type):
        return types.DecimalType(data_type.precision, data_type.scale)
    if pa.types.is_timestamp(data_type):
        return types.TimestampType()
    return _SPARK.get(data_type, types.NullType())


def expressions(dataset: DataFrame, columns: Iterable[Column]) -> dict[str, sql.Column]:
    """Make the expressions, by key, for the Arrow columns that `cleaning.clean` reads."""
    data_types = {field.name: field.dataType for field in dataset.schema.fields}
    result = {}
    for column in columns:
        source, data_type = (by_name(column.name), data_types[column.name])
        if column.kind == "vector":
            # Field by field: the whole struct, with its null indices, is many times slower.
            vector = functions.unwrap_udt(source)
            no_indices = functions.array().cast("array<int>")
            result[column.key] = vector["values"]
            result[column.indices_key] = functions.coalesce(vector["indices"], no_indices)
            result[column.size_key] = vector["size"]
        elif isinstance(data_type, types.TimestampType):
            result[column.key] = functions.unix_micros(source)  # pandas would get local time.
        else:
            # Arrow narrows the values more cheaply than the JVM, so only decimals are cast here.
            wanted = _without_decimals(data_type)
            result[column.key] = source if wanted == data_type else source.cast(wanted)
    return result


def select(dataset: DataFrame, columns: Iterable[Column]) -> DataFrame:
    wanted = expressions(dataset, columns)
    return dataset.select(*(expression.alias(key) for key, expression in wanted.items()))


def by_name(name: str) -> sql.Column:
    """Refer to a column by a name that is not parsed, whatever is in it."""
    return functions.col(f"`{name.replace('`', '``')}`")


def _without_decimals(data_type: types.DataType) -> types.DataType:
    if isinstance(data_type, types.ArrayType):
        element = _without_decimals(data_type.elementType)
        return data_type if element == data_type.elementType else types.ArrayType(element)
    if isinstance(data_type, types.StructType):
        fields = [types.StructField(f.name, _without_decimals(f.dataType)) for f in data_type]
        return types.StructType(fields)
    if isinstance(data_type, types.DecimalType):
        return types.LongType() if dtype_of(data_type) == "int64" else types.DoubleType()
    return data_type
