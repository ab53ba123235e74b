"""Reads an estimator's Params into plain objects, which need no Spark and can be sent to ranks."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, paths
from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.encode_table import EncodeTable
from spark_dl_ml._data.preprocessing import Preprocessor, label_columns
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames import raw_table
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml.features import resolve_features
from spark_dl_ml._ml.fit.sources import Source
from spark_dl_ml._ml.params import converters
from spark_dl_ml._ml.params.groups import EstimatorParams
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.hugging_face import MADE_LABELS
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._train.config import Parallelism, TrainConfig
from spark_dl_ml._train.dry_run import DryRun, Targets
from spark_dl_ml._train.framework import TrainingFramework
from spark_dl_ml._train.sizing import NetworkBuilder


def dry_run_of(params: EstimatorParams, framework: TrainingFramework, source: Source) -> DryRun:
    """Read all that the Params ask for: the network, the training and the columns."""
    if params.getModel() is None:
        raise ConfigError("model is required: a network, or a class or function that builds one.")
    model, schema = framework.adopt(params.getModel()), source.schema
    builder = NetworkBuilder(framework, model, params.getModelParams(), params.getSeed())
    if params.getPrecision() == "auto" and "auto" not in framework.precisions:
        raise ConfigError("precision 'auto' is only for Torch. Use 'fp32' or 'bf16'.")
    config = framework.prepare(_config(params, source.spark), model)
    builder = replace(builder, spills=config.parallelism.splits_weights)
    labels, passes_nulls = label_names(params), params.getHandleInvalid() == "pass"
    features = resolve_features(params, schema, framework, "", labels, passes_nulls)
    features = replace(features, keeps_order=params._keeps_order)
    has_own_loss = framework.may_compute_loss(config, model)
    targets, features = _targets(params, schema, features, has_own_loss)
    selection = _selection(params, features, targets, schema, "data_summary" in builder.needs)
    for name, param in params._declared_params().items():
        if param.config:  # So that an error names the Param that cannot be sent to ranks.
            framework.pickler.dumps(params.getOrDefault(name), name)
    return DryRun(builder, features, selection, targets, config, params.getTask())


def label_names(params: EstimatorParams) -> list[str]:
    names = list(filter(None, params._either("labelCol", "labelCols")))
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise ConfigError(f"labelCols names {name!r} twice. Copy the column under a new name.")
    return names


def store_path_of(params: EstimatorParams, spark: SparkSession) -> Location | None:
    path = params.getStorePath() or context.setting(spark, "spark.dlml.storePath")
    return paths.locate(spark, path, params.getStorageOptions()) if path else None


def checkpoint_path_of(params: EstimatorParams, spark: SparkSession) -> Location | None:
    path = params.getCheckpointPath()
    return paths.locate(spark, path, params.getStorageOptions()) if path else None


def _config(params: EstimatorParams, spark: SparkSession) -> TrainConfig:
    patience, monitor = params.getEarlyStoppingPatience(), params.getEarlyStoppingMetric()
    validates = params.getValidationIndicatorCol() or params.getValidationFraction()
    if patience is not None and monitor.startswith("val_") and not validates:
        raise ConfigError(
            f"earlyStoppingPatience is set and earlyStoppingMetric is {monitor!r}, but no rows "
            "are held out. Set validationFraction or validationIndicatorCol."
        )
    fields = {
        param.config: params.getOrDefault(name)
        for name, param in params._declared_params().items()
        if param.config
    }
    of_parallelism = [key for key in fields if key.startswith("parallelism.")]
    parallelism = Parallelism(**{key.partition(".")[2]: fields.pop(key) for key in of_parallelism})
    if "losses" in fields:
        fields["losses"] = _for_each_label(fields["losses"], max(1, len(label_names(params))))
    limit = params.getMemoryLimit()
    config = TrainConfig(
        parallelism=parallelism,
        gpu_fast_paths=context.gpu_fast_paths(spark),
        memory_limit=converters.to_bytes(limit) if limit else None,
        **fields,
    )
    return replace(config, **dict(params._config_fields))


def _for_each_label(loss: Any, labels: int) -> tuple[Any, ...]:
    losses = tuple(loss) if isinstance(loss, list | tuple) else (loss,) * labels
    if len(losses) != labels:
        raise ConfigError(
            f"loss has {len(losses)} entries, but there are {labels} labels. Give one loss for "
            "each entry of labelCols, or a single one for all."
        )
    return losses


def _targets(
    params: EstimatorParams, schema: Schema, features: Features, has_own_loss: bool
) -> tuple[Targets, Features]:
    """Return the targets, and the features with the label columns that `preprocess` gets.

    A label or weight that `preprocess` gets or may make has no column here. It has a problem
    instead, which the dry run reports if `preprocess` does not return it.
    """
    function, names = params.getPreprocess(), label_names(params)
    param = "labelCols" if params.isSet("labelCols") else "labelCol"
    are_optional = has_own_loss and not (names and params.isSet(param))
    if are_optional and isinstance(function, Preprocessor) and function.makesLabels:
        names = []  # A column that happens to be called "label" is not a label then.
    handed = label_columns(function)
    if isinstance(function, Mapping) and features.preprocess:
        handed += [name for name in function if name not in features.preprocess.names]
    may_be_absent = are_optional or (function and not isinstance(function, EncodeTable))
    takes_any_type = callable(function) and not isinstance(function, Preprocessor)

    labels: dict[str, Column | None] = dict.fromkeys(names or [MADE_LABELS])
    problems = {}
    for index, name in enumerate(names):
        if name in handed:
            problems[name] = f"preprocess gets the column {name!r}. Leave that to {param}."
        elif params._indexes_classes:
            labels[name] = raw_table.class_label(schema.field(name, param), f"y{index}")
        else:
            try:
                labels[name] = schema.column(name, param, f"y{index}")
            except DataError as error:
                if not (takes_any_type if schema.has(name) else may_be_absent):
                    raise
                problems[name] = str(error)
                if schema.has(name):
                    handed.append(name)
    if not names:
        problems[MADE_LABELS] = "labelCol is '', but the loss needs a label. Set labelCol."
        if not function and not has_own_loss:
            raise ConfigError(f"{problems[MADE_LABELS]} Or compute the loss in a step of your own.")

    weight: tuple[str, Column | None] | None = None
    if (name := params.getWeightCol()) and name in handed:
        weight, problems[name] = (name, None), f"preprocess gets weightCol {name!r}."
    elif name:
        weight = name, schema.scalar(name, "weightCol", "weight")
    targets = Targets(
        labels=labels,
        weight=weight,
        problems=problems,
        are_optional=are_optional,
        class_weight=params.getClassWeight(),
    )
    if features.preprocess:
        raw = {
            name: schema.for_preprocess(name, "preprocess", f"raw{index}")
            for index, name in enumerate(dict.fromkeys(handed))
            if name not in features.preprocess.names
        }
        features = replace(features, preprocess=features.preprocess.with_labels(raw))
    return targets, features


def _selection(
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
        wants_profile=encodes or params._indexes_classes,
    )
