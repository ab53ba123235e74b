"""Gets columns through a pandas UDF and back into Arrow unchanged, on Spark without Arrow UDFs."""

from collections.abc import Sequence

import pandas as pd
import pyarrow as pa
from pyspark import sql
from pyspark.sql import functions

from spark_dl_ml._data.columns import Column


def guarded(arguments: dict[str, sql.Column], columns: Sequence[Column]) -> dict[str, sql.Column]:
    """Send nulls beside the integers, as one null makes pandas turn a whole batch into floats."""
    result = dict(arguments)
    for column in columns:
        value = arguments[column.key]
        if column.dtype == "int64" and column.depth:
            result[column.key] = functions.when(~_has_null(value, column.depth), value)
        elif column.dtype == "int64":
            result[column.key] = functions.coalesce(value, functions.lit(0))
            result[f"{column.key}_null"] = value.isNull()
        elif pa.types.is_struct(column.cleaned_type):
            result[f"{column.key}_null"] = value.isNull()
    return result


def to_arrow(arguments: dict[str, pd.Series], columns: Sequence[Column]) -> pa.RecordBatch:
    known = {column.key: column.cleaned_type for column in columns if column.kind == "free"}
    arrays = {}
    for key, values in arguments.items():
        nulls = arguments.get(f"{key}_null")
        mask = None if nulls is None else nulls.to_numpy()
        if isinstance(values, pd.DataFrame):
            fields = [pa.array(values[field.name], field.type) for field in known[key]]
            arrays[key] = pa.StructArray.from_arrays(
                fields, fields=list(known[key]), mask=pa.array(mask)
            )
        else:
            arrays[key] = pa.array(values, known.get(key), mask=mask)
    return pa.RecordBatch.from_pydict(arrays)


def _has_null(value: sql.Column, depth: int) -> sql.Column:
    if depth == 0:
        return value.isNull()
    return value.isNull() | functions.exists(value, lambda element: _has_null(element, depth - 1))
