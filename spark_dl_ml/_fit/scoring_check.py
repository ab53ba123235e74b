"""Tries before training what only the Model will do: call `predictStep`, and have no labels."""

from dataclasses import replace

from spark_dl_ml._core.framework import Framework
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.planner import TrainPlan
from spark_dl_ml._predict.steps import PredictStep


def try_scoring(
    framework: Framework, plan: TrainPlan, features: Features, step: PredictStep | None
) -> None:
    specs, count = plan.collator.inputs, len(features.columns)
    if preprocess := features.preprocess:
        has_labels = len(preprocess.columns) > count
        if (step is None and not has_labels) or plan.setup.config.preprocess_is_for_fit:
            return
        bare = replace(preprocess, columns=features.columns, names=preprocess.names[:count])
        features = replace(
            features, preprocess=bare.for_scoring(plan.made_targets, step is not None)
        )
    else:
        entries = tuple(tuple(replace(c, keyword=None) for c in spec.columns) for spec in specs)
        features = replace(features, entries=entries)
    shapes = [None if spec.varies else spec.shape for spec in specs]
    features = replace(features, shapes=shapes, types=[spec.dtype for spec in specs])
    try:
        features, sample = features.preprocessed(plan.sample)
    except (ConfigError, DataError) as error:
        raise ConfigError(
            f"preprocess must give the same inputs without the labels, as in transform. {error}"
        ) from error
    if step:
        step.match(framework, framework.copy(plan.network), features, sample)
