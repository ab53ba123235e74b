"""Reads an estimator's Params into plain objects, which need no Spark and can be sent to ranks."""

from collections import Counter
from dataclasses import replace
from typing import Any

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, paths
from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._core.framework import Framework
from spark_dl_ml._core.parallelism import Parallelism
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.targets import Targets
from spark_dl_ml._params import converters
from spark_dl_ml._params.frameworks import LightningParams, TorchParams
from spark_dl_ml._params.groups import EstimatorParams, StepParams
from spark_dl_ml._schema.lookup import Schema
from spark_dl_ml._storage.locations import Location


def features_of(params: EstimatorParams, schema: Schema, framework: Framework) -> Features:
    passes_nulls = params.getHandleInvalid() == "pass"
    found = schema.features(
        params, framework, labels=label_names(params), passes_nulls=passes_nulls
    )
    return replace(found, keeps_order=params._keeps_order)


def label_names(params: EstimatorParams) -> list[str]:
    names = list(filter(None, params._either("labelCol", "labelCols")))
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise ConfigError(f"labelCols names {name!r} twice. Copy the column under a new name.")
    return names


def selection_of(
    params: EstimatorParams,
    features: Features,
    targets: Targets,
    schema: Schema,
    wants_moments: bool,
) -> Selection:
    if params.getValidationIndicatorCol() and params.getValidationFraction():
        raise ConfigError(
            "Both validationIndicatorCol and validationFraction are set. Set one to None."
        )
    labels = tuple(filter(None, targets.labels.values()))
    given = features.preprocess.columns if features.preprocess else features.columns
    encodes = bool(features.preprocess and features.preprocess.encodes_table)
    counts_classes = len(labels) == 1 and not labels[0].encoded_as
    return Selection(
        features=features.columns,
        preprocess=None if encodes else features.preprocess,
        for_preprocess=given[len(features.columns) :],
        labels=labels,
        weight=targets.weight and targets.weight[1],
        indicator=schema.scalar(
            params.getValidationIndicatorCol(), "validationIndicatorCol", "held_out"
        ),
        validation_fraction=params.getValidationFraction(),
        drop_invalid=params.getHandleInvalid() in ("skip", "keep"),
        seed=params.getSeed(),
        wants_moments=wants_moments,
        wants_digest=bool(params.getCheckpointPath()),
        wants_class_counts=targets.class_weight == "balanced" and counts_classes,
        wants_profile=encodes,
    )


def store_path_of(params: EstimatorParams, spark: SparkSession) -> Location | None:
    path = params.getStorePath() or context.setting(spark, "spark.dlml.storePath")
    return paths.locate(spark, path, params.getStorageOptions()) if path else None


def checkpoint_path_of(params: EstimatorParams, spark: SparkSession) -> Location | None:
    path = params.getCheckpointPath()
    return paths.locate(spark, path, params.getStorageOptions()) if path else None


def config_of(params: EstimatorParams, spark: SparkSession) -> TrainConfig:
    patience, monitor = params.getEarlyStoppingPatience(), params.getEarlyStoppingMetric()
    validates = params.getValidationIndicatorCol() or params.getValidationFraction()
    if patience is not None and monitor.startswith("val_") and not validates:
        raise ConfigError(
            f"earlyStoppingPatience is set and earlyStoppingMetric is {monitor!r}, but no rows "
            "are held out. Set validationFraction or validationIndicatorCol."
        )
    limit = params.getMemoryLimit()
    config = TrainConfig(
        callbacks=params.getCallbacks(),
        epochs=params.getEpochs(),
        batch_size=params.getBatchSize(),
        epoch_steps=params.getStepsPerEpoch(),
        augment=params.getAugment(),
        shuffle=params.getShuffle(),
        seed=params.getSeed(),
        patience=patience,
        monitor=monitor,
        greater_is_better=params.getGreaterIsBetter(),
        threshold=params.getThreshold(),
        workers=params.getNumWorkers(),
        device=params.getDevice(),
        precision=params.getPrecision(),
        gpu_fast_paths=context.gpu_fast_paths(spark),
        memory_limit=converters.to_bytes(limit) if limit else None,
        **_of_the_step(params) | _of_the_framework(params),
    )
    return replace(config, **dict(params._config_fields))


def _of_the_step(params: EstimatorParams) -> dict[str, Any]:
    if not isinstance(params, StepParams):
        return {}
    loss, labels = params.getLoss(), max(1, len(label_names(params)))
    losses = tuple(loss) if isinstance(loss, list | tuple) else (loss,) * labels
    if len(losses) != labels:
        raise ConfigError(
            f"loss has {len(losses)} entries, but there are {labels} labels. Give one loss for "
            "each entry of labelCols, or a single one for all."
        )
    return {
        "losses": losses,
        "loss_weights": tuple(params.getLossWeights() or ()) or None,
        "optimizer": params.getOptimizer(),
        "optimizer_params": params.getOptimizerParams(),
        "learning_rate": params.getLearningRate(),
        "scheduler": params.getLrScheduler(),
        "scheduler_params": params.getLrSchedulerParams(),
        "warmup": params.getWarmup(),
        "metrics": params.getMetrics(),
        "accumulation_steps": params.getAccumulationSteps(),
        "max_grad_norm": params.getMaxGradNorm(),
        "compile": params.getCompile(),
    }


def _of_the_framework(params: EstimatorParams) -> dict[str, Any]:
    if isinstance(params, LightningParams):
        return {"trainer_params": params.getTrainerParams()}
    if not isinstance(params, TorchParams):
        return {}
    parallelism = Parallelism(
        strategy=params.getStrategy(),
        cpu_offload=params.getCpuOffload(),
        activation_checkpointing=params.getActivationCheckpointing(),
        tensor_plan=params.getTensorParallel(),
        tensor_size=params.getTensorParallelSize(),
        compression=params.getGradientCompression(),
    )
    factors = params.getLearningRateFactors()
    return {"step": params.getTrainStep(), "rate_factors": factors, "parallelism": parallelism}
