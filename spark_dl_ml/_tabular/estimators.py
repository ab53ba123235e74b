"""`TabularClassifier` and `TabularRegressor`, which translate their Params for a `TableTrainer`."""

from typing import ClassVar, Generic, TypeVar

from pyspark.sql import types
from typing_extensions import Self, Unpack

from spark_dl_ml._encoding.encode_table import EncodeTable
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._fit.fit import Fit
from spark_dl_ml._ml.estimator import BaseEstimator
from spark_dl_ml._params.tabular import (
    ClassifierKeywords,
    ClassifierParams,
    TabularKeywords,
    TabularParams,
)
from spark_dl_ml._sources.source import Source
from spark_dl_ml._tabular.models import TabularClassifierModel, TabularModel, TabularRegressorModel
from spark_dl_ml._tabular.trainer import VALIDATION_FRACTION, TableTrainer

T = TypeVar("T", bound=TabularModel)


class TabularEstimator(BaseEstimator[T], TabularParams, Generic[T]):
    _framework = "torch"
    _other_arguments = ()
    _task: ClassVar[str]

    def _fit_params(self, source: Source) -> TableTrainer:
        # These import torch, which naming a stage must not.
        from spark_dl_ml._tabular.step import train_step
        from spark_dl_ml.models import TabularEnsemble

        if not self.getLabelCol():
            raise ConfigError(f"labelCol is '', but {type(self).__name__} needs a label.")
        trainer = TableTrainer(
            model=TabularEnsemble,
            trainStep=train_step,
            preprocess=EncodeTable(self.getCategoricalCols()),
            optimizer="adamw",
            optimizerParams={"betas": [0.9, 0.95], "weight_decay": 0.02},
            learningRateFactors={"embed_*": 4},
            lrScheduler="linear",
            warmup=0.1,
        )
        values = {param.name: value for param, value in self.extractParamMap().items()}
        if "threshold" in values and not self.isSet("threshold"):
            del values["threshold"]  # Once set, even its default would clash with thresholds.
        trainer._set(task=self._task, **{n: v for n, v in values.items() if trainer.hasParam(n)})
        trainer.setHandleInvalid("keep")  # A fit drops the rows without a label or a weight.
        if not self.getValidationIndicatorCol() and not self.getValidationFraction():
            trainer.setValidationFraction(VALIDATION_FRACTION)
        trainer._excluded_columns = self.getExcludeCols()
        trainer._indexes_classes = self._task == "classification"
        return trainer._resetUid(self.uid)

    def _make_model(self, fit: Fit) -> T:
        return super()._make_model(fit)._set(handleInvalid=self.getHandleInvalid())


class TabularClassifier(TabularEstimator[TabularClassifierModel], ClassifierParams):
    """Learns to predict a class from a raw table, with its strings, nulls and dates.

    It needs no other stage and no tuning. `explainParams()` lists the Params.

    >>> model = TabularClassifier(labelCol="churned").fit(customers)
    >>> model.transform(new).select("predictedLabel", "probability")
    """

    _model_class = TabularClassifierModel
    _task = "classification"

    def __init__(self, **params: Unpack[ClassifierKeywords]) -> None:
        super().__init__()
        self._set(**params)

    def setParams(self, **params: Unpack[ClassifierKeywords]) -> Self:
        """Set several Params by name."""
        return self._set(**params)


class TabularRegressor(TabularEstimator[TabularRegressorModel]):
    """Learns to predict a number from a raw table, with its strings, nulls and dates.

    It needs no other stage and no tuning. `explainParams()` lists the Params.

    >>> TabularRegressor(labelCol="price").fit(sales).transform(new).select("prediction")
    """

    _model_class = TabularRegressorModel
    _task = "regression"

    def __init__(self, **params: Unpack[TabularKeywords]) -> None:
        super().__init__()
        self._set(**params)

    def setParams(self, **params: Unpack[TabularKeywords]) -> Self:
        """Set several Params by name."""
        return self._set(**params)

    def _fit_params(self, source: Source) -> TableTrainer:
        label = self.getLabelCol()
        if label and source.schema.type_of(label, "labelCol") == types.StringType():
            raise DataError(
                f"labelCol names column {label!r}, which holds strings. Cast it to double, or for "
                "classes use TabularClassifier."
            )
        return super()._fit_params(source)
