"""Turns the column names in Params into `Column`s."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, SparkSession, types

from spark_dl_ml._data import limits
from spark_dl_ml._data.arrays import plain
from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.encode_table import EncodeTable
from spark_dl_ml._data.preprocessing import Preprocess, label_columns
from spark_dl_ml._errors import ConfigError, DataError, suggest
from spark_dl_ml._frames import raw_table, spark_types
from spark_dl_ml._ml.params.groups import FeatureParams
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.framework import Framework
from spark_dl_ml._network.pickling import Pickled, Pickler
from spark_dl_ml._predict.frames import plain_cells

_OUTPUT_PARAMS = "the Param that names it, such as predictionCol or errorCol"


class Schema:
    """The data's columns, looked up as Spark would."""

    def __init__(self, schema: types.StructType, spark: SparkSession | None) -> None:
        self.fields = schema.fields
        setting = spark and spark.conf.get("spark.sql.caseSensitive")
        self._fold = str if str(setting).lower() == "true" else str.lower
        self._by_name: dict[str, list[types.StructField]] = {}
        for field in self.fields:
            self._by_name.setdefault(self._fold(field.name), []).append(field)

    @classmethod
    def of(cls, dataset: DataFrame) -> "Schema":
        if not hasattr(dataset, "sparkSession"):
            kind = f"{type(dataset).__module__}.{type(dataset).__name__}"
            remedy = "to_spark()" if hasattr(dataset, "to_spark") else "spark.createDataFrame"
            raise DataError(f"Expected a Spark DataFrame, not a {kind}. Convert it with {remedy}.")
        return cls(dataset.schema, dataset.sparkSession)

    @classmethod
    def of_pandas(
        cls, frame: pd.DataFrame, entries: list[list[str]], known: list[dict[str, Any]]
    ) -> "Schema":
        """Describe these columns: as a fit has `known` them, or else by their values."""
        fields = types.StructType.fromJson({"fields": known})
        for name in {name for entry in entries for name in entry} - set(fields.names):
            if name not in frame.columns:
                raise DataError(f"The frame has no column {name!r}. {suggest(name, frame.columns)}")
            data_type = pa.array(plain_cells(frame[name]), from_pandas=True).type
            if pa.types.is_null(data_type):  # Nulls tell no type, and texts are most often missing.
                data_type = pa.string()
            fields.add(name, spark_types.from_arrow(plain(data_type)))
        return cls(fields, None)

    def column(self, name: str, param: str, key: str) -> Column:
        return _fixed(self.field(name, param), param, key, strings=False)

    def scalar(self, name: str | None, param: str, key: str) -> Column | None:
        column = self.column(name, param, key) if name else None
        if column and column.kind != "scalar":
            raise DataError(f"{param} takes one number per row, but {name!r} is a {column.kind}.")
        return column

    def has(self, name: str) -> bool:
        return bool(self._matches(name))

    def for_preprocess(self, name: str, param: str, key: str, nullable: bool = False) -> Column:
        column = _for_preprocess(self.field(name, param), param, key)
        is_number = nullable and column.kind == "scalar"  # Only a float can be NaN.
        return replace(column, nullable=nullable, dtype="float64" if is_number else column.dtype)

    def features(
        self,
        params: FeatureParams,
        framework: Framework,
        prefix: str = "",
        labels: Sequence[str] = (),
        passes_nulls: bool = False,
    ) -> Features:
        """Resolve the feature Params. A dict in `preprocess` may also name the `labels`."""
        function = params.getPreprocess()
        named = params._feature_names()
        if isinstance(function, EncodeTable):
            return self._raw_table(params, function, prefix)
        entries = [each for each in named if each[0] not in label_columns(function)] or named
        names = tuple(name for entry in entries for name in entry)
        param = "featuresCol" if len(names) == 1 else "featuresCols"
        _check_preprocess(function, entries, labels, passes_nulls)

        def resolve(name: str, key: str) -> Column:
            if callable(function) or name in (function or ()):
                return self.for_preprocess(name, param, key, passes_nulls)
            return _fixed(self.field(name, param), param, key, framework.takes_strings)

        columns = tuple(
            tuple(resolve(name, f"{prefix}x{i}_{j}") for j, name in enumerate(entry))
            for i, entry in enumerate(entries)
        )
        preprocess = None
        if function is not None:
            shipped = Pickled(Pickler.dumps(function, "preprocess"))
            preprocess = Preprocess(shipped, sum(columns, ()), names, tuple(map(tuple, entries)))
        return Features.of(columns, params.getInputShapes(), params.getInputTypes(), preprocess)

    def _raw_table(self, params: FeatureParams, encoder: EncodeTable, prefix: str) -> Features:
        given = [name for entry in params._feature_names() for name in entry]
        if names := [each["name"] for each in encoder.columns]:
            is_set = params.isSet("featuresCol") or params.isSet("featuresCols")
            known = {self._fold(each) for name in given for each in (name, name[1:-1])}
            if is_set and (missing := [n for n in names if self._fold(n) not in known]):
                raise ConfigError(
                    f"featuresCols lacks {missing}, which the encoding was learned for. "
                    "Give the columns their names of that fit."
                )
            if absent := [name for name in names if not self.has(name)]:
                raise DataError(
                    f"The model needs the columns {absent}, which do not exist. Add them, if only "
                    "as nulls of the type that they had in fit."
                )
            fields = [self.field(name, "featuresCols") for name in names]
            columns = raw_table.as_learned(fields, encoder, prefix)
        else:
            by_name = {(f := self.field(name, "featuresCols")).name: f for name in given}
            ids = [self.field(name, "categoricalCols").name for name in encoder.categoricalCols]
            columns, names = raw_table.to_learn([*by_name.values()], ids), [*by_name]
        return Features.encoded(
            encoder, columns, names, params.getInputShapes(), params.getInputTypes()
        )

    def describe(self, columns: Iterable[Column]) -> list[dict[str, Any]]:
        """Give these columns' fields as Spark writes them in JSON, without their metadata."""
        wanted = {column.name for column in columns}
        fields = (field for field in self.fields if field.name in wanted)
        return [types.StructField(field.name, field.dataType).jsonValue() for field in fields]

    def type_of(self, name: str, param: str) -> types.DataType:
        return self.field(name, param).dataType

    def check_free(self, names: Iterable[str], where: str = _OUTPUT_PARAMS) -> None:
        taken = set(self._by_name)
        for name in names:
            if self._fold(name) in taken:
                raise DataError(
                    f"Output column {name!r} already exists. Drop it, or choose another name in "
                    f"{where}."
                )
            taken.add(self._fold(name))

    def _matches(self, name: str) -> list[types.StructField]:
        found = self._by_name.get(self._fold(name), [])
        if not found and name.startswith("`") and name.endswith("`"):
            found = self._by_name.get(self._fold(name[1:-1].replace("``", "`")), [])
        return found

    def field(self, name: str, param: str) -> types.StructField:
        found = self._matches(name)
        if len(found) > 1:
            raise DataError(f"{param} names {name!r}, which {len(found)} columns match. Drop one.")
        if not found:
            advice = suggest(name, (field.name for field in self.fields))
            parents = self._by_name.get(self._fold(name.partition(".")[0]), [])
            if parents and isinstance(parents[0].dataType, types.StructType):
                raise DataError(
                    f"{param} names {name!r}, a field of a struct, but takes top-level columns. "
                    f"Make it one with withColumn(name, col({name!r}))."
                )
            raise DataError(f"{param} names column {name!r}, which does not exist. {advice}")
        limits.check_nesting(f"Column {name!r}", spark_types.depth(found[0].dataType))
        return found[0]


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


def _fixed(field: types.StructField, param: str, key: str, strings: bool) -> Column:
    """Describe a column that has the same shape in every row."""
    attributes = field.metadata.get("ml_attr", {})
    if isinstance(field.dataType, VectorUDT):
        size = attributes.get("num_attrs", 0)
        limits.check_values(f"Column {field.name!r}", (size,))
        shape = (size,) if size > 0 else None
        nominal = attributes.get("attrs", {}).get("nominal", [])
        counts = (
            (each["idx"], len(each.get("vals", ())) or each.get("num_vals")) for each in nominal
        )
        vector = Column(name=field.name, key=key, kind="vector", dtype="float64", shape=shape)
        return replace(vector, categories=tuple(pair for pair in counts if pair[1]))
    dtype = spark_types.dtype_of(spark_types.innermost(field.dataType))
    if dtype is None or (dtype == "string" and not strings):
        remedy = "Index it with StringIndexer, or cast it" if dtype else "Convert it first"
        raise DataError(
            f"{param} names column {field.name!r}, of type {field.dataType.simpleString()}, "
            f"but takes numbers, booleans, arrays of them, or Vectors. {remedy}"
            + (", or set preprocess." if param.startswith(("features", "label")) else ".")
        )
    if depth := spark_types.depth(field.dataType):
        return Column(name=field.name, key=key, kind="array", dtype=dtype, depth=depth)
    names = tuple(attributes["vals"]) if "vals" in attributes else None
    binary = attributes.get("type") == "binary" or dtype == "bool"
    classes = len(names) if names else 2 if binary else attributes.get("num_vals")
    scalar = Column(name=field.name, key=key, kind="scalar", dtype=dtype, shape=())
    categories = ((0, classes),) if classes else ()
    return replace(scalar, num_classes=classes, class_names=names, categories=categories)


def _for_preprocess(field: types.StructField, param: str, key: str) -> Column:
    data_type = field.dataType
    if isinstance(data_type, VectorUDT | types.NumericType | types.BooleanType):
        return _fixed(field, param, key, strings=False)
    if (arrow_type := spark_types.to_arrow(data_type)) is None:
        raise DataError(
            f"{param} names column {field.name!r}, of type {data_type.simpleString()}, but "
            "preprocess takes no map, and no Vector or time within an array or struct. Convert it."
        )
    dtype = spark_types.dtype_of(spark_types.innermost(data_type)) or "object"
    return Column(
        name=field.name,
        key=key,
        kind="free",
        dtype="int64" if isinstance(data_type, types.TimestampType) else dtype,
        depth=spark_types.depth(data_type),
        free_type=arrow_type,
    )
