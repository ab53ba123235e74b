"""Permutation importances: one Spark job scores random rows with each column shuffled in turn."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, functions

from spark_dl_ml._cluster import jobs
from spark_dl_ml._cluster.progress import make_bar
from spark_dl_ml._data.arrays import list_array, to_arrays
from spark_dl_ml._data.cleaning import clean
from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.encode_table import spans
from spark_dl_ml._data.preprocessing import Preprocess
from spark_dl_ml._errors import DataError
from spark_dl_ml._frames import raw_table, spark_types
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml import udf
from spark_dl_ml._ml.params import converters
from spark_dl_ml._ml.transform import plan_for_tasks
from spark_dl_ml._network.features import Features
from spark_dl_ml._predict.predictor import Predictor
from spark_dl_ml._worker.channel import Message

_ROWS_PER_TASK = 4096
_VALUES_AT_ONCE = 1 << 22
_LEAST_PROBABILITY = 1e-15
_LARGEST_INT = 2**31 - 1
_ENCODED = tuple(
    Column(name=name, key=name, kind="array", dtype=dtype, depth=1)
    for name, dtype in (("numbers", "float32"), ("categories", "int64"), ("terms", "int32"))
)


@dataclass(frozen=True, kw_only=True)
class _Measurement:
    open_predictor: Callable[[], Any]
    """Its predictor takes rows that are encoded already."""
    encode: Preprocess
    drops_invalid: bool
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


def by_permutation(
    model: Any, dataset: DataFrame, weight_name: str | None, repeats: int, most_rows: int, seed: int
) -> pd.DataFrame:
    converters.argument("repeats", repeats, converters.whole(1, _LARGEST_INT))
    converters.argument("maxRows", most_rows, converters.whole(2, _LARGEST_INT))
    converters.argument("seed", seed, converters.whole(0, _LARGEST_INT))
    schema, classes = Schema.of(dataset), model._heads[0].class_values
    weight = schema.scalar(weight_name, "weightCol", "weight")
    targets = list(filter(None, [_label(schema, model.getLabelCol(), classes), weight]))
    unset = dict.fromkeys(("handleInvalid", "errorCol", "threshold", "thresholds", "labelIndexCol"))
    scorer = model.copy()._set(**unset, rawPredictionCol="")
    if classes:
        scorer._set(predictionCol="", predictedLabelCol="", probabilityCol="probability")
    else:
        scorer._set(predictionCol="prediction")
    scoring = plan_for_tasks([scorer], scorer, dataset)
    (spec,) = scoring.networks
    assert spec.features.preprocess is not None
    inputs = tuple(zip(_ENCODED[: len(model._inputs) or 2]))
    encoded = replace(spec, features=Features(inputs, None, spec.features.types))
    measurement = _Measurement(
        open_predictor=udf.opener(dataset.sparkSession, replace(scoring, networks=(encoded,))),
        encode=spec.features.preprocess,
        drops_invalid=model.getHandleInvalid() in ("skip", "keep"),
        classes=classes,
        repeats=repeats,
        seed=seed,
    )
    rows = spark_types.select(dataset, [*scoring.columns, *targets])
    rows = _random_parts(rows.dropna(subset=[each.key for each in targets]), most_rows, seed)
    with make_bar("{desc} {percentage:3.0f}%", desc="importances", total=0, unit="cell") as bar:

        def receive(message: Message) -> None:
            bar.total += message.get("planned", 0)
            bar.update(message.get("shuffled", 0))

        parts = jobs.run(rows, partial(_measure_task, measurement), receive=receive)
    if not (total := sum(each.weight for each in parts)):
        raise DataError(f"No row has a label in {model.getLabelCol()!r} that the model knows.")
    power = 1 if classes else 0.5
    growth = (np.sum([each.shuffled for each in parts], 0) / total) ** power
    growth -= (sum(each.plain for each in parts) / total) ** power
    names = [column.name for column in scoring.columns]
    result = pd.DataFrame({"feature": names, "importance": growth.mean(1), "std": growth.std(1)})
    return result.sort_values("importance", ascending=False, kind="stable", ignore_index=True)


def _label(schema: Schema, name: str, classes: tuple[Any, ...] | None) -> Column | None:
    field = schema.field(name, "labelCol")
    if not classes:
        return schema.scalar(name, "labelCol", "label")
    kind = {str: "string", bool: "boolean"}.get(type(classes[0]), "number")
    if raw_table.kind_of(field.dataType) != kind:
        raise DataError(
            f"Label column {name!r} was of type {kind} in fit, but is "
            f"{field.dataType.simpleString()} now. Cast it back."
        )
    return raw_table.class_label(field, "label")


def _random_parts(rows: DataFrame, most_rows: int, seed: int) -> DataFrame:
    """Deal random rows to tasks. In the table's own partitions a column may be nearly constant."""
    chosen = rows.withColumn("draw", functions.rand(seed)).orderBy("draw").limit(most_rows)
    part = functions.floor(functions.monotonically_increasing_id() / _ROWS_PER_TASK)
    tasks = min(64, -(-most_rows // _ROWS_PER_TASK))
    return chosen.withColumn("part", part).repartition(tasks, "part")


def _measure_task(measurement: _Measurement, task: jobs.Task) -> _Totals:
    places = spans(measurement.encode.load())
    totals = _Totals(np.zeros((len(places), measurement.repeats)))
    if not (batches := list(task.batches)):
        return totals
    rows = pa.Table.from_batches(batches)
    if measurement.classes:  # No shuffle changes the loss of a class that the model lacks.
        known = pa.array(measurement.classes)
        indices = pc.index_in(rows["label"].cast(known.type, safe=False), known)
        rows = rows.drop_columns("label").append_column("label", indices).filter(indices.is_valid())
    task.driver.send({"planned": len(rows) * len(places)})
    random = np.random.default_rng([measurement.seed, task.partition])
    width = max(span.stop for _, span in places)
    with measurement.open_predictor() as predict:
        for batch in rows.combine_chunks().to_batches(max(256, _VALUES_AT_ONCE // width)):
            if not (groups := list(_encode(measurement, batch))):
                continue
            kept, *inputs = map(np.concatenate, zip(*groups, strict=True))
            label = batch["label"].to_numpy()[kept]
            has_weight = "weight" in rows.column_names
            weight = batch["weight"].to_numpy()[kept] if has_weight else np.ones(len(kept))
            losses = partial(_losses, predict, inputs, label, bool(measurement.classes))
            totals.plain += weight @ losses()
            totals.weight += weight.sum()
            for column, (result, span) in enumerate(places):
                values = inputs[result][:, span].copy()
                for repeat in range(measurement.repeats):
                    inputs[result][:, span] = random.permutation(values)
                    totals.shuffled[column, repeat] += weight @ losses()
                inputs[result][:, span] = values
                task.driver.send({"shuffled": len(batch)})
    return totals


def _encode(measurement: _Measurement, batch: pa.RecordBatch) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the valid rows in groups: their places in the batch, and what they encode to."""
    encode = measurement.encode
    rows = clean(batch, encode.columns, drop_invalid=False)
    if measurement.drops_invalid:
        for kept, results in encode.without_invalid(rows.table, rows.shapes):
            yield kept, *results.values()
    else:
        results = encode(to_arrays(rows.table, encode.columns, rows.shapes))
        yield np.arange(len(batch)), *results.values()


def _losses(
    predict: Predictor, inputs: list[np.ndarray], label: np.ndarray, classifies: bool
) -> np.ndarray:
    lists = [list_array(pa.array(x.ravel()), np.full(len(x), x.shape[1])) for x in inputs]
    slices = predict([pa.RecordBatch.from_arrays(lists, [c.key for c in _ENCODED[: len(lists)]])])
    output = pa.concat_arrays([column for _, column in slices])
    if not classifies:
        return (output.to_numpy() - label) ** 2
    of_label = output.flatten().to_numpy().reshape(len(label), -1)[np.arange(len(label)), label]
    return -np.log(np.maximum(of_label, _LEAST_PROBABILITY))
