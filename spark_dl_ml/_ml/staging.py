"""The driver's side of staging: one Spark job that leaves Parquet files and returns a manifest."""

import warnings
from functools import partial

import numpy as np
from pyspark.sql import DataFrame

from spark_dl_ml._cluster import jobs
from spark_dl_ml._core.inputs import TRIAL_ROWS, trial_rows
from spark_dl_ml._data.arrays import to_arrays
from spark_dl_ml._data.cleaning import clean
from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._data.reading import read_groups
from spark_dl_ml._data.staging import Selection, stage_partition
from spark_dl_ml._data.store import Store
from spark_dl_ml._errors import DataError
from spark_dl_ml._ml.schema import expressions

Sample = dict[str, np.ndarray]


def stage(dataset: DataFrame, selection: Selection, store: Store) -> Manifest:
    manifest = Manifest(selection.columns)
    for part in jobs.run(_select(dataset, selection), partial(_stage_task, selection, store)):
        manifest.merge(part)

    train, held_out = count_rows(manifest.train), count_rows(manifest.validation)
    counts = f"{train} rows for training, {held_out} held out and {manifest.dropped} invalid"
    if not train:
        raise DataError(f"There is nothing to train on: the DataFrame has {counts}.")
    if selection.validates and not held_out:
        param = "validationIndicatorCol" if selection.indicator else "validationFraction"
        raise DataError(
            f"{param} holds out no rows: there are {counts}. Hold out more, or unset it."
        )
    if manifest.dropped:
        warnings.warn(
            f"Dropped {manifest.dropped} of {train + held_out + manifest.dropped} rows, which have "
            "null, NaN or infinite values.",
            stacklevel=2,
        )
    return manifest


def staged_sample(manifest: Manifest, store: Store) -> Sample:
    (table,) = read_groups(store, manifest.train[:1])
    return to_arrays(table.take(trial_rows(len(table))), manifest.columns, manifest.shapes)


def first_rows(dataset: DataFrame, selection: Selection) -> Sample | None:
    """A sample with nothing staged, if any of the first rows is valid."""
    frame = _select(dataset, selection).limit(TRIAL_ROWS)
    return next(filter(None, jobs.run(frame, partial(_sample_task, selection))), None)


def _select(dataset: DataFrame, selection: Selection) -> DataFrame:
    wanted = expressions(dataset, selection.columns)
    return dataset.select(*(expression.alias(key) for key, expression in wanted.items()))


def _stage_task(selection: Selection, store: Store, task: jobs.Task) -> Manifest:
    return stage_partition(task.batches, task.partition, selection, store)


def _sample_task(selection: Selection, task: jobs.Task) -> Sample | None:
    for batch in task.batches:
        cleaned = clean(batch, selection.columns, drop_invalid=True)
        if rows := len(cleaned.table):
            return to_arrays(
                cleaned.table.take(trial_rows(rows)), selection.columns, cleaned.shapes
            )
    return None
