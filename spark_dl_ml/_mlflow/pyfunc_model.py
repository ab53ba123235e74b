"""The pyfunc model, which scores a pandas DataFrame without Spark."""

import os
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from spark_dl_ml._mlflow import pyfunc_format
from spark_dl_ml._predict.frames import score_frame
from spark_dl_ml._predict.predictor import open_predictor


class PyfuncModel:
    def __init__(self, folder: str) -> None:
        self._scoring, self._open = pyfunc_format.read(Path(folder)), ExitStack()
        self._predict = self._open.enter_context(open_predictor(self._scoring, None, os.getpid()))
        if self._scoring.columns[0].encoded_as:
            _read_csv_as_strings()

    def predict(self, data: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        return score_frame(self._scoring, self._predict, data)


@cache
def _read_csv_as_strings() -> None:
    """Give MLflow's server a pandas type for `AnyType`, without which it refuses `text/csv`.

    No other signature lets in a raw table's cells both as strings and as numbers.
    """
    from mlflow.types.schema import AnyType, Schema

    usual = Schema.pandas_types

    def pandas_types(schema: Schema) -> list[Any]:
        is_raw = all(isinstance(each, AnyType) for each in schema.input_types())
        return [object] * len(schema.inputs) if is_raw else usual(schema)

    Schema.pandas_types = pandas_types  # type: ignore[method-assign, assignment]
