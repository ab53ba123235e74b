"""One transform on the driver: plan the output columns, broadcast the weights, and add the UDF."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._cluster import broadcast, context, executors
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._log import log
from spark_dl_ml._ml.engine import Engine
from spark_dl_ml._ml.model_state import ModelState
from spark_dl_ml._ml.network_spec import network_spec
from spark_dl_ml._ml.outputs import plan_scoring, with_label_index
from spark_dl_ml._ml.params import unused
from spark_dl_ml._ml.params.groups import OutputParams
from spark_dl_ml._network.framework import PackedNetwork, load_framework
from spark_dl_ml._network.heads import check_alike
from spark_dl_ml._predict.predictor import ScoringPlan

# A network is broadcast once, however many copies of its Model score with it.
_shared: WeakKeyDictionary[PackedNetwork, broadcast.SharedFiles] = WeakKeyDictionary()


def transform(models: Sequence[ModelState], params: OutputParams, dataset: DataFrame) -> DataFrame:
    """Add the mean of the models' outputs to `dataset`, in the columns that `params` name."""
    scoring = plan_for_tasks(models, params, dataset)
    Schema.of(dataset).check_free(output.name for output in scoring.outputs)
    log.info("transform adds %s (task)", {each.name: each.head.task for each in scoring.outputs})
    engine = Engine.of(dataset.sparkSession)
    scored = engine.score(dataset, scoring) if scoring.outputs else dataset
    return with_label_index(scored, params, scoring.networks[0].heads[0])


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
    for spec in networks:
        if spec.device != "cpu" and Engine.of(spark).shares_machine:
            load_framework(spec.framework).device.warn_if_gpu_memory_is_taken()
    check_alike([spec.heads for spec in networks])
    unused.warn_of_output_params(params, networks[0].heads)
    return plan_scoring(networks, params)


def _share(spark: SparkSession, network: PackedNetwork) -> broadcast.SharedFiles:
    if network not in _shared or not _shared[network].is_valid_in(spark):
        _shared[network] = broadcast.share(spark, network.files, to_map=True)
    return _shared[network]
