"""The predictor as a Spark UDF: an Arrow one where Spark has them, and else a pandas one."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark import sql
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, SparkSession, functions, types

from spark_dl_ml._cluster import context, versions
from spark_dl_ml._cluster.executors import resources_of
from spark_dl_ml._data.arrays import is_list, to_python
from spark_dl_ml._data.columns import Column
from spark_dl_ml._frames.spark_types import expressions, from_arrow
from spark_dl_ml._network.framework import load_framework
from spark_dl_ml._predict.predictor import OutputColumn, ScoringPlan, open_predictor
from spark_dl_ml._worker import environment, memory
from spark_dl_ml._worker.rank import Resources

HAS_ARROW_UDF = hasattr(functions, "arrow_udf")


def score(dataset: DataFrame, scoring: ScoringPlan) -> DataFrame:
    """Add the output columns to `dataset`."""
    release = context.release(dataset.sparkSession)
    in_arrow = HAS_ARROW_UDF and release >= (4, 1)
    vectors = in_arrow and release >= (4, 3)
    fields = [types.StructField("valid", types.BooleanType())]
    for index, output in enumerate(scoring.outputs):
        fields.append(types.StructField(f"o{index}", _returned_type(output, vectors)))
    name = f"scores_{uuid.uuid4().hex}"
    scores = functions.col(name)
    scored = _call(dataset, scoring, types.StructType(fields), name, in_arrow)
    if scoring.handle_invalid == "skip":
        scored = scored.where(scores["valid"])
    valid = scores["valid"] if scoring.handle_invalid == "keep" else None
    added = [
        _shown(output, scores[f"o{i}"], valid, vectors) for i, output in enumerate(scoring.outputs)
    ]
    return scored.select("*", *added).drop(name)


def _returned_type(output: OutputColumn, vectors: bool) -> types.DataType:
    """Choose the type that the UDF returns. Where that cannot be `vectors`, they are arrays."""
    holds = output.head.holds(output.role)
    if holds == "vector" and vectors:
        return VectorUDT()
    if output.data_type is not None:
        return from_arrow(output.data_type)
    if holds == "double":
        return types.DoubleType()
    return types.ArrayType(types.FloatType() if holds == "array<float>" else types.DoubleType())


def _shown(
    output: OutputColumn, value: sql.Column, valid: sql.Column | None, vectors: bool
) -> sql.Column:
    """Turn what the UDF returned into the column that the user sees."""
    if output.role == "error":
        return value.alias(output.name)
    if output.head.holds(output.role) == "vector" and not vectors:
        value = array_to_vector(value)
    if valid is not None:
        value = functions.when(valid, value)
    attributes = _ml_attributes(output)
    return value.alias(output.name, metadata={"ml_attr": attributes} if attributes else {})


def _ml_attributes(output: OutputColumn) -> dict[str, Any]:
    head = output.head
    if not (head.shape is not None or head.class_names) or head.is_layer or output.labels:
        return {}
    if head.holds(output.role) == "vector":
        return {"num_attrs": head.width}
    if head.task != "classification":
        return {}
    # IndexToString finds the classes' names here.
    classes = {"vals": list(head.class_names)} if head.class_names else {"num_vals": head.width}
    return {"type": "nominal", "name": output.name, **classes}


def _call(
    dataset: DataFrame, scoring: ScoringPlan, result: types.StructType, name: str, in_arrow: bool
) -> DataFrame:
    arguments = expressions(dataset, scoring.columns)
    helper = f"{name}_helper"
    if '"udt"' in dataset.schema.json() + result.json():
        # Spark 4.3 fails when a Parquet scan feeds an Arrow UDF directly and either has a Vector.
        # This puts a projection between them, which Spark keeps because its result is used twice.
        first = scoring.columns[0]
        value = arguments[first.size_key if first.kind == "vector" else first.key]
        digest = functions.hash(functions.size(value) if first.kind == "array" else value)
        dataset = dataset.select("*", digest.alias(helper))
        arguments["unused"] = functions.greatest(helper, helper)
    start = opener(dataset.sparkSession, scoring)
    if in_arrow:
        udf = _arrow_udf(start, list(arguments), result)
    else:
        arguments = _with_null_flags(arguments, scoring.columns)
        udf = _pandas_udf(start, list(arguments), scoring.columns, result)
    if scoring.handle_invalid == "skip":
        # Otherwise Spark pushes the filter below the UDF, and the network runs twice.
        udf = udf.asNondeterministic()
    return dataset.select("*", udf(*arguments.values()).alias(name)).drop(helper)


def opener(spark: SparkSession, scoring: ScoringPlan) -> Callable[[], Any]:
    """Return the function with which a task opens its predictor."""
    for spec in scoring.networks:
        if spec.device != "cpu" and context.shares_machine(spark):
            load_framework(spec.framework).device.warn_if_gpu_memory_is_taken()
    versions.ship(spark)
    return partial(_start, versions.SameRelease(), scoring, resources_of(spark))


def _start(
    _: versions.SameRelease, scoring: ScoringPlan, resources: Callable[[], Resources]
) -> Any:
    environment.make_writable()
    memory.freeze_imports()
    return open_predictor(scoring, resources(), turn=context.task().taskAttemptId())


def _arrow_udf(start: Any, keys: list[str], result: types.StructType) -> Any:
    names = result.fieldNames()
    is_vector = [isinstance(field.dataType, VectorUDT) for field in result]

    def predict(batches: Iterator[tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        with start() as predictor:
            given = (pa.RecordBatch.from_arrays(_as_list(each), names=keys) for each in batches)
            for columns in predictor(given):
                pairs = zip(columns, is_vector, strict=True)
                outputs = [_as_vectors(each) if vector else each for each, vector in pairs]
                yield pa.StructArray.from_arrays(outputs, names=names)

    return functions.arrow_udf(predict, result)  # type: ignore[call-overload]


def _as_vectors(values: pa.Array) -> pa.Array:
    """Turn lists into dense Vectors, as Spark stores them."""
    rows = len(values)
    size, indices = pa.nulls(rows, pa.int32()), pa.nulls(rows, pa.list_(pa.int32()))
    fields = [pa.array(np.ones(rows, np.int8)), size, indices, values]
    return pa.StructArray.from_arrays(fields, names=["type", "size", "indices", "values"])


def _pandas_udf(
    start: Any, keys: list[str], inputs: tuple[Column, ...], result: types.StructType
) -> Any:
    names = result.fieldNames()

    def predict(batches: Iterator[tuple[pd.Series, ...]]) -> Iterator[pd.DataFrame]:
        with start() as predictor:
            named = (dict(zip(keys, _as_list(series), strict=True)) for series in batches)
            for outputs in predictor(_from_pandas(each, inputs) for each in named):
                # Backed by Arrow, a list goes back to Spark with no Python object per row.
                yield pd.DataFrame(dict(zip(names, map(_to_pandas, outputs), strict=True)))

    return functions.pandas_udf(predict, result)  # type: ignore[call-overload]


def _with_null_flags(
    arguments: dict[str, sql.Column], columns: Sequence[Column]
) -> dict[str, sql.Column]:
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


def _from_pandas(arguments: dict[str, pd.Series], columns: Sequence[Column]) -> pa.RecordBatch:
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


def _to_pandas(values: pa.Array) -> Any:
    leaves = values.values if is_list(values.type) else values
    if is_list(values.type) and pd.__version__.startswith("1."):  # It would make a matrix of them.
        return pd.Series(list(values.to_numpy(zero_copy_only=False)), dtype=object)
    if values.null_count or not pa.types.is_primitive(leaves.type):  # Spark cannot convert these.
        return pd.Series(to_python(values), dtype=object)
    return pd.arrays.ArrowExtensionArray(values)


def _as_list(arguments: Any) -> list[Any]:
    """List a UDF's arguments. Spark passes a lone one bare."""
    return list(arguments) if isinstance(arguments, tuple) else [arguments]
