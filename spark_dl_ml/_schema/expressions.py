"""The Spark expressions that fetch `Column`s from a DataFrame."""

from collections.abc import Iterable

from pyspark import sql
from pyspark.sql import DataFrame, functions, types

from spark_dl_ml._data.columns import Column
from spark_dl_ml._schema.spark_types import dtype_of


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
