"""Decides for each label and the weight whether its column serves as it is, or is made."""

from collections.abc import Mapping
from dataclasses import replace

from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.preprocessing import label_columns
from spark_dl_ml._data.preprocessor import Preprocessor
from spark_dl_ml._encoding.encode_table import EncodeTable
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._fit.from_params import label_names
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.targets import MADE_LABELS, Targets
from spark_dl_ml._params.groups import EstimatorParams
from spark_dl_ml._schema import raw_table
from spark_dl_ml._schema.lookup import Schema


def look_up(
    params: EstimatorParams, schema: Schema, features: Features, has_own_loss: bool
) -> tuple[Targets, Features]:
    """Return the targets, and the features with the label columns that `preprocess` gets."""
    function, names = params.getPreprocess(), label_names(params)
    param = "labelCols" if params.isSet("labelCols") else "labelCol"
    are_optional = has_own_loss and not (names and params.isSet(param))
    if are_optional and isinstance(function, Preprocessor) and function.makesLabels:
        names = []  # Whatever happens to be called "label" is none.
    handed, problems = label_columns(function), {}
    makes_labels = function and not isinstance(function, EncodeTable)
    if isinstance(function, Mapping) and features.preprocess:
        handed += [name for name in function if name not in features.preprocess.names]

    def column(name: str, key: str) -> Column | None:
        problems[name] = f"preprocess gets the column {name!r}. Leave that to {param}."
        if name in handed:
            return None
        if params._indexes_classes:
            del problems[name]
            return raw_table.class_label(schema.field(name, param), key)
        try:
            found = schema.column(name, param, key)
        except DataError as error:
            problems[name] = str(error)
            takes_any = callable(function) and not isinstance(function, Preprocessor)
            if not schema.has(name) and (makes_labels or are_optional):
                return None
            if not (schema.has(name) and takes_any):
                raise
            handed.append(name)
            return None
        del problems[name]
        return found

    labels = {name: column(name, f"y{index}") for index, name in enumerate(names)}
    if not names:
        problems[MADE_LABELS] = "labelCol is '', but the loss needs a label. Set labelCol."
        labels = {MADE_LABELS: None}
        if not function and not has_own_loss:
            raise ConfigError(f"{problems[MADE_LABELS]} Or compute the loss in a step of your own.")
    weight = None
    if name := params.getWeightCol():
        problems |= {name: f"preprocess gets weightCol {name!r}."} if name in handed else {}
        weight = name, None if name in handed else schema.scalar(name, "weightCol", "weight")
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
