"""Scores a pandas DataFrame in this process, for `predict` and for MLflow's pyfunc."""

import threading
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_dl_ml._data.arrays import is_list, to_python, with_leaves
from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.encode_table import from_cells
from spark_dl_ml._errors import DataError
from spark_dl_ml._network.features import Features
from spark_dl_ml._predict.predictor import Predictor, ScoringPlan

_LOCK = threading.Lock()  # A server calls from several threads, and models share loaded networks.


def score_frame(scoring: ScoringPlan, predict: Predictor, data: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each row. Where `transform` would skip an invalid one, it has nulls."""
    if missing := sorted({column.name for column in scoring.columns} - set(data.columns)):
        raise DataError(f"The input lacks the columns {missing}. Send them, if only as nulls.")
    if data.empty:
        return pd.DataFrame(columns=[each.name for each in scoring.outputs], index=data.index)
    arrays = {
        column.key: _to_arrow(data[column.name], column, encoding)
        for spec in scoring.networks
        for column, encoding in zip_longest(spec.features.columns, _encodings(spec.features))
    }
    for column in (each for each in scoring.columns if each.kind == "vector"):
        arrays[column.indices_key] = pa.repeat(pa.scalar([], pa.list_(pa.int32())), len(data))
        arrays[column.size_key] = pa.nulls(len(data), pa.int32())
    with _LOCK:
        parts = list(predict([pa.RecordBatch.from_pydict(arrays)]))
    valid, *outputs = map(pa.concat_arrays, zip(*parts, strict=True))
    places = pa.array(np.arange(len(data)), mask=~valid.to_numpy(zero_copy_only=False))
    cells = {
        output.name: _to_cells(values if output.role == "error" else values.take(places))
        for output, values in zip(scoring.outputs, outputs, strict=True)
    }
    return pd.DataFrame(cells, index=data.index)


def plain_cells(cells: pd.Series) -> pd.Series:
    """Turn Vectors and arrays into what Arrow takes: one axis, and one type of float."""

    def plain(cell: Any) -> Any:
        if hasattr(cell, "toArray"):
            return cell.toArray()
        if not isinstance(cell, np.ndarray):
            return cell
        if cell.ndim > 1:
            return cell.tolist()
        return cell.astype(np.float64) if cell.dtype.kind == "f" else cell

    return cells.map(plain) if cells.dtype == object else cells


def column_type(column: Column) -> pa.DataType:
    if column.free_type is not None:
        return column.free_type
    data_type = pa.type_for_alias(column.dtype)
    for _ in range(1 if column.kind == "vector" else column.depth):
        data_type = pa.list_(data_type)
    return data_type


def _encodings(features: Features) -> list[Any]:
    preprocess = features.preprocess
    return preprocess.load()._encodings if preprocess and preprocess.encodes_table else []


def _to_arrow(cells: pd.Series, column: Column, encoding: Any) -> pa.Array:
    if cells.isna().all():
        return pa.nulls(len(cells), column_type(column))
    if encoding:
        return from_cells(plain_cells(cells), column_type(column), encoding)
    cells = plain_cells(cells) if column.depth or column.kind == "vector" else cells
    # A struct's fields may come in any order. All else is cast when it is cleaned.
    is_struct = column.free_type is not None and "struct" in str(column.free_type)
    array = pa.array(cells, column.free_type if is_struct else None)
    _check_whole(array, column)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _check_whole(array: pa.Array, column: Column) -> None:
    """Refuse what the column's type in `fit` cannot hold, as the cast would cut it off."""
    wanted = _leaf(column_type(column))
    if pa.types.is_integer(wanted) and pa.types.is_primitive(_leaf(array.type)):
        try:
            array.cast(with_leaves(array.type, lambda _: wanted))
        except pa.ArrowInvalid as error:
            raise DataError(f"Column {column.name!r} takes whole numbers. {error}.") from None


def _leaf(data_type: pa.DataType) -> pa.DataType:
    return _leaf(data_type.value_type) if is_list(data_type) else data_type


def _to_cells(values: pa.Array) -> Any:
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy(zero_copy_only=False)
        # JSON has no NaN, and pandas keeps a None only among objects.
        return np.where(np.isnan(numbers), None, numbers) if np.isnan(numbers).any() else numbers
    if pa.types.is_primitive(values.type) and not values.null_count:
        return values.to_numpy(zero_copy_only=False)
    return np.fromiter(to_python(values), object, len(values))
