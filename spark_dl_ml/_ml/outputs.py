"""The columns that `transform` adds: their names, types and ML metadata."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import pyarrow as pa
from pyspark import sql
from pyspark.errors import PySparkException
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import SparkSession, functions, types

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._frames import spark_types
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._frames.spark_types import by_name, from_arrow
from spark_dl_ml._ml.params.groups import OutputParams, PredictStepParams
from spark_dl_ml._network.framework import Framework
from spark_dl_ml._network.heads import UNNAMED, Head, prefix, typed_heads
from spark_dl_ml._predict.loaded_network import NetworkSpec
from spark_dl_ml._predict.predictor import OutputColumn, ScoringPlan
from spark_dl_ml._predict.steps import PredictStep


def output_columns(params: OutputParams, heads: Sequence[Head]) -> tuple[OutputColumn, ...]:
    for head in (each for each in heads if each.shape is not None):
        head.check_thresholds(params.getThresholds() or ())
    as_index = bool(params.getLabelIndexCol())
    columns = [
        OutputColumn(
            name, head, role, () if as_index or role != "prediction" else head.class_numbers
        )
        for head in heads
        for role in head.roles
        if (name := _name(params.getOrDefault(f"{role}Col"), head, heads))
    ]
    if heads and heads[0].labels and (name := params.getPredictedLabelCol()):
        columns.append(OutputColumn(name, heads[0], "prediction", heads[0].labels))
    if heads and (name := params.getErrorCol()):
        columns.append(OutputColumn(name, heads[0], "error"))
    return tuple(columns)


def _name(given: str, head: Head, heads: Sequence[Head]) -> str:
    if head.data_type is not None and head.key != UNNAMED:
        return head.key
    return given and prefix(head, heads) + given


def plan_scoring(networks: Sequence[NetworkSpec], params: OutputParams) -> ScoringPlan:
    if (thresholds := tuple(params.getThresholds() or ())) and params.isSet("threshold"):
        raise ConfigError("Both threshold and thresholds are set. Set one of them to None.")
    explains = bool(params.getErrorCol())
    return ScoringPlan(
        networks=tuple(replace(each, explains_invalid=explains) for each in networks),
        outputs=output_columns(params, networks[0].heads),
        threshold=params.getThreshold(),
        thresholds=thresholds,
        handle_invalid=params.getHandleInvalid(),
    )


def udf_type(output: OutputColumn, vectors: bool) -> types.DataType:
    """Choose the type that the UDF returns. Where that cannot be `vectors`, they are arrays."""
    holds = output.head.holds(output.role)
    if holds == "vector" and vectors:
        return VectorUDT()
    if output.data_type is not None:
        return from_arrow(output.data_type)
    if holds == "double":
        return types.DoubleType()
    return types.ArrayType(types.FloatType() if holds == "array<float>" else types.DoubleType())


def finish(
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


def with_label_index(scored: sql.DataFrame, params: OutputParams, head: Head) -> sql.DataFrame:
    """Add `labelIndexCol`, if the label is there."""
    name, label = params.getLabelIndexCol(), params._label_of(head)
    if not (name and head.classes and (schema := Schema.of(scored)).has(label)):
        return scored
    schema.check_free([name])
    field, classes = schema.field(label, "labelCol"), head.classes
    if not head.class_values and field.dataType != types.StringType():
        classes = range(head.width)  # It holds the indices of the names.
    cells = by_name(field.name)
    known = functions.array(*map(functions.lit, classes))
    kind = {str: "string", bool: "boolean", int: "long"}.get(type(classes[0]), "double")
    is_number = kind == "long" and isinstance(field.dataType, types.NumericType)
    wanted = cells if is_number else cells.cast(kind)
    place = functions.call_function("array_position", known, wanted)  # 3.5's own takes no column.
    index = functions.when(place > 0, place - 1).when(cells.isNotNull(), len(classes))
    return scored.select("*", index.cast("double").alias(name))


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


# The commonest types, for which no session is needed.
_KNOWN = {"double": pa.float64(), "float": pa.float32(), "int": pa.int32(), "string": pa.string()}
_KNOWN |= {f"array<{name}>": pa.list_(each) for name, each in _KNOWN.items()}


def predict_step_of(params: PredictStepParams, framework: Framework) -> PredictStep | None:
    function, schema = params.getPredictStep(), params.getOutputSchema() or "array<float>"
    if function is None:
        if params.getOutputSchema():
            raise ConfigError("outputSchema is set, but predictStep is not. Set it too.")
        return None
    heads = tuple(params._step_heads or typed_heads(fields_of(schema)))
    return PredictStep(framework.pickler.dumps(function, "predictStep"), schema, heads)


@lru_cache(maxsize=64)
def fields_of(ddl: str) -> list[tuple[str, pa.DataType]]:
    """Have Spark parse an `outputSchema`, which runs no job."""
    if ddl in _KNOWN:
        return [(UNNAMED, _KNOWN[ddl])]
    spark = SparkSession.active()
    try:
        fields = spark.createDataFrame([], ddl).schema.fields
    except PySparkException as error:
        raise ConfigError(
            f"outputSchema cannot be {ddl!r}. Give a type, such as 'array<string>', or fields, "
            f"such as 'tag string, score double'. {str(error).strip().splitlines()[0][:200]}"
        ) from None
    result = []
    for each in fields:
        data_type = spark_types.to_arrow(each.dataType, nested=True)
        if data_type is None or "decimal(" in each.dataType.simpleString():
            raise ConfigError(
                f"outputSchema has {each.dataType.simpleString()}, but takes integers, floats, "
                "booleans, strings, dates, and arrays and structs of them. Cast the result."
            )
        # Spark gives a bare type the name "value".
        is_bare = each.name == "value" and len(fields) == 1 and not re.match(r"\W*value", ddl)
        result.append((UNNAMED if is_bare else each.name, data_type))
    return result
