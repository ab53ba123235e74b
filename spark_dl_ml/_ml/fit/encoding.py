"""A fit with `EncodeTable`: which columns it reads, and what it learns once they are staged."""

import re
from dataclasses import replace
from itertools import product
from typing import Any

from pyspark.ml.param import Params

from spark_dl_ml._data import encode_table
from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.encode_table import AsCategories, AsNumbers, EncodeTable, Encoding
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._data.table_learning import (
    EncodingLearner,
    UselessColumn,
    index_classes,
    is_copy_of,
    sample_of,
)
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.raw_table import indexed_as, kind_of
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._log import log
from spark_dl_ml._ml.fit.from_params import label_names
from spark_dl_ml._ml.params.groups import EstimatorParams
from spark_dl_ml._network.features import Features
from spark_dl_ml._train.dry_run import DryRun

# The random numbers by which Spark's tuning splits the rows stay among their columns.
_FOLDS = re.compile(r"(CrossValidator|TrainValidationSplit)_\w+_rand")


def with_table_columns(params: EstimatorParams, schema: Schema) -> tuple[Any, dict[str, str]]:
    """Return Params that name the features, and the types of the columns that cannot be any."""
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
    fields = [f for f in schema.fields if f.name not in taken and not _FOLDS.fullmatch(f.name)]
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
    as_staged, features, left_out = dry_run, dry_run.features, dict(unusable)
    encoder, labels = params.getPreprocess(), dict(dry_run.targets.labels)
    for name, label in labels.items():
        if label and label.encoded_as:
            labels[name], manifest = index_classes(label, manifest)
    selection = replace(dry_run.selection, labels=tuple(filter(None, labels.values())))
    dry_run = replace(dry_run, selection=selection, targets=replace(dry_run.targets, labels=labels))
    if not isinstance(encoder, EncodeTable):
        return dry_run, replace(manifest, columns=selection.columns), []
    if encoder.columns:
        learned = dict(zip(features.columns, encoder._encodings, strict=True))
    else:
        learned = _learn_features(params, schema, as_staged, manifest, left_out)
    encoder, names = encoder._with([*learned.values()]), [each.name for each in learned.values()]
    features = Features.encoded(encoder, [*learned], names, features.shapes, features.types)
    selection = replace(selection, features=features.columns)
    facts = _summarize(encoder, features, manifest)
    dry_run = replace(dry_run, features=features, selection=selection, input_facts=facts)
    warning = f"These columns are left out: {_listed(left_out)}."
    if "id-like" in left_out.values():
        warning += " To use whole numbers that look like ids, name them in featuresCols."
        if params._text_columns is None:
            warning += " To read strings as text, name them in textCols."
    return dry_run, replace(manifest, columns=selection.columns), [warning] if left_out else []


def _learn_features(
    params: EstimatorParams,
    schema: Schema,
    dry_run: DryRun,
    manifest: Manifest,
    left_out: dict[str, str],
) -> dict[Column, Encoding]:
    """Return the encoding of each useful column, and add the others to `left_out`."""
    if not (are_chosen := params.isSet("featuresCol") or params.isSet("featuresCols")):
        _refuse_copies(dry_run.selection, manifest)
    categorical = {schema.field(name, "").name for name in params.getPreprocess().categoricalCols}
    given = params._text_columns
    texts = None if given is None else {schema.field(name, "").name for name in given}
    learner = EncodingLearner(manifest, categorical, texts, params._hides_categories, are_chosen)
    learned = {}
    for column in dry_run.features.columns:
        field = schema.field(column.name, "")
        try:
            encoding = learner.learn(column, str(kind_of(field.dataType)))
        except UselessColumn as reason:
            left_out[column.name] = str(reason)
            continue
        if isinstance(encoding, AsCategories):
            encoding = replace(encoding, indexed_as=indexed_as(field))
        elif isinstance(encoding, AsNumbers) and encoding.type == "string":
            log.info("The strings in %r are %s %s", column.name, encoding.holds, encoding.format)
        elif encoding.type == "string":
            log.info("Column %r is read as text (textCols)", column.name)
        learned[column] = encoding
    if not learned:
        raise _no_features(left_out)
    return learned


def _refuse_copies(selection: Selection, manifest: Manifest) -> None:
    for label, feature in product(selection.labels, selection.features):
        if is_copy_of(feature, label, manifest.profile.sample):
            raise DataError(
                f"Column {feature.name!r} is the label {label.name!r} under another name, so a "
                "model would only copy it. Add it to excludeCols, or drop it. A classifier takes "
                "strings as its labelCol, and labelIndexCol then serves Spark's evaluators. If "
                "the column really is a feature, name it in featuresCols."
            )


def _summarize(encoder: EncodeTable, features: Features, manifest: Manifest) -> list[Any]:
    width = sum(each.get("width", 1) for each in encoder.columns)
    sample = sample_of(manifest, list(features.columns), width).values()
    names = (each["name"] for each in encoder.columns)
    return encode_table.summarize(encoder, dict(zip(names, sample, strict=True)))


def _no_features(left_out: dict[str, str]) -> DataError:
    reasons = f" These are left out: {_listed(left_out)}." if left_out else ""
    return DataError(f"The table has no column to learn from.{reasons}")


def _listed(reasons: dict[str, str]) -> str:
    return ", ".join(f"{name!r} ({reason})" for name, reason in reasons.items())
