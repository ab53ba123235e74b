"""The Params of the tabular stages. Those that mean what they do elsewhere are borrowed."""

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


class TableLabelParams(stubs.TableLabelParams, HasParams):
    """TabularClassifier, TabularRegressor and their Models"""

    labelCol = AutoParam(
        "What to predict. Classes are strings, booleans or whole numbers.", to.text, "label"
    )


class PredictedLabelParams(stubs.PredictedLabelParams, HasParams):
    """TabularClassifier and its Model"""

    predictedLabelCol = AutoParam(
        "The predicted class as the label had it. An empty string leaves it out.",
        to.text,
        "predictedLabel",
    )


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
