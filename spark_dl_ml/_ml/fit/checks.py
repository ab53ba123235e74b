"""The driver's checks of a fit: of the Params, the GPUs, the network, and the Model's outputs."""

from contextlib import suppress
from dataclasses import replace

from spark_dl_ml._errors import ConfigError, DataError, warn
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml.fit.sources import Source
from spark_dl_ml._ml.outputs import output_columns, warn_if_set, warn_of_output_params
from spark_dl_ml._ml.params.groups import EstimatorParams
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.inputs import dummy_batch, sample_batch
from spark_dl_ml._predict.steps import PredictStep
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._train.config import SPLIT_NEEDS_OWN_GPUS, TrainConfig
from spark_dl_ml._train.dry_run import DryRun
from spark_dl_ml._train.framework import TrainingFramework
from spark_dl_ml._train.metrics import greater_is_better
from spark_dl_ml._train.planner import TrainPlan
from spark_dl_ml._worker import gpus
from spark_dl_ml._worker.rank import Resources, nothing


def warn_of_unused_params(
    params: EstimatorParams, config: TrainConfig, *places: Location | None
) -> None:
    """Warn of Params that are set, but that the others leave without effect in this fit."""
    spread = config.parallelism
    for name, param in params._declared_params().items():
        if param.needs and params.getOrDefault(param.needs) is None:
            warn_if_set(params, [name], f"without {param.needs}")
    if config.workers == 1:
        between_workers = ["networkInterface", "gradientCompression", "tensorParallel"]
        between_workers += [] if spread.cpu_offload else ["strategy"]
        warn_if_set(params, between_workers, "while numWorkers is 1")
    elif spread.strategy == "pipeline" and config.accumulation_steps == 1:
        warn(
            "With accumulationSteps 1, the workers of a pipeline only take turns. Raise it to "
            "numWorkers or more, so that they work at the same time.",
            stacklevel=2,
        )
    elif spread.tensor_plan and spread.replicas(config.workers) == 1 and not spread.cpu_offload:
        warn_if_set(params, ["strategy"], "unless tensorParallelSize is below numWorkers")
    if not any(place and place.options for place in places):
        warn_if_set(
            params,
            ["storageOptions"],
            "while no path is a URL that takes them. Spark's own reads do not use it",
        )


def check_device(shares_machine: bool, framework: TrainingFramework, config: TrainConfig) -> None:
    """Check `device` against this machine. Ranks on others make the same checks when they start."""
    if config.device != "cpu" and not shares_machine:
        return
    count = 0 if config.device == "cpu" else _count_gpus(framework, config.device)
    config.check_device(on_gpu=count > 0)
    if count:
        if config.parallelism.splits_weights and config.workers > count:
            raise ConfigError(SPLIT_NEEDS_OWN_GPUS)
        framework.device.warn_if_gpu_memory_is_taken()
        return
    if config.parallelism.cpu_offload:
        warn("cpuOffload does nothing, since this fit runs on CPUs.")
    if config.precision == "tf32":
        warn("precision 'tf32' does nothing, since this fit runs on CPUs.")


def _count_gpus(framework: TrainingFramework, device: str) -> int:
    listed = Resources(cores=1, gpu_address=None, local=True).usable_gpus(device)
    found = framework.device.gpu_count() > 0
    if found and not listed:
        warn(
            f"{framework.engine} finds a GPU, but nvidia-smi lists none, so this fit runs on the "
            "CPU. On Linux, set CUDA_VISIBLE_DEVICES before Spark starts."
        )
    return len(listed) if listed and gpus.confirm(found, device, framework.engine, nothing) else 0


def plan_before_staging(dry_run: DryRun, source: Source) -> TrainPlan | None:
    """Try the network on made-up rows or the first few, if the schema says enough for that."""
    selection, shapes = dry_run.selection, dry_run.known_shapes()
    lacks_labels = dry_run.targets.problems and not dry_run.targets.are_optional
    if shapes is None or (selection.preprocess and source.is_costly and not lacks_labels):
        return None
    if not selection.preprocess:
        # A network may reject made-up values and yet be right. Then real rows settle it.
        with suppress(ConfigError, DataError):
            return dry_run.run(dummy_batch(selection.columns, shapes), None)
    first = source.first_rows(selection)
    row_filter = selection.preprocess if selection.drop_invalid else None
    sample = first and sample_batch(first.table, selection.columns, first.shapes, row_filter)
    return dry_run.run(sample, None) if sample else None


def check_outputs(
    params: EstimatorParams,
    schema: Schema,
    dry_run: DryRun,
    plan: TrainPlan,
    step: PredictStep | None,
) -> TrainPlan:
    """Check the Params that depend on the network's outputs, and decide which way is better."""
    heads = step.heads if step else plan.heads
    schema.check_free(each.name for each in output_columns(params, heads))
    warn_of_output_params(params, heads)
    with dry_run.builder.seeded():
        _try_scoring(dry_run.builder.framework, plan, dry_run.features, step)
    if (config := plan.setup.config).patience is None:
        return plan
    up = greater_is_better(
        "earlyStoppingMetric", config.monitor, plan.directions, config.greater_is_better
    )
    config = replace(config, greater_is_better=up)
    return replace(plan, setup=replace(plan.setup, config=config))


def _try_scoring(
    framework: TrainingFramework, plan: TrainPlan, features: Features, step: PredictStep | None
) -> None:
    """Try what only the Model will do: `preprocess` without the labels, and `predictStep`."""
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
