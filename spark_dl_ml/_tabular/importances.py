"""Permutation importances: one Spark job scores random rows with each column shuffled in turn."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, functions

from spark_dl_ml._cluster import jobs
from spark_dl_ml._data.columns import Column
from spark_dl_ml._errors import ConfigError, DataError, warn
from spark_dl_ml._params import converters
from spark_dl_ml._schema import raw_table
from spark_dl_ml._schema.expressions import expressions
from spark_dl_ml._schema.lookup import Schema
from spark_dl_ml._transform import udf
from spark_dl_ml._transform.transform import plan_for_tasks

_ROWS_PER_TASK = 4096
_LEAST_PROBABILITY = 1e-15


@dataclass(frozen=True, kw_only=True)
class _Measurement:
    open_predictor: Callable[[], Any]
    columns: tuple[Column, ...]
    classes: tuple[Any, ...] | None
    repeats: int
    seed: int


@dataclass
class _Totals:
    """Weighted sums of the rows' losses."""

    shuffled: np.ndarray
    """By column and repeat."""
    plain: float = 0
    weight: float = 0
    unknown_rows: int = 0


def by_permutation(
    model: Any, dataset: DataFrame, weight_name: str | None, repeats: int, most_rows: int, seed: int
) -> pd.DataFrame:
    for name, value, least in (
        ("repeats", repeats, 1),
        ("maxRows", most_rows, 2),
        ("seed", seed, 0),
    ):
        try:
            converters.whole(least, 2**31 - 1)(value)
        except TypeError as error:
            raise ConfigError(f"{name} cannot be {value!r}. {error}") from None
    schema, classes = Schema.of(dataset), model._heads[0].class_values
    weight = schema.scalar(weight_name, "weightCol", "weight")
    targets = [_label(schema, model.getLabelCol(), classes), *filter(None, [weight])]
    scorer = model.copy()._set(handleInvalid=None, threshold=None, rawPredictionCol="")
    if classes:
        scorer._set(predictionCol="", predictedLabelCol="", probabilityCol="probability")
    else:
        scorer._set(predictionCol="prediction")
    scoring = plan_for_tasks([scorer], scorer, dataset)
    measurement = _Measurement(
        open_predictor=udf.opener(dataset.sparkSession, scoring),
        columns=scoring.columns,
        classes=classes,
        repeats=repeats,
        seed=seed,
    )
    wanted = expressions(dataset, [*scoring.columns, *targets])
    rows = dataset.select(*(value.alias(key) for key, value in wanted.items()))
    rows = _random_parts(rows.dropna(subset=[each.key for each in targets]), most_rows, seed)
    parts = jobs.run(rows, partial(_measure_task, measurement))
    if not (total := sum(each.weight for each in parts)):
        raise DataError(f"No row has a label in {model.getLabelCol()!r} that the model knows.")
    if unknown := sum(each.unknown_rows for each in parts):
        warn(f"{unknown} rows are left out, since the model does not know their class.")
    power = 1 if classes else 0.5
    growth = (np.sum([each.shuffled for each in parts], 0) / total) ** power
    growth -= (sum(each.plain for each in parts) / total) ** power
    names = [column.name for column in scoring.columns]
    result = pd.DataFrame({"feature": names, "importance": growth.mean(1), "std": growth.std(1)})
    return result.sort_values("importance", ascending=False, kind="stable", ignore_index=True)


def _label(schema: Schema, name: str, classes: tuple[Any, ...] | None) -> Column:
    field = schema.field(name, "labelCol")
    kind = {str: "string", bool: "boolean"}.get(type(classes[0]), "number") if classes else None
    if classes and raw_table.kind_of(field.dataType) != kind:
        raise DataError(
            f"Label column {name!r} was of type {kind} in fit, but is "
            f"{field.dataType.simpleString()} now. Cast it back."
        )
    label = (
        raw_table.class_label(field, "label")
        if classes
        else schema.scalar(name, "labelCol", "label")
    )
    assert label is not None
    return label


def _random_parts(rows: DataFrame, most_rows: int, seed: int) -> DataFrame:
    """Deal random rows to tasks. In the table's own partitions a column may be nearly constant."""
    chosen = rows.withColumn("draw", functions.rand(seed)).orderBy("draw").limit(most_rows)
    part = functions.floor(functions.monotonically_increasing_id() / _ROWS_PER_TASK)
    tasks = min(64, -(-most_rows // _ROWS_PER_TASK))
    return chosen.withColumn("part", part).repartition(tasks, "part")


def _measure_task(measurement: _Measurement, task: jobs.Task) -> _Totals:
    totals = _Totals(np.zeros((len(measurement.columns), measurement.repeats)))
    if not (batches := list(task.batches)):
        return totals
    rows = pa.Table.from_batches(batches)
    if measurement.classes:
        known = pa.array(measurement.classes)
        indices = pc.index_in(rows["label"].cast(known.type, safe=False), known)
        rows = rows.drop_columns("label").append_column("label", indices).filter(indices.is_valid())
        totals.unknown_rows = indices.null_count
    if not len(rows):
        return totals
    arrays = {key: rows[key].combine_chunks() for key in rows.column_names}
    label = rows["label"].to_numpy()
    weight = rows["weight"].to_numpy() if "weight" in arrays else np.ones(len(rows))
    random = np.random.default_rng([measurement.seed, task.partition])
    with measurement.open_predictor() as predict:

        def total(changed: dict[str, pa.Array]) -> float:
            slices = predict([pa.RecordBatch.from_pydict(arrays | changed)])
            output = pa.concat_arrays([column for _, column in slices])
            if not measurement.classes:
                return weight @ (output.to_numpy() - label) ** 2
            of_label = (
                output.flatten().to_numpy().reshape(len(rows), -1)[np.arange(len(rows)), label]
            )
            return weight @ -np.log(np.maximum(of_label, _LEAST_PROBABILITY))

        totals.plain, totals.weight = total({}), weight.sum()
        for place, repeat in np.ndindex(*totals.shuffled.shape):
            column, order = measurement.columns[place], random.permutation(len(rows))
            keys = arrays.keys() & {column.key, column.indices_key, column.size_key}
            totals.shuffled[place, repeat] = total({key: arrays[key].take(order) for key in keys})
    return totals
