"""Looks up the columns that an `EncodeTable` reads."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.errors import PySparkRuntimeError
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import SparkSession, types

from spark_dl_ml._cluster import context
from spark_dl_ml._data.columns import Column, EncodedAs
from spark_dl_ml._data.encode_table import AsNumbers, EncodeTable
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames import spark_types

_KINDS: dict[type[types.DataType], str] = {
    types.NumericType: "number",
    types.BooleanType: "boolean",
    types.StringType: "string",
    types.DateType: "date",
    types.TimestampType: "timestamp",
    types.TimestampNTZType: "timestamp_ntz",
    VectorUDT: "array",
}
_SQL = {"number": "double", "array": "array<double>"}
_MICROS = pa.timestamp("us")


def kind_of(data_type: types.DataType) -> str | None:
    """Name the family of types that are encoded alike. None for a type that cannot be encoded."""
    if isinstance(data_type, types.ArrayType):
        return "array" if kind_of(data_type.elementType) in ("number", "boolean") else None
    return next((kind for cls, kind in _KINDS.items() if isinstance(data_type, cls)), None)


def indexed_as(field: types.StructField) -> str:
    """Digest the labels that a `StringIndexer` has noted on a column. Empty if there are none."""
    labels = field.metadata.get("ml_attr", {}).get("vals")
    return hashlib.sha256(json.dumps(labels).encode()).hexdigest()[:16] if labels else ""


def to_learn(fields: Sequence[types.StructField], categorical: Iterable[str]) -> list[Column]:
    """Describe the columns for a fit that is yet to learn their encoding."""
    by_name = {field.name: field for field in fields}
    for name in categorical:
        if name not in by_name:
            raise ConfigError(f"categoricalCols has {name!r}, which is not among the features.")
        if kind_of(by_name[name].dataType) not in ("number", "boolean", "string"):
            raise DataError(
                f"categoricalCols has {name!r}, of type {by_name[name].dataType.simpleString()}, "
                "but takes numbers and strings. Cast it to a string."
            )
    columns = []
    for index, field in enumerate(fields):
        if not (kind := kind_of(field.dataType)):
            raise DataError(
                f"featuresCols names column {field.name!r}, of type {field.dataType.simpleString()}"
                ", but a table has numbers, booleans, strings, times, Vectors and arrays of "
                "numbers. Convert it, or leave it out."
            )
        is_indexed = field.metadata.get("ml_attr", {}).get("type") == "nominal"
        is_category = kind == "string" or is_indexed or field.name in categorical
        columns.append(_column(field, f"x{index}", "categories" if is_category else "numbers"))
    return columns


def as_learned(
    fields: Sequence[types.StructField], encoder: EncodeTable, prefix: str
) -> list[Column]:
    """Describe the columns that an encoding has learned, unless their types have changed."""
    columns = []
    for index, (field, learned) in enumerate(zip(fields, encoder._encodings, strict=True)):
        kind, labels = kind_of(field.dataType), getattr(learned, "indexed_as", "")
        if not (kind and learned.takes(kind)) or (labels and kind != learned.type):
            raise DataError(
                f"Column {field.name!r} was of type {learned.type} in fit, but is "
                f"{field.dataType.simpleString()} now. Cast it to "
                f"{_SQL.get(learned.type, learned.type)}."
            )
        if len({indexed_as(field), labels} - {""}) > 1:
            raise DataError(
                f"Column {field.name!r} comes from a StringIndexer with other labels than in fit. "
                "Use the StringIndexerModel of that fit, or fit on the strings themselves."
            )
        column = _column(field, f"{prefix}x{index}", "numbers")
        if column.kind == "vector" and isinstance(learned, AsNumbers):
            column = replace(column, shape=(learned.width,))
        columns.append(column)
    return columns


def class_label(field: types.StructField, key: str) -> Column:
    """Describe a label whose values the fit is to index."""
    if kind_of(field.dataType) not in ("number", "boolean", "string"):
        raise DataError(
            f"labelCol names column {field.name!r}, of type {field.dataType.simpleString()}, but "
            "classes are strings, booleans or whole numbers. Cast it."
        )
    names = tuple(field.metadata.get("ml_attr", {}).get("vals", ())) or None
    return replace(_column(field, key, "classes"), nullable=False, class_names=names)


def with_session_zone(frame: pd.DataFrame, columns: Iterable[Column]) -> pd.DataFrame:
    """Say which zone a timestamp is in, as `toPandas` gives the session's without naming it."""
    times = (each.name for each in columns if each.is_integer and each.free_type == _MICROS)
    names = [name for name in times if pd.api.types.is_datetime64_dtype(frame.get(name))]
    try:
        zone = names and context.setting(SparkSession.active(), "spark.sql.session.timeZone")
    except PySparkRuntimeError:  # There is no session.
        return frame
    # Of an hour that occurs twice, createDataFrame takes the second too.
    options = {"ambiguous": np.zeros(len(frame), bool), "nonexistent": "shift_forward"}
    return frame.assign(**{name: frame[name].dt.tz_localize(zone, **options) for name in names})


def _column(field: types.StructField, key: str, encoded_as: EncodedAs) -> Column:
    column = Column(
        name=field.name, key=key, kind="free", dtype="float64", nullable=True, encoded_as=encoded_as
    )
    if isinstance(field.dataType, VectorUDT):
        return replace(column, kind="vector")
    if isinstance(field.dataType, types.ArrayType):
        return replace(column, depth=1, free_type=pa.list_(pa.float64()))
    arrow_type = spark_types.to_arrow(field.dataType)
    if pa.types.is_integer(arrow_type):
        return replace(column, dtype="int64", free_type=pa.int64())
    if pa.types.is_floating(arrow_type):
        return replace(column, free_type=pa.float64())
    dtype = "int64" if isinstance(field.dataType, types.TimestampType) else "object"
    return replace(
        column, dtype=spark_types.dtype_of(field.dataType) or dtype, free_type=arrow_type
    )
