"""Reads an estimator's Params into plain objects, which need no Spark and can be sent to ranks."""

from collections import Counter

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context
from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._core.parallelism import Parallelism
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._network.features import Features
from spark_dl_ml._params import converters
from spark_dl_ml._params.frameworks import TorchParams
from spark_dl_ml._params.groups import EstimatorParams
from spark_dl_ml._schema.lookup import Schema


def selection_of(
    params: EstimatorParams, schema: Schema, features: Features, wants_moments: bool
) -> Selection:
    if params.getValidationIndicatorCol() and params.getValidationFraction():
        raise ConfigError(
            "Both validationIndicatorCol and validationFraction are set. Set one to None."
        )
    names = params._either("labelCol", "labelCols")
    param = "labelCols" if params.isSet("labelCols") else "labelCol"
    labels = tuple(schema.column(name, param, f"y{i}") for i, name in enumerate(names))
    name, count = Counter(label.name for label in labels).most_common(1)[0]
    if count > 1:
        raise ConfigError(f"labelCols names {name!r} twice. Copy the column under a new name.")
    return Selection(
        features=features.columns,
        preprocess=features.preprocess,
        labels=labels,
        weight=schema.scalar(params.getWeightCol(), "weightCol", "weight"),
        indicator=schema.scalar(
            params.getValidationIndicatorCol(), "validationIndicatorCol", "held_out"
        ),
        validation_fraction=params.getValidationFraction(),
        drop_invalid=params.getHandleInvalid() != "error",
        seed=params.getSeed(),
        wants_moments=wants_moments,
        wants_digest=bool(params.getCheckpointPath()),
    )


def config_of(params: EstimatorParams, selection: Selection, spark: SparkSession) -> TrainConfig:
    loss, labels = params.getLoss(), len(selection.labels)
    losses = tuple(loss) if isinstance(loss, list | tuple) else (loss,) * labels
    if len(losses) != labels:
        raise ConfigError(
            f"loss has {len(losses)} entries, but there are {labels} labels. Give one loss for "
            "each entry of labelCols, or a single one for all."
        )
    patience, monitor = params.getEarlyStoppingPatience(), params.getEarlyStoppingMetric()
    if patience is not None and monitor.startswith("val_") and not selection.validates:
        raise ConfigError(
            f"earlyStoppingPatience is set and earlyStoppingMetric is {monitor!r}, but no rows "
            "are held out. Set validationFraction or validationIndicatorCol."
        )
    weights, limit = params.getLossWeights(), params.getMemoryLimit()
    return TrainConfig(
        losses=losses,
        loss_weights=tuple(weights) if weights else None,
        optimizer=params.getOptimizer(),
        optimizer_params=params.getOptimizerParams(),
        learning_rate=params.getLearningRate(),
        scheduler=params.getLrScheduler(),
        scheduler_params=params.getLrSchedulerParams(),
        metrics=params.getMetrics(),
        callbacks=params.getCallbacks(),
        epochs=params.getEpochs(),
        batch_size=params.getBatchSize(),
        accumulation_steps=params.getAccumulationSteps(),
        max_grad_norm=params.getMaxGradNorm(),
        shuffle=params.getShuffle(),
        seed=params.getSeed(),
        patience=patience,
        monitor=monitor,
        greater_is_better=params.getGreaterIsBetter(),
        threshold=params.getThreshold(),
        workers=params.getNumWorkers(),
        device=params.getDevice(),
        precision=params.getPrecision(),
        compile=params.getCompile(),
        gpu_fast_paths=context.gpu_fast_paths(spark),
        memory_limit=converters.to_bytes(limit) if limit else None,
        parallelism=_parallelism(params),
    )


def _parallelism(params: EstimatorParams) -> Parallelism:
    if not isinstance(params, TorchParams):
        return Parallelism()
    return Parallelism(
        strategy=params.getStrategy(),
        cpu_offload=params.getCpuOffload(),
        activation_checkpointing=params.getActivationCheckpointing(),
        tensor_plan=params.getTensorParallel(),
        tensor_size=params.getTensorParallelSize(),
        compression=params.getGradientCompression(),
    )
