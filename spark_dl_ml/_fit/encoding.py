"""A fit with `EncodeTable`: which columns it reads, and what it learns once they are staged."""

from dataclasses import replace
from typing import Any

import numpy as np
from pyspark.ml.param import Params

from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._data.moments import Moments
from spark_dl_ml._encoding import encode_table
from spark_dl_ml._encoding.classes import indexed
from spark_dl_ml._encoding.columns import AsCategories
from spark_dl_ml._encoding.encode_table import EncodeTable
from spark_dl_ml._encoding.learning import EncodingLearner, sample_of
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._fit.from_params import label_names
from spark_dl_ml._network.dry_run import DryRun
from spark_dl_ml._network.features import Features
from spark_dl_ml._params.groups import EstimatorParams
from spark_dl_ml._schema.lookup import Schema
from spark_dl_ml._schema.raw_table import indexed_as, kind_of

_LEAST_RELATIVE_SPREAD = 1e-5
_OF_STRINGS = {
    "numbers": "hold numbers, and are read as such. Name those that are codes in categoricalCols",
    "times": "hold times, and are read as such, in UTC where they name no zone",
    "formatted": "look like numbers or dates, but are taken for categories. Convert them, or name "
    "them in categoricalCols",
}


def with_table_columns(params: EstimatorParams, schema: Schema) -> tuple[Any, dict[str, str]]:
    """Return Params that name the features, and by column the type for which it is not one."""
    encoder = params.getPreprocess()
    if not isinstance(encoder, EncodeTable) or encoder.columns:
        return params, {}
    others = {"labelCol": label_names(params), "excludeCols": params._excluded_columns}
    others |= {
        name: [params.getOrDefault(name)] for name in ("weightCol", "validationIndicatorCol")
    }
    taken = {
        schema.field(name, param).name: param
        for param, names in others.items()
        for name in filter(None, names)
        if schema.has(name) or param != "labelCol"
    }
    if params.isSet("featuresCol") or params.isSet("featuresCols"):
        for name in (name for entry in params._feature_names() for name in entry):
            if param := taken.get(schema.field(name, "featuresCols").name):
                raise ConfigError(
                    f"Column {name!r} is in both featuresCols and {param}. Choose one."
                )
        return params, {}
    fields = [field for field in schema.fields if field.name not in taken]
    unusable = {f.name: f.dataType.simpleString()[:40] for f in fields if not kind_of(f.dataType)}
    if not (names := [field.name for field in fields if field.name not in unusable]):
        raise _no_features(unusable)
    return Params.copy(params)._set(featuresCols=names), unusable


def learn(
    params: EstimatorParams,
    schema: Schema,
    dry_run: DryRun,
    manifest: Manifest,
    unusable: dict[str, str],
) -> tuple[DryRun, Manifest, list[str]]:
    """Return the dry run and the manifest as the learned encoding has them, and warnings."""
    features, warnings = dry_run.features, list[str]()
    encoder = params.getPreprocess()
    if not encoder.columns:
        learner = EncodingLearner(
            manifest=manifest,
            categorical={schema.field(name, "").name for name in encoder.categoricalCols},
            hides_categories=params._hides_categories,
            keeps_ids=params.isSet("featuresCol") or params.isSet("featuresCols"),
            left_out=dict(unusable),
        )
        encoder, features = _learn_features(learner, encoder, features, schema)
        warnings = _warnings(learner, encoder)
    labels = dict(dry_run.targets.labels)
    for name, label in labels.items():
        if label and label.encoded_as:
            labels[name], manifest, doubts = indexed(label, manifest)
            warnings += doubts
        elif label and (moments := manifest.moments.get(label.key)):
            warnings += _of_precision(name, moments)
    selection = replace(
        dry_run.selection, features=features.columns, labels=tuple(filter(None, labels.values()))
    )
    dry_run = replace(
        dry_run,
        features=features,
        selection=selection,
        targets=replace(dry_run.targets, labels=labels),
        input_facts=_summarize(encoder, features, manifest),
    )
    return dry_run, replace(manifest, columns=selection.columns), warnings


def _learn_features(
    learner: EncodingLearner, encoder: EncodeTable, features: Features, schema: Schema
) -> tuple[EncodeTable, Features]:
    learned = {}
    for column in features.columns:
        field = schema.field(column.name, "")
        if encoding := learner.learn(column, str(kind_of(field.dataType))):
            if isinstance(encoding, AsCategories):
                encoding = replace(encoding, indexed_as=indexed_as(field))
            learned[column] = encoding
    if not learned:
        raise _no_features(learner.left_out)
    encoder, names = encoder._with([*learned.values()]), [each.name for each in learned]
    return encoder, Features.encoded(encoder, [*learned], names, features.shapes, features.types)


def _summarize(encoder: EncodeTable, features: Features, manifest: Manifest) -> list[Any]:
    width = sum(each.get("width", 1) for each in encoder.columns)
    sample = sample_of(manifest, list(features.columns), width).values()
    names = (each["name"] for each in encoder.columns)
    return encode_table.summarize(encoder, dict(zip(names, sample, strict=True)))


def _warnings(learner: EncodingLearner, encoder: EncodeTable) -> list[str]:
    found = []
    if learner.left_out:
        remedy = " To use whole numbers that look like ids, name them in featuresCols."
        found.append(
            f"These columns are left out: {_listed(learner.left_out)}."
            + remedy * ("id-like" in learner.left_out.values())
        )
    for holds, text in _OF_STRINGS.items():
        if names := [name for name, each in learner.strings.items() if each == holds]:
            found.append(f"The string columns {names} {text}.")
    if lost := {
        each["name"]: each["unreadable"] for each in encoder.columns if each.get("unreadable")
    }:
        found.append(
            f"Strings that cannot be read are taken for nulls, such as {lost}. Convert them, if "
            "they stand for values."
        )
    return found


def _of_precision(label: str, moments: Moments) -> list[str]:
    if (moments.std >= np.abs(moments.mean) * _LEAST_RELATIVE_SPREAD).all():
        return []
    return [
        f"Label column {label!r} varies too little around {moments.mean[0]:.9g} for a network's "
        "32-bit numbers. Subtract that, and add it to the predictions."
    ]


def _no_features(left_out: dict[str, str]) -> DataError:
    reasons = f" These are left out: {_listed(left_out)}." if left_out else ""
    return DataError(f"The table has no column to learn from.{reasons}")


def _listed(reasons: dict[str, str]) -> str:
    return ", ".join(f"{name!r} ({reason})" for name, reason in reasons.items())
