"""The Model that each framework's extends: all the ways to score with a network."""

from collections.abc import Mapping
from itertools import chain
from math import prod
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from pyspark.ml import Model
from pyspark.ml.linalg import DenseVector
from pyspark.sql import DataFrame, Row, types
from typing_extensions import Unpack

from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames import raw_table
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml import plots
from spark_dl_ml._ml.model_state import ModelState
from spark_dl_ml._ml.network_spec import classes_of, network_spec
from spark_dl_ml._ml.outputs import plan_scoring
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.transform import transform
from spark_dl_ml._network.heads import Role
from spark_dl_ml._predict.frames import score_frame
from spark_dl_ml._predict.predictor import ScoringPlan, open_predictor

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class NetworkModel(stubs.NetworkModel, Model, ModelState):
    """Scores with a network, in Spark or in this process, and hands it on to MLflow or ONNX."""

    def __init__(self, *, model: Any = None, **params: Unpack[stubs.NetworkModelKeywords]) -> None:
        super().__init__()
        self._set(**params)
        if model is not None:
            self._take(model)

    @property
    def labels(self) -> list[Any]:
        """A classifier's classes, in the order of `probability`."""
        return classes_of(self)

    @property
    def numClasses(self) -> int:
        """The number of `labels`, or -1 if they are unknown."""
        return len(self.labels) or -1

    @property
    def numFeatures(self) -> int:
        """The values in a row, or with `preprocess` the feature columns. -1 if that is unknown."""
        if self.getPreprocess() is not None:
            return sum(map(len, self._feature_names()))
        shapes: list[Any] = self.getInputShapes() or [None]
        return -1 if None in shapes else sum(prod(each) for each in shapes)

    def predict(self, frame: Any) -> Any:
        """Score a pandas DataFrame in this process, and return the output columns.

        Vectors come back as lists. An invalid row that `transform` would skip has nulls. For one
        row, as a Vector, a Row or a dict, it returns the prediction itself, as MLlib's models do.
        """
        if not isinstance(frame, pd.DataFrame):
            return self._predict_row(frame, "prediction")
        scoring = self._plan(Schema.of_pandas(frame, self._feature_names(), self._fields))
        frame = raw_table.with_session_zone(frame, scoring.columns)
        with open_predictor(scoring, None, turn=0) as predict:
            return score_frame(scoring, predict, frame)

    def predictRaw(self, value: Any) -> DenseVector:
        """Return `rawPrediction` for one row: a Vector, a Row or a dict."""
        return self._predict_row(value, "rawPrediction")

    def predictProbability(self, value: Any) -> DenseVector:
        """Return `probability` for one row: a Vector, a Row or a dict."""
        return self._predict_row(value, "probability")

    def plotHistory(self, metric: str = "loss", ax: "Axes | None" = None) -> "Axes":
        """Plot an entry of `history` and its `val_` twin by epoch, with matplotlib."""
        return plots.plot_history(self.history, metric, ax)

    def logModel(self, name: str, dataset: DataFrame | None = None, **options: Any) -> Any:
        """Log an MLflow pyfunc model that needs neither Spark nor Java, and return its `ModelInfo`.

        It takes the feature columns as they were in `fit`, or as they are in `dataset`, with arrays
        for Vectors. `options`, such as `registered_model_name`, go to `mlflow.pyfunc.log_model`.
        """
        require("mlflow", "logModel")
        from spark_dl_ml._ml.log_model import log_model

        if dataset is None and not self._fields:
            raise ConfigError(
                "This network was not fitted here, so its columns' types are unknown. Pass a "
                "DataFrame that it can score: logModel(name, dataset)."
            )
        if dataset is None:
            schema = Schema(types.StructType.fromJson({"fields": self._fields}), None)
        else:
            schema = Schema.of(dataset)
        return log_model(name, self._plan(schema), self._logged, options)

    def exportOnnx(self, path: str | PathLike[str], dataset: DataFrame | None = None) -> None:
        """Write the network, without `preprocess`, as an ONNX file on the driver.

        A network that was not fitted here needs a `dataset` that it can score, to show its inputs.
        """
        from spark_dl_ml._ml.exporting import export_onnx  # Scoring needs none of its imports.

        export_onnx(self, Path(path), dataset)

    def _predict_row(self, value: Any, role: Role) -> Any:
        names = list(chain(*self._feature_names()))
        if isinstance(value, Row | Mapping):
            row = value.asDict(recursive=True) if isinstance(value, Row) else value
        elif hasattr(value, "columns") or isinstance(value, pd.Series):
            raise DataError(
                "One row is a Vector, a Row or a dict. For a pandas DataFrame call predict, and "
                "for one of Spark's call transform."
            )
        elif len(names) == 1:
            row = {names[0]: value}
        else:
            raise DataError(f"The model takes the columns {names}. Pass them as a dict or a Row.")
        roles = ("prediction", "probability", "rawPrediction", "predictedLabel")
        only = {f"{each}Col": "" for each in roles}
        model = self.copy()._set(**only | {f"{role}Col": role}, errorCol=None)
        frame = pd.DataFrame({name: [cell] for name, cell in row.items()})
        scored = model.predict(frame)
        if scored.columns.empty:
            raise ConfigError(f"This model has no {role}. Set task, if its output is classes.")
        (cells,) = scored.to_dict("records")
        if role != "prediction":
            cells = {name: each and DenseVector(each) for name, each in cells.items()}
        return Row(**cells) if len(cells) > 1 else cells.popitem()[1]

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return transform([self], self, dataset)

    def _plan(self, schema: Schema) -> ScoringPlan:
        return plan_scoring([network_spec(self, schema, self.getHandleInvalid())], self)
