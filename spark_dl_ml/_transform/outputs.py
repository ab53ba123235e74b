"""The columns that `transform` adds: their names, types and ML metadata."""

from collections.abc import Sequence
from typing import Any

from pyspark import sql
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import functions, types

from spark_dl_ml._core.heads import UNNAMED, Head, prefix
from spark_dl_ml._params.groups import OutputParams
from spark_dl_ml._predict.loaded_network import NetworkSpec
from spark_dl_ml._predict.predictor import OutputColumn, ScoringPlan
from spark_dl_ml._schema.spark_types import from_arrow


def output_columns(params: OutputParams, heads: Sequence[Head]) -> tuple[OutputColumn, ...]:
    columns = tuple(
        OutputColumn(name, head, role)
        for head in heads
        for role in head.roles
        if (name := _name(params.getOrDefault(f"{role}Col"), head, heads))
    )
    classes = heads[0].class_values if heads and heads[0].task == "classification" else None
    if classes and (name := params._predicted_label_col()):
        return *columns, OutputColumn(name, heads[0], "prediction", classes)
    return columns


def _name(given: str, head: Head, heads: Sequence[Head]) -> str:
    if head.data_type is not None and head.key != UNNAMED:
        return head.key
    return given and prefix(head, heads) + given


def plan_scoring(networks: Sequence[NetworkSpec], params: OutputParams) -> ScoringPlan:
    return ScoringPlan(
        networks=tuple(networks),
        outputs=output_columns(params, networks[0].heads),
        threshold=params.getThreshold(),
        handle_invalid=params.getHandleInvalid(),
    )


def udf_type(output: OutputColumn, vectors: bool) -> types.DataType:
    """Choose the type that the UDF returns. Where that cannot be `vectors`, they are arrays."""
    if output.data_type is not None:
        return from_arrow(output.data_type)
    holds = output.head.holds(output.role)
    if holds == "double":
        return types.DoubleType()
    if holds == "vector" and vectors:
        return VectorUDT()
    return types.ArrayType(types.FloatType() if holds == "array<float>" else types.DoubleType())


def finish(
    output: OutputColumn, value: sql.Column, valid: sql.Column | None, vectors: bool
) -> sql.Column:
    """Turn what the UDF returned into the column that the user sees."""
    if output.head.holds(output.role) == "vector" and not vectors:
        value = array_to_vector(value)
    if valid is not None:
        value = functions.when(valid, value)
    attributes = _ml_attributes(output)
    return value.alias(output.name, metadata={"ml_attr": attributes} if attributes else {})


def _ml_attributes(output: OutputColumn) -> dict[str, Any]:
    head = output.head
    if head.shape is None or head.is_layer or output.labels:
        return {}
    if head.holds(output.role) == "vector":
        return {"num_attrs": head.width}
    if head.task != "classification":
        return {}
    # IndexToString finds the classes' names here.
    classes = {"vals": list(head.class_names)} if head.class_names else {"num_vals": head.width}
    return {"type": "nominal", "name": output.name, **classes}
