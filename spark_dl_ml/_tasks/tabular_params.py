"""The Params of the tabular stages. Those that mean what they do elsewhere are borrowed."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params.auto_param import AutoParam, HasParams, accessors
from spark_dl_ml._ml.params.cluster import RecoveryParams
from spark_dl_ml._ml.params.groups import (
    EpochParams,
    LabelParams,
    OutputParams,
    RunParams,
    StepParams,
)
from spark_dl_ml._ml.params.keywords import ClusterKeywords


class TableLabelParams(HasParams):
    """TabularClassifier, TabularRegressor and their Models"""

    labelCol = AutoParam(
        "What to predict. Classes are strings, booleans or whole numbers.", to.text, "label"
    )
    getLabelCol, setLabelCol = accessors(labelCol)


class PredictedLabelParams(HasParams):
    """TabularClassifier and its Model"""

    predictedLabelCol = AutoParam(
        "The predicted class as the label had it. An empty string leaves it out.",
        to.text,
        "predictedLabel",
    )
    getPredictedLabelCol, setPredictedLabelCol = accessors(predictedLabelCol)


class TableParams(HasParams):
    """TabularClassifier and TabularRegressor"""

    featuresCols = AutoParam(
        "If unset, every usable column but the label, weight and validation columns and "
        "excludeCols.",
        to.list_of(to.text),
    )
    getFeaturesCols, setFeaturesCols = accessors(featuresCols)

    excludeCols = AutoParam("Columns that are no features.", to.list_of(to.text, empty=True), [])
    getExcludeCols, setExcludeCols = accessors(excludeCols)

    categoricalCols = AutoParam(
        "Columns of numbers, or of strings that look like them, which are ids or codes.",
        to.list_of(to.text, empty=True),
        [],
    )
    getCategoricalCols, setCategoricalCols = accessors(categoricalCols)

    modelParams = AutoParam(
        "The network's hidden=(32, 32), members=8 and embeddingSize=8.", to.keywords, {}
    )
    getModelParams, setModelParams = accessors(modelParams)

    epochs = AutoParam(
        "The most passes over the training rows. It follows their number if unset.", to.whole(1)
    )
    getEpochs, setEpochs = accessors(epochs)

    batchSize = AutoParam(
        "Rows per step, over all workers. It follows the number of rows if unset.", to.whole(1)
    )
    getBatchSize, setBatchSize = accessors(batchSize)

    learningRate = AutoParam("The rate at the schedule's peak.", to.number(0), 0.015)
    getLearningRate, setLearningRate = accessors(learningRate)

    validationFraction = AutoParam(
        "The chance that a row is held out. A tenth, unless validationIndicatorCol is set.",
        to.number(0, 1),
    )
    getValidationFraction, setValidationFraction = accessors(validationFraction)

    earlyStoppingPatience = AutoParam(
        "Stop after this many epochs without improvement, and return the best epoch's weights.",
        to.whole(0),
        12,
    )
    getEarlyStoppingPatience, setEarlyStoppingPatience = accessors(earlyStoppingPatience)

    handleInvalid = AutoParam(
        "What the Model does with a row in which a number or time cannot be read: 'error' stops, "
        "'skip' drops the row, and 'keep' gives it null outputs. A null feature is valid.",
        to.one_of("error", "skip", "keep"),
        "error",
    )
    getHandleInvalid, setHandleInvalid = accessors(handleInvalid)


class TabularParams(TableParams, TableLabelParams, RecoveryParams):
    weightCol = LabelParams.weightCol
    getWeightCol, setWeightCol = accessors(weightCol)

    validationIndicatorCol = LabelParams.validationIndicatorCol
    getValidationIndicatorCol, setValidationIndicatorCol = accessors(validationIndicatorCol)

    metrics = StepParams.metrics
    getMetrics, setMetrics = accessors(metrics)

    seed = EpochParams.seed
    getSeed, setSeed = accessors(seed)

    device = RunParams.device
    getDevice, setDevice = accessors(device)

    predictionCol = OutputParams.predictionCol
    getPredictionCol, setPredictionCol = accessors(predictionCol)

    errorCol = OutputParams.errorCol
    getErrorCol, setErrorCol = accessors(errorCol)


class ClassifierParams(PredictedLabelParams):
    classWeight = LabelParams.classWeight
    getClassWeight, setClassWeight = accessors(classWeight)

    probabilityCol = OutputParams.probabilityCol
    getProbabilityCol, setProbabilityCol = accessors(probabilityCol)

    rawPredictionCol = OutputParams.rawPredictionCol
    getRawPredictionCol, setRawPredictionCol = accessors(rawPredictionCol)

    threshold = OutputParams.threshold
    getThreshold, setThreshold = accessors(threshold)

    thresholds = OutputParams.thresholds
    getThresholds, setThresholds = accessors(thresholds)

    labelIndexCol = OutputParams.labelIndexCol
    getLabelIndexCol, setLabelIndexCol = accessors(labelIndexCol)


class TabularKeywords(ClusterKeywords, total=False):
    labelCol: str
    featuresCols: Sequence[str] | None
    excludeCols: Sequence[str]
    categoricalCols: Sequence[str]
    weightCol: str | None
    validationIndicatorCol: str | None
    validationFraction: float | None
    earlyStoppingPatience: int
    modelParams: Mapping[str, Any]
    epochs: int | None
    batchSize: int | None
    learningRate: float
    metrics: Sequence[Any]
    seed: int
    device: Literal["auto", "cpu", "cuda"]
    predictionCol: str
    handleInvalid: Literal["error", "skip", "keep"]
    errorCol: str | None


class ClassifierKeywords(TabularKeywords, total=False):
    classWeight: Literal["balanced"] | Mapping[Any, float] | None
    predictedLabelCol: str
    probabilityCol: str
    rawPredictionCol: str
    threshold: float
    thresholds: Sequence[float] | None
    labelIndexCol: str | None
