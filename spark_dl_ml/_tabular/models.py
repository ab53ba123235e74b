"""The Models of the tabular stages."""

from typing import TYPE_CHECKING

import pandas as pd
from pyspark.sql import DataFrame

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._params.tabular import PredictedLabelParams, TableLabelParams
from spark_dl_ml._tabular.importances import by_permutation
from spark_dl_ml._torch.stages import TorchModel
from spark_dl_ml._train import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class TabularModel(TorchModel, TableLabelParams):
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
        if not self._heads:
            raise ConfigError(f"{type(self).__name__} has no network. Fit an estimator for one.")
        return by_permutation(self, dataset, weightCol, repeats, maxRows, seed)

    def plotImportances(
        self, data: DataFrame | pd.DataFrame, top: int = 20, ax: "Axes | None" = None
    ) -> "Axes":
        """Plot the `top` columns, of rows to measure on or of what `featureImportances` gave."""
        importances = data if isinstance(data, pd.DataFrame) else self.featureImportances(data)
        return plots.plot_importances(importances[:top], ax)


class TabularClassifierModel(TabularModel, PredictedLabelParams):
    """What `TabularClassifier.fit` returns: a `TorchModel` that also adds `predictedLabel`.

    >>> model.transform(new).select("predictedLabel", "probability")
    >>> model.featureImportances(test)
    """


class TabularRegressorModel(TabularModel):
    """What `TabularRegressor.fit` returns: a `TorchModel` that takes the raw columns.

    >>> model.transform(new).select("prediction")
    >>> model.featureImportances(test)
    """
