"""The tabular Models, which score a raw table and explain their predictions."""

from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, Row, functions, types
from typing_extensions import Self

from spark_dl_ml._data.encode_table import spans
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml import plots
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam, HasParams
from spark_dl_ml._ml.params.groups import OutputParams
from spark_dl_ml._network.heads import Head, Role, typed_heads
from spark_dl_ml._predict.predictor import ScoringPlan
from spark_dl_ml._tasks.importances import by_permutation
from spark_dl_ml._tasks.quantiles import QuantileParams
from spark_dl_ml._torch.model import TorchModel

__all__ = ["TabularClassifierModel", "TabularRegressorModel"]

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BASE = "(base)"


class TableLabelParams(stubs.TableLabelParams, HasParams):
    """TabularClassifier, TabularRegressor and their Models"""

    labelCol = AutoParam(
        "What to predict. Classes are strings, booleans or whole numbers.", to.text, "label"
    )
    contributionsCol = AutoParam(
        "A map from each column to its share of the row's prediction, or of the predicted class's "
        "rawPrediction. With the base value under '(base)', the shares add up to it.",
        to.text,
    )


class PredictedLabelParams(stubs.PredictedLabelParams, HasParams):
    """TabularClassifier and its Model"""

    predictedLabelCol = OutputParams.predictedLabelCol.with_default("predictedLabel")


class TabularModel(TorchModel, TableLabelParams):
    """Scores a raw table, and measures which of its columns matter: overall, and to a row."""

    def featureImportances(
        self,
        dataset: DataFrame,
        *,
        weightCol: str | None = None,
        repeats: int = 3,
        maxRows: int = 100_000,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Measure on the cluster how much the error grows when a column's values are shuffled.

        The result has `feature`, `importance` and its `std` over the `repeats`, most important
        first. The error is log loss or RMSE, on at most `maxRows` random rows that have a label.
        """
        self._check_fitted()
        return by_permutation(self, self._without_void(dataset), weightCol, repeats, maxRows, seed)

    def plotImportances(
        self, data: DataFrame | pd.DataFrame, top: int = 20, ax: "Axes | None" = None
    ) -> "Axes":
        """Plot the `top` columns, of rows to measure on or of what `featureImportances` gave."""
        importances = data if isinstance(data, pd.DataFrame) else self.featureImportances(data)
        return plots.plot_importances(importances[:top], ax)

    def plotContributions(self, row: Any, top: int = 20, ax: "Axes | None" = None) -> "Axes":
        """Plot the `top` contributions to one row: a Row, a dict, or a frame of one row."""
        row = row.limit(2).toPandas() if isinstance(row, DataFrame) else row
        row = row.asDict() if isinstance(row, Row) else row
        frame = row if isinstance(row, pd.DataFrame) else pd.DataFrame([dict(row)])
        if len(frame) != 1:
            raise DataError("plotContributions draws one row. Pass just one.")
        strict = self.copy()._set(contributionsCol=_BASE, handleInvalid="error", errorCol=None)
        (shares,) = strict.predict(frame)[_BASE]
        base = shares.pop(_BASE)
        return plots.plot_contributions(pd.Series(shares), base, top, ax)

    def _check_fitted(self) -> None:
        if not self._heads:
            raise ConfigError(f"{type(self).__name__} has no network. Fit an estimator for one.")

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return TorchModel._transform(self._with_step(), self._without_void(dataset))

    def _without_void(self, dataset: DataFrame) -> DataFrame:
        """Give each feature of type void, as `lit(None)` makes, the type that it had in the fit."""
        schema = Schema.of(dataset)
        fitted = {schema.fold(each["name"]): each for each in self._fields}
        for field in schema.fields:
            if field.dataType == types.NullType() and schema.fold(field.name) in fitted:
                data_type = types.StructField.fromJson(fitted[schema.fold(field.name)]).dataType
                dataset = dataset.withColumn(field.name, functions.lit(None).cast(data_type))
        return dataset

    def _plan(self, schema: Schema) -> ScoringPlan:
        return TorchModel._plan(self._with_step(), schema)

    def _predict_row(self, value: Any, role: Role) -> Any:
        others = dict.fromkeys(filter(self.hasParam, ("contributionsCol", "quantilesCol")))
        return TorchModel._predict_row(self.copy()._set(**others), value, role)

    def _with_step(self) -> Self:
        """Return a copy with a step that adds contributions and quantiles, if either is wanted."""
        contributions = self.getContributionsCol()
        quantiles = isinstance(self, QuantileParams) and self.getQuantilesCol()
        if not (contributions or quantiles):
            return self
        self._check_fitted()
        if self.isSet(self.predictStep) or self.getOutputLayer() or self.getPrecision() == "int8":
            raise ConfigError(
                "contributionsCol and quantilesCol cannot be combined with predictStep, "
                "outputLayer or precision 'int8'. Unset one."
            )
        from spark_dl_ml.models import TabularOutputs  # It imports torch, as no stage may.

        heads, keys, probabilities = list(self._heads), list[str](), list[float]()
        if contributions:
            heads += typed_heads([(contributions, pa.map_(pa.string(), pa.float64()))])
            keys = [each["name"] for each in self.getPreprocess().columns] + [_BASE]
            if keys.count(_BASE) > 1:
                raise DataError(f"contributionsCol needs the key {_BASE!r}. Rename that column.")
        if quantiles and isinstance(self, QuantileParams):
            heads += [
                Head(key=quantiles, shape=(), data_type=pa.list_(pa.float64()), is_layer=True)
            ]
            probabilities = self._learned_probabilities(self.getModel())
        step = TabularOutputs(
            keys=keys,
            owners=self._owners(),
            thresholds=self._thresholds_by_class(),
            probabilities=probabilities,
        )
        scorer = self.copy().setPredictStep(step)
        scorer._step_heads = heads
        return scorer

    def _owners(self) -> list[list[int]]:
        """List the column's index for each of the network's numbers, categories and texts."""
        numbers, categories, texts = owners = [list[int]() for _ in range(3)]
        for column, (result, span) in enumerate(spans(self.getPreprocess())):
            owners[result] += [column] * (span.stop - span.start if result == 0 else 1)
        return [numbers or [0], categories or [0], texts]  # An input is never empty.

    def _thresholds_by_class(self) -> list[float]:
        if self._heads[0].uses_threshold and not self.getThresholds():
            return [1 - self.getThreshold(), self.getThreshold()]
        self._heads[0].check_thresholds(thresholds := self.getThresholds() or [])
        return thresholds if self._heads[0].classes else []


class TabularClassifierModel(stubs.TabularClassifierModel, PredictedLabelParams, TabularModel):
    """What `TabularClassifier.fit` returns: a `TorchModel` that also adds `predictedLabel`.

    >>> model.transform(new).select("predictedLabel", "probability")
    >>> model.featureImportances(test)
    """


class TabularRegressorModel(stubs.TabularRegressorModel, QuantileParams, TabularModel):
    """What `TabularRegressor.fit` returns: a `TorchModel` that takes the raw columns.

    >>> model.transform(new).select("prediction")
    >>> model.featureImportances(test)
    """
