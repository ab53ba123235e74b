"""The pyfunc model, which scores a pandas DataFrame without Spark."""

import os
from contextlib import ExitStack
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

    def predict(self, data: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        return score_frame(self._scoring, self._predict, data)
