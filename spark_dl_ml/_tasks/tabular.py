"""The tabular estimators and Models, which take a table as it is."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, Row, functions, types
from typing_extensions import Self

from spark_dl_ml._data.encode_table import spans
from spark_dl_ml._errors import ConfigError, DataError
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._log import log
from spark_dl_ml._ml import plots
from spark_dl_ml._ml.fit.fit import Fit
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam, HasParams
from spark_dl_ml._ml.params.groups import (
    EpochParams,
    LabelParams,
    OutputParams,
    RecoveryParams,
    RunParams,
    StepParams,
)
from spark_dl_ml._network.heads import Head, Role, typed_heads
from spark_dl_ml._predict.predictor import ScoringPlan
from spark_dl_ml._tasks.base import TaskEstimator
from spark_dl_ml._tasks.importances import by_permutation
from spark_dl_ml._tasks.quantiles import QuantileParams
from spark_dl_ml._torch.model import TorchModel
from spark_dl_ml._torch.stages import TorchEstimator
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml.preprocess import EncodeTable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "TabularClassifier",
    "TabularClassifierModel",
    "TabularRegressor",
    "TabularRegressorModel",
]

_BASE = "(base)"
_VALIDATION_FRACTION = 0.1
_EPOCHS = 40
_EMBEDDING_RATE = 4
_STEPS_PER_PASS = 64
# Where 40 passes would be more rows than this, there are fewer, but no fewer than _LEAST_PASSES.
_ROWS_TO_SEE = 600_000
_LEAST_PASSES = 2
_LEAST_EPOCHS = 10
_VALIDATION_ROWS = 20_000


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


class TabularParams(stubs.TabularParams, TableLabelParams, RecoveryParams):
    """TabularClassifier and TabularRegressor"""

    featuresCols = AutoParam(
        "If unset, every usable column but the label, weight and validation columns and "
        "excludeCols.",
        to.list_of(to.text),
    )
    excludeCols = AutoParam("Columns that are no features.", to.list_of(to.text, empty=True), [])
    categoricalCols = AutoParam(
        "Columns of numbers, or of strings that look like them, which are ids or codes.",
        to.list_of(to.text, empty=True),
        [],
    )
    textCols = AutoParam(
        "Columns of strings whose words are read. If unset, those that hold sentences.",
        to.list_of(to.text, empty=True),
    )
    modelParams = AutoParam(
        "The network's hidden=(32, 32), members=8 and embeddingSize=8.", to.keywords, {}
    )
    epochs = AutoParam(
        "The most passes over the training rows. It follows their number if unset.", to.whole(1)
    )
    batchSize = AutoParam(
        "Rows per step, over all workers. It follows the number of rows if unset.", to.whole(1)
    )
    learningRate = AutoParam("The rate at the schedule's peak.", to.number(0), 0.015)
    validationFraction = AutoParam(
        "The chance that a row is held out. A tenth, unless validationIndicatorCol is set.",
        to.number(0, 1),
    )
    earlyStoppingPatience = LabelParams.earlyStoppingPatience.with_default(12)
    handleInvalid = AutoParam(
        "What the Model does with a row in which a number or time cannot be read: 'error' stops, "
        "'skip' drops the row, and 'keep' gives it null outputs. A null feature is valid.",
        to.one_of("error", "skip", "keep"),
        "error",
    )
    weightCol = LabelParams.weightCol
    validationIndicatorCol = LabelParams.validationIndicatorCol
    metrics = StepParams.metrics
    seed = EpochParams.seed
    device = RunParams.device
    predictionCol = OutputParams.predictionCol
    errorCol = OutputParams.errorCol


class ClassifierParams(PredictedLabelParams):
    """TabularClassifier only"""

    classWeight = LabelParams.classWeight
    probabilityCol = OutputParams.probabilityCol
    rawPredictionCol = OutputParams.rawPredictionCol
    threshold = OutputParams.threshold
    thresholds = OutputParams.thresholds
    labelIndexCol = OutputParams.labelIndexCol


class _TableTrainer(TorchEstimator):
    """Sizes the fit to the table, once its rows are counted."""

    _hides_categories = True

    def _sized_for(self, config: TrainConfig, rows: int) -> TrainConfig:
        if not self.isSet(self.batchSize):
            config = replace(config, batch_size=batch_size(rows, config.workers))
        if not self.isSet(self.epochs):
            epochs, steps = epochs_and_steps(rows, config.batch_size)
            config = replace(config, epochs=epochs, epoch_steps=steps)
        sizes = config.epochs, config.steps_per_epoch(rows), config.batch_size
        log.info("At most %d epochs of %d steps, of %d rows each (epochs, batchSize)", *sizes)
        # Of a large table's held-out rows, each epoch needs only some.
        wanted = max(_VALIDATION_ROWS, rows // 100)
        is_random = not self.getValidationIndicatorCol()
        return replace(
            config, validation_steps=-(-wanted // config.batch_size) if is_random else None
        )


def batch_size(rows: int, workers: int) -> int:
    """Choose a power of two that gives a small table enough steps, and a large one not too many."""
    size = max(32, min(rows / _STEPS_PER_PASS, 256), min(math.sqrt(rows) / 2, 4096))
    return max(2 ** round(math.log2(size)), workers)


def epochs_and_steps(rows: int, batch: int) -> tuple[int, int | None]:
    """Choose the epochs, and their steps if one is less than a pass over the rows."""
    passes = min(_EPOCHS, max(_LEAST_PASSES, round(_ROWS_TO_SEE / rows)))
    if passes >= _LEAST_EPOCHS:
        return passes, None
    return _LEAST_EPOCHS, -(-passes * -(-rows // batch) // _LEAST_EPOCHS)


T = TypeVar("T", bound=TabularModel)


class TabularEstimator(TaskEstimator[T], TabularParams, Generic[T]):
    """Trains a `TabularEnsemble` on the columns as `EncodeTable` encodes them."""

    _trainer_class = _TableTrainer
    _task: ClassVar[str]

    def _set_up(self, trainer: _TableTrainer, schema: Schema) -> None:
        # This imports torch, which naming a stage must not.
        from spark_dl_ml.models._table import TabularEnsemble, train_step

        if not self.getLabelCol():
            raise ConfigError(f"labelCol is '', but {type(self).__name__} needs a label.")
        trainer.setParams(
            model=TabularEnsemble,
            trainStep=train_step,
            preprocess=EncodeTable(self.getCategoricalCols()),
            optimizer="adamw",
            optimizerParams={"betas": [0.9, 0.95], "weight_decay": 0.02},
            learningRateFactors={"embed_*": _EMBEDDING_RATE},
            lrScheduler="linear",
            warmup=0.1,
            handleInvalid="keep",  # A fit drops the rows without a label or a weight.
        )
        trainer._set(task=self._task)
        if not self.getValidationIndicatorCol() and not self.getValidationFraction():
            trainer.setValidationFraction(_VALIDATION_FRACTION)
        trainer._excluded_columns = self.getExcludeCols()
        trainer._indexes_classes = self._task == "classification"
        trainer._text_columns = self.getTextCols()
        for name in self.getTextCols() or ():
            self._check_text_column(name, schema)

    def _check_text_column(self, name: str, schema: Schema) -> None:
        if (kind := schema.type_of(name, "textCols")) != types.StringType():
            raise DataError(f"textCols names {name!r}, of type {kind.simpleString()}. Cast it.")
        others = [*self.getCategoricalCols(), *self.getExcludeCols(), self.getLabelCol()]
        features = set(map(schema.fold, self.getFeaturesCols() or [name]))
        if schema.fold(name) not in features - set(map(schema.fold, others)):
            raise ConfigError(f"textCols has {name!r}, which is a category, or is no feature.")

    def _make_model(self, fit: Fit) -> T:
        model = super()._make_model(fit)
        own = ("handleInvalid", "contributionsCol", "quantilesCol", "quantileProbabilities")
        return model._set(**{name: self.getOrDefault(name) for name in own if self.hasParam(name)})


class TabularClassifier(
    stubs.TabularClassifier, TabularEstimator[TabularClassifierModel], ClassifierParams
):
    """Learns to predict a class from a raw table, with its strings, nulls and dates.

    It needs no other stage and no tuning. `explainParams()` lists the Params.

    >>> model = TabularClassifier(labelCol="churned").fit(customers)
    >>> model.transform(new).select("predictedLabel", "probability")
    """

    _model_class = TabularClassifierModel
    _task = "classification"


class TabularRegressor(
    stubs.TabularRegressor, TabularEstimator[TabularRegressorModel], QuantileParams
):
    """Learns to predict a number from a raw table, with its strings, nulls and dates.

    It needs no other stage and no tuning. `explainParams()` lists the Params.

    >>> TabularRegressor(labelCol="price").fit(sales).transform(new).select("prediction")
    """

    _model_class = TabularRegressorModel
    _task = "regression"

    def _set_up(self, trainer: _TableTrainer, schema: Schema) -> None:
        label = self.getLabelCol()
        if label and schema.type_of(label, "labelCol") == types.StringType():
            raise DataError(
                f"labelCol names column {label!r}, which holds strings. Cast it to double, or for "
                "classes use TabularClassifier."
            )
        super()._set_up(trainer, schema)
        if self.getQuantilesCol() or self.isSet(self.quantileProbabilities):
            from spark_dl_ml.models._table import TabularRanges, ranges_train_step

            sizes = self.getModelParams() | {"probabilities": self.getQuantileProbabilities()}
            trainer.setParams(model=TabularRanges, modelParams=sizes, trainStep=ranges_train_step)
            trainer.setLearningRateFactors({"*.embed_*": _EMBEDDING_RATE})
