"""Which columns a Model adds, as its Params and heads say, and which Params have no effect."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from spark_dl_ml._errors import ConfigError, warn
from spark_dl_ml._frames import spark_types
from spark_dl_ml._ml.params.auto_param import HasParams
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


def warn_of_output_params(params: OutputParams, heads: Sequence[Head]) -> None:
    tasks = ", ".join(sorted({repr(head.task) for head in heads}))
    if not any("probability" in head.roles for head in heads):
        named = [
            name for name in ("probabilityCol", "rawPredictionCol") if params.getOrDefault(name)
        ]
        warn_if_set(
            params, [*named, "thresholds"], f"for task {tasks}. Set task, if the output is classes"
        )
    if heads and not heads[0].classes:
        warn_if_set(params, ["labelIndexCol"], "for a model that has no labels")
    if heads and not heads[0].labels and params.getPredictedLabelCol():
        warn_if_set(params, ["predictedLabelCol"], "for a model that has no labels")
    if params.getHandleInvalid() != "keep":
        warn_if_set(params, ["errorCol"], "unless handleInvalid is 'keep'")
    if params.getPredictionCol() and all(
        h.data_type is not None and h.key != UNNAMED for h in heads
    ):
        warn_if_set(params, ["predictionCol"], "where outputSchema names the columns")
    if not any(head.uses_threshold for head in heads):
        warn_if_set(
            params,
            ["threshold"],
            f"for this output of task {tasks}: it is for two classes, or multilabel",
        )


def warn_if_set(params: HasParams, names: Sequence[str], reason: str) -> None:
    for name in filter(params.hasParam, names):
        if params.isSet(name) and params.getOrDefault(name) != params._defaults()[name]:
            warn(f"{name} does nothing {reason}.", stacklevel=3)
