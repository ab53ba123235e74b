"""Looks up columns by name, and describes them as `Column`s."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, SparkSession, types

from spark_dl_ml._data import limits
from spark_dl_ml._data.arrays import plain
from spark_dl_ml._data.columns import Column
from spark_dl_ml._errors import DataError, suggest
from spark_dl_ml._frames import spark_types
from spark_dl_ml._predict.frames import plain_cells

_OUTPUT_PARAMS = "the Param that names it, such as predictionCol, errorCol or outputSchema"


class Schema:
    """The data's columns, looked up as Spark would."""

    def __init__(self, schema: types.StructType, spark: SparkSession | None) -> None:
        self.fields = schema.fields
        setting = spark and spark.conf.get("spark.sql.caseSensitive")
        self.fold = str if str(setting).lower() == "true" else str.lower
        self._by_name: dict[str, list[types.StructField]] = {}
        for field in self.fields:
            self._by_name.setdefault(self.fold(field.name), []).append(field)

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
        """Describe these columns: by the fields that are `known` from a fit, or by their values."""
        fields = types.StructType.fromJson({"fields": known})
        for name in {name for entry in entries for name in entry} - set(fields.names):
            if name not in frame.columns:
                raise DataError(f"The frame has no column {name!r}. {suggest(name, frame.columns)}")
            data_type = pa.array(plain_cells(frame[name]), from_pandas=True).type
            if pa.types.is_null(data_type):  # Nulls tell no type, and texts are most often missing.
                data_type = pa.string()
            fields.add(name, spark_types.from_arrow(plain(data_type)))
        return cls(fields, None)

    def field(self, name: str, param: str) -> types.StructField:
        found = self._matches(name)
        if len(found) > 1:
            raise DataError(f"{param} names {name!r}, which {len(found)} columns match. Drop one.")
        if not found:
            advice = suggest(name, (field.name for field in self.fields))
            parents = self._by_name.get(self.fold(name.partition(".")[0]), [])
            if parents and isinstance(parents[0].dataType, types.StructType):
                raise DataError(
                    f"{param} names {name!r}, a field of a struct, but takes top-level columns. "
                    f"Make it one with withColumn(name, col({name!r}))."
                )
            raise DataError(f"{param} names column {name!r}, which does not exist. {advice}")
        limits.check_nesting(f"Column {name!r}", spark_types.depth(found[0].dataType))
        return found[0]

    def column(self, name: str, param: str, key: str, strings: bool = False) -> Column:
        """Describe a column that the network gets as it is. `param` names it, for errors."""
        field = self.field(name, param)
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

    def scalar(self, name: str | None, param: str, key: str) -> Column | None:
        column = self.column(name, param, key) if name else None
        if column and column.kind != "scalar":
            raise DataError(f"{param} takes one number per row, but {name!r} is a {column.kind}.")
        return column

    def has(self, name: str) -> bool:
        return bool(self._matches(name))

    def for_preprocess(self, name: str, param: str, key: str, nullable: bool = False) -> Column:
        """Describe a column that `preprocess` gets, whose rows may differ in shape."""
        field = self.field(name, param)
        data_type = field.dataType
        if isinstance(data_type, VectorUDT | types.NumericType | types.BooleanType):
            column = replace(self.column(name, param, key), nullable=nullable)
            may_be_nan = nullable and column.kind == "scalar"  # Only a float can be NaN.
            return replace(column, dtype="float64") if may_be_nan else column
        if (arrow_type := spark_types.to_arrow(data_type)) is None:
            raise DataError(
                f"{param} names column {field.name!r}, of type {data_type.simpleString()}, but "
                "preprocess takes no map, and no Vector or timestamp in an array or struct. "
                "Convert it."
            )
        dtype = spark_types.dtype_of(spark_types.innermost(data_type)) or "object"
        return Column(
            name=field.name,
            key=key,
            kind="free",
            dtype="int64" if isinstance(data_type, types.TimestampType) else dtype,
            depth=spark_types.depth(data_type),
            free_type=arrow_type,
            nullable=nullable,
        )

    def describe(self, columns: Iterable[Column]) -> list[dict[str, Any]]:
        """Give these columns' fields as Spark writes them in JSON, without their metadata."""
        wanted = {column.name for column in columns}
        fields = (field for field in self.fields if field.name in wanted)
        return [types.StructField(field.name, field.dataType).jsonValue() for field in fields]

    def type_of(self, name: str, param: str) -> types.DataType:
        return self.field(name, param).dataType

    def check_free(self, names: Iterable[str], where: str = _OUTPUT_PARAMS) -> None:
        """Refuse names for new columns that exist already, or that repeat."""
        taken = set(self._by_name)
        for name in names:
            if self.fold(name) in taken:
                raise DataError(
                    f"Output column {name!r} already exists. Drop it, or choose another name in "
                    f"{where}."
                )
            taken.add(self.fold(name))

    def _matches(self, name: str) -> list[types.StructField]:
        found = self._by_name.get(self.fold(name), [])
        if not found and name.startswith("`") and name.endswith("`"):
            found = self._by_name.get(self.fold(name[1:-1].replace("``", "`")), [])
        return found
