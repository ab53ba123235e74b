"""The predictor as a Spark UDF: an Arrow one where Spark has them, and else a pandas one."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark import sql
from pyspark.sql import DataFrame, functions, types

from spark_dl_ml._cluster import context
from spark_dl_ml._cluster.launch import task_resources
from spark_dl_ml._core.predictor import Predictor, Scoring
from spark_dl_ml._ml.outputs import udf_type
from spark_dl_ml._ml.schema import expressions

HAS_ARROW_UDF = hasattr(functions, "arrow_udf")


def score(dataset: DataFrame, scoring: Scoring, name: str) -> DataFrame:
    """Adds a struct column with the field `valid`, and a field `o<i>` for each output."""
    fields = [types.StructField("valid", types.BooleanType())]
    fields += [types.StructField(f"o{i}", udf_type(each)) for i, each in enumerate(scoring.outputs)]
    arguments = expressions(dataset, scoring.features.columns)
    helper = f"{name}_helper"
    if '"udt"' in dataset.schema.json():
        # Spark 4.3 fails when a Parquet scan feeds an Arrow UDF directly and has a Vector column.
        # This puts a projection between them, which Spark keeps because its result is used twice.
        first = scoring.features.columns[0]
        value = arguments[first.key]
        digest = functions.hash(value if first.kind == "scalar" else functions.size(value))
        dataset = dataset.select("*", digest.alias(helper))
        arguments["unused"] = functions.greatest(helper, helper)
    start = partial(_start, scoring, context.is_local(dataset.sparkSession))
    if HAS_ARROW_UDF:
        udf = _arrow_udf(start, list(arguments), types.StructType(fields))
    else:
        arguments = _keep_integers_exact(arguments, scoring)
        udf = _pandas_udf(start, list(arguments), types.StructType(fields))
    if scoring.filtered:
        # Otherwise Spark pushes the filter below the UDF, and the network runs twice.
        udf = udf.asNondeterministic()
    return dataset.select("*", udf(*arguments.values()).alias(name)).drop(helper)


def _start(scoring: Scoring, local: bool) -> Predictor:
    # A worker keeps to one GPU, whichever partitions it gets, since it caches the network there.
    return Predictor(scoring, task_resources(local), turn=os.getpid())


def _arrow_udf(start: Any, keys: list[str], result: types.StructType) -> Any:
    names = result.fieldNames()

    def predict(batches: Iterator[tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        predictor = start()
        for arrays in batches:
            batch = pa.RecordBatch.from_arrays(_as_list(arrays), names=keys)
            yield pa.StructArray.from_arrays(predictor(batch), names=names)

    return functions.arrow_udf(predict, result)  # type: ignore[call-overload]


def _pandas_udf(start: Any, keys: list[str], result: types.StructType) -> Any:
    names = result.fieldNames()

    def predict(batches: Iterator[tuple[pd.Series, ...]]) -> Iterator[pd.DataFrame]:
        predictor = start()
        for series in batches:
            outputs = predictor(_from_pandas(dict(zip(keys, _as_list(series), strict=True))))
            # Backed by Arrow, a list column goes back to Spark with no Python object per row.
            columns = map(pd.arrays.ArrowExtensionArray, outputs)
            yield pd.DataFrame(dict(zip(names, columns, strict=True)))

    return functions.pandas_udf(predict, result)  # type: ignore[call-overload]


def _as_list(arguments: Any) -> list[Any]:
    """Spark passes a lone argument bare."""
    return list(arguments) if isinstance(arguments, tuple) else [arguments]


def _keep_integers_exact(
    arguments: dict[str, sql.Column], scoring: Scoring
) -> dict[str, sql.Column]:
    """One null makes pandas turn a batch's integers into floats, so nulls travel beside them."""
    result = dict(arguments)
    for column in scoring.features.columns:
        value = arguments[column.key]
        if column.dtype == "int64" and column.kind == "scalar":
            result[column.key] = functions.coalesce(value, functions.lit(0))
            result[f"{column.key}_null"] = value.isNull()
        elif column.dtype == "int64":
            has_null = functions.exists(value, lambda element: element.isNull())
            result[column.key] = functions.when(~has_null, value)
    return result


def _from_pandas(series: dict[str, pd.Series]) -> pa.RecordBatch:
    arrays = {}
    for key, values in series.items():
        nulls = series.get(f"{key}_null")
        arrays[key] = pa.array(values, mask=None if nulls is None else nulls.to_numpy())
    return pa.RecordBatch.from_pydict(arrays)
