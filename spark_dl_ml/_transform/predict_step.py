"""Reads `predictStep` and `outputSchema` into a `PredictStep`."""

import re
from functools import lru_cache

import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from spark_dl_ml._core.framework import Framework
from spark_dl_ml._core.heads import UNNAMED, Head
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._params.groups import PredictStepParams
from spark_dl_ml._predict.steps import PredictStep
from spark_dl_ml._schema import spark_types

# The commonest types, for which no session is needed.
_KNOWN = {"array<float>": pa.list_(pa.float32()), "string": pa.string()}


def predict_step_of(params: PredictStepParams, framework: Framework) -> PredictStep | None:
    function, schema = params.getPredictStep(), params.getOutputSchema() or "array<float>"
    if function is None:
        if params.getOutputSchema():
            raise ConfigError("outputSchema is set, but predictStep is not. Set it too.")
        return None
    fields = [(UNNAMED, _KNOWN[schema])] if schema in _KNOWN else _parse(schema)
    heads = tuple(Head(key=name, shape=(), data_type=data_type) for name, data_type in fields)
    return PredictStep(framework.pickler.dumps(function, "predictStep"), schema, heads)


@lru_cache(maxsize=64)
def _parse(ddl: str) -> list[tuple[str, pa.DataType]]:
    """Have Spark parse it, which runs no job."""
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
                f"outputSchema has {each.dataType.simpleString()}, but takes numbers, booleans, "
                "strings, binary, and arrays and structs of them. Cast the column afterwards."
            )
        # Spark gives a bare type the name "value".
        is_bare = each.name == "value" and len(fields) == 1 and not re.match(r"\W*value", ddl)
        result.append((UNNAMED if is_bare else each.name, data_type))
    return result
