"""One transform on the driver: plan the output columns, broadcast the weights, and add the UDF."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from pyspark.sql import DataFrame, SparkSession, functions, types

from spark_dl_ml._cluster import broadcast, context, executors
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._frames.spark_types import by_name
from spark_dl_ml._log import log
from spark_dl_ml._ml import outputs, udf
from spark_dl_ml._ml.model_state import ModelState
from spark_dl_ml._ml.network_spec import network_spec
from spark_dl_ml._ml.outputs import plan_scoring
from spark_dl_ml._ml.params.groups import OutputParams
from spark_dl_ml._network.framework import PackedNetwork
from spark_dl_ml._network.heads import Head, check_alike
from spark_dl_ml._predict.predictor import ScoringPlan

# A network is broadcast once, however many copies of its Model score with it.
_shared: WeakKeyDictionary[PackedNetwork, broadcast.SharedFiles] = WeakKeyDictionary()


def transform(models: Sequence[ModelState], params: OutputParams, dataset: DataFrame) -> DataFrame:
    """Add the mean of the models' outputs to `dataset`, in the columns that `params` name."""
    scoring = plan_for_tasks(models, params, dataset)
    Schema.of(dataset).check_free(output.name for output in scoring.outputs)
    log.info("transform adds %s (task)", {each.name: each.head.task for each in scoring.outputs})
    # A stand-in for Spark, as the tests have, scores by itself.
    score = getattr(dataset.sparkSession, "score", udf.score)
    scored = score(dataset, scoring) if scoring.outputs else dataset
    return _with_label_index(scored, params, scoring.networks[0].heads[0])


def plan_for_tasks(
    models: Sequence[ModelState], params: OutputParams, dataset: DataFrame
) -> ScoringPlan:
    schema = Schema.of(dataset)
    spark = dataset.sparkSession
    # Weights on a GPU take none of the container's memory.
    has_gpu = context.number(spark, "spark.task.resource.gpu.amount") > 0
    files = [each for model in models for each in model._network.files.values()]
    executors.check_room_to_score(spark, 0 if has_gpu else sum(map(len, files)))
    networks = [
        replace(
            network_spec(model, schema, params.getHandleInvalid(), prefix=f"m{index}_"),
            fetch=_share(spark, model._network).fetch,
        )
        for index, model in enumerate(models)
    ]
    check_alike([spec.heads for spec in networks])
    outputs.warn_of_output_params(params, networks[0].heads)
    return plan_scoring(networks, params)


def _share(spark: SparkSession, network: PackedNetwork) -> broadcast.SharedFiles:
    if network not in _shared or not _shared[network].is_valid_in(spark):
        _shared[network] = broadcast.share(spark, network.files, to_map=True)
    return _shared[network]


def _with_label_index(scored: DataFrame, params: OutputParams, head: Head) -> DataFrame:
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
