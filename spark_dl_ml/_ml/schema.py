"""From names in Params to `Column`s, and from those to the Spark expressions that fetch them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from pyspark import sql
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, functions, types

from spark_dl_ml._core.framework import DeclaredInput
from spark_dl_ml._core.inputs import Features
from spark_dl_ml._data.columns import Column
from spark_dl_ml._errors import DataError, suggest

_DTYPES: dict[type[types.DataType], str] = {
    types.BooleanType: "bool",
    types.ByteType: "int8",
    types.ShortType: "int16",
    types.IntegerType: "int32",
    types.LongType: "int64",
    types.FloatType: "float32",
    types.DoubleType: "float64",
    types.StringType: "string",
}


class Schema:
    """A DataFrame's columns, looked up as Spark would."""

    def __init__(self, dataset: DataFrame) -> None:
        self._fields = dataset.schema.fields
        setting = dataset.sparkSession.conf.get("spark.sql.caseSensitive")
        self._fold = str if str(setting).lower() == "true" else str.lower
        self._by_name: dict[str, list[types.StructField]] = {}
        for field in self._fields:
            self._by_name.setdefault(self._fold(field.name), []).append(field)

    def column(self, name: str, param: str, key: str, strings: bool = False) -> Column:
        field = self._field(name, param)
        attributes = field.metadata.get("ml_attr", {})
        if isinstance(field.dataType, VectorUDT):
            size = attributes.get("num_attrs", 0)
            shape = (size,) if size > 0 else None
            return Column(name=field.name, key=key, kind="vector", dtype="float64", shape=shape)
        dtype = _dtype(_innermost(field.dataType))
        text = dtype == "string"
        if dtype is None or (text and not strings):
            raise DataError(
                f"{param} names column {field.name!r}, of type {field.dataType.simpleString()}, "
                "but takes numbers, booleans, arrays of them, or Vectors. "
                + ("Index it with StringIndexer, or cast it." if text else "Convert it first.")
            )
        if isinstance(field.dataType, types.ArrayType):
            return Column(name=field.name, key=key, kind="array", dtype=dtype)
        names = tuple(attributes["vals"]) if "vals" in attributes else None
        binary = attributes.get("type") == "binary" or dtype == "bool"
        classes = len(names) if names else 2 if binary else attributes.get("num_vals")
        scalar = Column(name=field.name, key=key, kind="scalar", dtype=dtype, shape=())
        return replace(scalar, num_classes=classes, class_names=names)

    def scalar(self, name: str | None, param: str, key: str) -> Column | None:
        column = self.column(name, param, key) if name else None
        if column and column.kind != "scalar":
            raise DataError(f"{param} takes one number per row, but {name!r} is a {column.kind}.")
        return column

    def features(
        self, entries: Sequence[Sequence[str]], strings: bool
    ) -> tuple[tuple[Column, ...], ...]:
        param = "featuresCol" if sum(map(len, entries)) == 1 else "featuresCols"
        return tuple(
            tuple(self.column(name, param, f"x{i}_{j}", strings) for j, name in enumerate(names))
            for i, names in enumerate(entries)
        )

    def check_free(self, names: Iterable[str]) -> None:
        taken = set(self._by_name)
        for name in names:
            if self._fold(name) in taken:
                raise DataError(
                    f"Output column {name!r} already exists. Drop it, or choose another name in "
                    "predictionCol, probabilityCol or rawPredictionCol."
                )
            taken.add(self._fold(name))

    def _field(self, name: str, param: str) -> types.StructField:
        found = self._by_name.get(self._fold(name), [])
        if not found and name.startswith("`") and name.endswith("`"):
            found = self._by_name.get(self._fold(name[1:-1].replace("``", "`")), [])
        if len(found) > 1:
            raise DataError(f"{param} names {name!r}, which {len(found)} columns match. Drop one.")
        if not found:
            advice = suggest(name, (field.name for field in self._fields))
            raise DataError(f"{param} names column {name!r}, which does not exist. {advice}")
        return found[0]


def narrow(column: Column, needed: str) -> Column:
    """Doubles travel as float32, at half the cost, unless they are to be doubles or integers."""
    if column.dtype == "float64" and "float" in needed and needed != "float64":
        return replace(column, dtype="float32")
    return column


def narrow_features(
    features: Features, float_type: str, declared: Sequence[DeclaredInput] = ()
) -> Features:
    needs = [options[-1] for options in features.input_types(float_type, declared)]
    pairs = zip(features.entries, needs, strict=True)
    entries = tuple(tuple(narrow(column, need) for column in entry) for entry, need in pairs)
    return replace(features, entries=entries)


def expressions(dataset: DataFrame, columns: Iterable[Column]) -> dict[str, sql.Column]:
    """By key, what `cleaning.clean` reads."""
    data_types = {field.name: field.dataType for field in dataset.schema.fields}
    result = {}
    for column in columns:
        source = functions.col(f"`{column.name.replace('`', '``')}`")
        if column.kind != "vector":
            # Arrow narrows the values more cheaply than the JVM, so only decimals are cast here.
            data_type = data_types[column.name]
            if isinstance(_innermost(data_type), types.DecimalType):
                source = source.cast(_with_leaves(data_type, column.dtype))
            result[column.key] = source
            continue
        # Field by field: the whole struct, with its null indices, is many times slower in Arrow.
        vector = functions.unwrap_udt(source)
        no_indices = functions.array().cast("array<int>")
        result[column.key] = vector["values"]
        result[column.indices_key] = functions.coalesce(vector["indices"], no_indices)
        result[column.size_key] = vector["size"]
    return result


def _innermost(data_type: types.DataType) -> types.DataType:
    while isinstance(data_type, types.ArrayType):
        data_type = data_type.elementType
    return data_type


def _dtype(data_type: types.DataType) -> str | None:
    if isinstance(data_type, types.DecimalType):
        # Databases hand over ids as decimals.
        return "int64" if data_type.scale == 0 and data_type.precision <= 18 else "float64"
    return _DTYPES.get(type(data_type))


def _with_leaves(data_type: types.DataType, dtype: str) -> types.DataType:
    if isinstance(data_type, types.ArrayType):
        return types.ArrayType(_with_leaves(data_type.elementType, dtype))
    return types.LongType() if dtype == "int64" else types.DoubleType()
