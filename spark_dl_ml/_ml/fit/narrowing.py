"""Finds out before staging which columns of doubles can travel as float32, at half the cost.

That takes a network, so the dry run is tried on made-up rows or a few real ones. A network that
does not suit the columns then fails before any row is staged.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.schema import narrow, narrow_features
from spark_dl_ml._ml.fit.sources import Source
from spark_dl_ml._network.inputs import dummy_batch, sample_batch
from spark_dl_ml._train.dry_run import DryRun
from spark_dl_ml._train.planner import TrainPlan


def before_staging(
    dry_run: DryRun, source: Source, check: Callable[[TrainPlan], TrainPlan]
) -> DryRun:
    """Return the dry run with its columns in the types in which to stage them."""
    builder = dry_run.builder
    if plan := _try_early(dry_run, source):
        return for_network(dry_run, check(plan).network)
    if builder.framework.is_network(builder.model):
        return for_network(dry_run, builder.model)
    has_doubles = any(column.dtype == "float64" for column in dry_run.selection.columns)
    is_worth_building = has_doubles and (not builder.needs or source.is_costly)
    return for_network(dry_run, dry_run.rough_network() if is_worth_building else None)


def for_network(dry_run: DryRun, network: Any | None) -> DryRun:
    """Narrow the columns as far as this network allows. Without one, all doubles are narrowed."""
    framework, features, selection = dry_run.builder.framework, dry_run.features, dry_run.selection
    float_type, declared, inputs = "float32", [], features
    if network is not None:
        float_type = framework.float_type(network)
        if not framework.takes_whole_batch(network, dry_run.config):
            inputs = features.fitted_to(framework, network)
            declared = framework.declared_inputs(network, len(inputs.entries))
    by_key = {c.key: c for c in narrow_features(inputs, float_type, declared).columns}
    entries = tuple(tuple(by_key[column.key] for column in entry) for entry in features.entries)
    features = replace(features, entries=entries)
    selection = replace(
        selection,
        features=features.columns,
        labels=tuple(narrow(label, float_type) for label in selection.labels),
        weight=selection.weight and narrow(selection.weight, float_type),
    )
    return replace(dry_run, features=features, selection=selection)


def _try_early(dry_run: DryRun, source: Source) -> TrainPlan | None:
    """Do the dry run now, if the schema says enough for that."""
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
