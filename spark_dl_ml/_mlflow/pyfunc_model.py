"""The pyfunc model, which scores a pandas DataFrame without Spark."""

import os
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_dl_ml._data.columns import Column
from spark_dl_ml._errors import DataError
from spark_dl_ml._mlflow import pyfunc_format
from spark_dl_ml._predict.predictor import open_predictor


class PyfuncModel:
    def __init__(self, folder: str) -> None:
        self._scoring, self._open = pyfunc_format.read(Path(folder)), ExitStack()
        self._predict = self._open.enter_context(open_predictor(self._scoring, None, os.getpid()))
        self._lock = threading.Lock()  # A server calls from several threads.

    def predict(self, data: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Return a row for each row. Where `transform` would skip an invalid one, it has nulls."""
        if missing := sorted({column.name for column in self._scoring.columns} - set(data.columns)):
            raise DataError(f"The input lacks the columns {missing}. Send them, if only as nulls.")
        arrays = {c.key: _to_arrow(data[c.name], c) for c in self._scoring.columns}
        with self._lock:
            parts = list(self._predict(pa.RecordBatch.from_pydict(arrays)))
        valid, *outputs = map(pa.concat_arrays, zip(*parts, strict=True))
        places = pa.array(np.arange(len(data)), mask=~valid.to_numpy(zero_copy_only=False))
        cells = {
            output.name: _to_cells(values.take(places))
            for output, values in zip(self._scoring.outputs, outputs, strict=True)
        }
        return pd.DataFrame(cells, index=data.index)


def column_type(column: Column) -> pa.DataType:
    if column.free_type is not None:
        return column.free_type
    data_type = pa.type_for_alias(column.dtype)
    for _ in range(1 if column.kind == "vector" else column.depth):
        data_type = pa.list_(data_type)
    return data_type


def _to_arrow(cells: pd.Series, column: Column) -> pa.Array:
    if cells.isna().all():
        return pa.nulls(len(cells), column_type(column))
    if column.depth > 1:  # Arrow takes no array with several axes.
        cells = cells.map(lambda cell: cell.tolist() if isinstance(cell, np.ndarray) else cell)
    # A struct's fields may come in any order. All else is cast when it is cleaned.
    is_struct = column.free_type is not None and "struct" in str(column.free_type)
    array = pa.array(cells, column.free_type if is_struct else None)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _to_cells(values: pa.Array) -> Any:
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy(zero_copy_only=False)
        # JSON has no NaN, and pandas keeps a None only among objects.
        return np.where(np.isnan(numbers), None, numbers) if np.isnan(numbers).any() else numbers
    return pd.array(values.to_pandas().map(np.ndarray.tolist, na_action="ignore"), dtype=object)
