"""Finds the columns that the feature Params name, for a fit or a Model."""

from collections.abc import Mapping, Sequence
from typing import Any

from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.encode_table import EncodeTable
from spark_dl_ml._data.preprocessing import Preprocess, label_columns
from spark_dl_ml._errors import ConfigError, DataError, suggest
from spark_dl_ml._frames import raw_table
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml.params.groups import FeatureParams
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.framework import Framework
from spark_dl_ml._network.pickling import Pickled, Pickler


def resolve_features(
    params: FeatureParams,
    schema: Schema,
    framework: Framework,
    prefix: str = "",
    labels: Sequence[str] = (),
    passes_nulls: bool = False,
) -> Features:
    """Resolve the feature Params. A dict in `preprocess` may also name the `labels`."""
    function = params.getPreprocess()
    named = params._feature_names()
    if isinstance(function, EncodeTable):
        return _of_a_raw_table(params, schema, function, prefix)
    entries = [each for each in named if each[0] not in label_columns(function)] or named
    names = tuple(name for entry in entries for name in entry)
    param = "featuresCol" if len(names) == 1 else "featuresCols"
    _check_preprocess(function, entries, labels, passes_nulls)

    def resolve(name: str, key: str) -> Column:
        if callable(function) or name in (function or ()):
            return schema.for_preprocess(name, param, key, passes_nulls)
        return schema.column(name, param, key, framework.takes_strings)

    columns = tuple(
        tuple(resolve(name, f"{prefix}x{i}_{j}") for j, name in enumerate(entry))
        for i, entry in enumerate(entries)
    )
    preprocess = None
    if function is not None:
        shipped = Pickled(Pickler.dumps(function, "preprocess"))
        preprocess = Preprocess(shipped, sum(columns, ()), names, tuple(map(tuple, entries)))
    return Features.of(columns, params.getInputShapes(), params.getInputTypes(), preprocess)


def _of_a_raw_table(
    params: FeatureParams, schema: Schema, encoder: EncodeTable, prefix: str
) -> Features:
    given = [name for entry in params._feature_names() for name in entry]
    if names := [each["name"] for each in encoder.columns]:
        is_set = params.isSet("featuresCol") or params.isSet("featuresCols")
        known = {schema.fold(each) for name in given for each in (name, name[1:-1])}
        if is_set and (missing := [n for n in names if schema.fold(n) not in known]):
            raise ConfigError(
                f"featuresCols lacks {missing}, which the encoding was learned for. "
                "Give the columns their names of that fit."
            )
        if absent := [name for name in names if not schema.has(name)]:
            raise DataError(
                f"The model needs the columns {absent}, which do not exist. Add them, if only "
                "as nulls of the type that they had in fit."
            )
        fields = [schema.field(name, "featuresCols") for name in names]
        columns = raw_table.as_learned(fields, encoder, prefix)
    else:
        by_name = {(f := schema.field(name, "featuresCols")).name: f for name in given}
        ids = [schema.field(name, "categoricalCols").name for name in encoder.categoricalCols]
        columns, names = raw_table.to_learn([*by_name.values()], ids), [*by_name]
    return Features.encoded(
        encoder, columns, names, params.getInputShapes(), params.getInputTypes()
    )


def _check_preprocess(
    function: Any, entries: list[list[str]], labels: Sequence[str], passes_nulls: bool
) -> None:
    if passes_nulls and function is None:
        raise ConfigError("handleInvalid 'pass' hands nulls to preprocess, which is not set.")
    known = [*(entry[0] for entry in entries if len(entry) == 1), *labels]
    for name in function if isinstance(function, Mapping) else ():
        if name not in known:
            raise ConfigError(
                f"preprocess has a function for {name!r}, which is no label, and no entry of its "
                f"own in featuresCols. {suggest(name, known)}"
            )
