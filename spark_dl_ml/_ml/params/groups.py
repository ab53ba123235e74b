"""The Params of the network, its data and its training."""

from collections.abc import Mapping, Sequence
from typing import Any

from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params.auto_param import AutoParam, HasParams, accessors
from spark_dl_ml._ml.params.cluster import ClusterParams, RecoveryParams
from spark_dl_ml._network.heads import TASKS, Head

_DTYPES = (
    *("float16", "bfloat16", "float32", "float64"),
    *("bool", "uint8", "int8", "int16", "int32", "int64", "string"),
)


def _class_weight(value: Any) -> str | dict[Any, float]:
    return to.one_of("balanced")(value) if isinstance(value, str) else to.factors(value)


def _thresholds(value: Any) -> list[float]:
    numbers = to.list_of(to.number(0, closed=True))(value)
    if numbers.count(0) > 1:
        raise TypeError("At most one of them may be 0.")
    return numbers


class NetworkParams(HasParams):
    """The network"""

    model = AutoParam(
        "The network: an instance, which is never changed and whose weights training starts from, "
        "or a class or function that is called with modelParams under seed. Its parameters "
        "input_shapes, num_classes and data_summary, if it has them, are filled in from the data. "
        "A fitted Model gives its weights, and its features and preprocess where those are unset.",
        to.anything,
    )
    getModel, setModel = accessors(model)

    modelParams = AutoParam("Keyword arguments for a model class or function.", to.keywords, {})
    getModelParams, setModelParams = accessors(modelParams)


class EpochParams(HasParams):
    """Epochs and batches"""

    epochs = AutoParam("Passes over the training rows.", to.whole(1), 10)
    getEpochs, setEpochs = accessors(epochs)

    batchSize = AutoParam("Rows per optimizer step, over all workers together.", to.whole(1), 256)
    getBatchSize, setBatchSize = accessors(batchSize)

    stepsPerEpoch = AutoParam(
        "An epoch is this many steps, and the next goes on where it ended. One pass over the rows "
        "if unset.",
        to.whole(1),
    )
    getStepsPerEpoch, setStepsPerEpoch = accessors(stepsPerEpoch)

    augment = AutoParam(
        "f(inputs) -> inputs, after preprocess and for training rows only. Its randomness follows "
        "seed.",
        to.function,
    )
    getAugment, setAugment = accessors(augment)

    shuffle = AutoParam("Whether each epoch takes the rows in a new random order.", to.flag, True)
    getShuffle, setShuffle = accessors(shuffle)

    seed = AutoParam(
        "Seeds the initial weights, the shuffle, dropout, augment and validationFraction.",
        to.whole(0, 2**64 - 1),
        0,
    )
    getSeed, setSeed = accessors(seed)

    callbacks = AutoParam(
        "Torch: instances of spark_dl_ml.Callback. Keras and Lightning: their own.",
        to.list_of(to.anything, empty=True),
        [],
    )
    getCallbacks, setCallbacks = accessors(callbacks)


class StepParams(HasParams):
    """The loss and the optimizer. A LightningModule has its own"""

    loss = AutoParam(
        "Torch: 'cross_entropy', 'nll', 'bce_with_logits', 'bce', 'mse', 'l1', 'huber', a loss "
        "module, f(output, label) that returns a batch mean or a value per row, or 'model' for a "
        "network that returns its own. Keras: what compile takes; "
        "the compiled loss if unset. A list gives each label its own.",
        to.anything,
    )
    getLoss, setLoss = accessors(loss)

    lossWeights = AutoParam(
        "The weight of each label's loss. If unset, 1 or as a Keras model was compiled.",
        to.list_of(to.number(0, closed=True)),
    )
    getLossWeights, setLossWeights = accessors(lossWeights)

    optimizer = AutoParam(
        "A name, a class, or an instance whose settings and parameter groups are kept. If unset, "
        "'adam', or the one that a Keras model was compiled with.",
        to.anything,
    )
    getOptimizer, setOptimizer = accessors(optimizer)

    optimizerParams = AutoParam("Keyword arguments for the optimizer.", to.keywords, {})
    getOptimizerParams, setOptimizerParams = accessors(optimizerParams)

    learningRate = AutoParam(
        "The optimizer's own if unset. It is never scaled by the number of workers.",
        to.number(0, closed=True),
    )
    getLearningRate, setLearningRate = accessors(learningRate)

    lrScheduler = AutoParam(
        "'cosine', 'linear', 'one_cycle', 'plateau', or a function of the optimizer, which gets "
        "total_steps if it has that parameter. Stepped after each optimizer step; "
        "plateau after each epoch, on val_loss if there is one and else on loss.",
        to.name_or_function,
    )
    getLrScheduler, setLrScheduler = accessors(lrScheduler)

    lrSchedulerParams = AutoParam("Keyword arguments for the scheduler.", to.keywords, {})
    getLrSchedulerParams, setLrSchedulerParams = accessors(lrSchedulerParams)

    warmup = AutoParam(
        "Steps, or a fraction of all steps, in which the learning rate rises from 0. Any schedule "
        "starts after them.",
        to.steps_or_fraction,
        0,
    )
    getWarmup, setWarmup = accessors(warmup)

    metrics = AutoParam(
        "Names such as 'accuracy', or metric objects; computed over all workers' rows. A list of "
        "lists gives each label its own. They replace those that a Keras model was compiled with.",
        to.list_of(to.anything, empty=True),
        [],
    )
    getMetrics, setMetrics = accessors(metrics)

    accumulationSteps = AutoParam(
        "Micro-batches that each worker splits its part of a batch into, to save memory.",
        to.whole(1),
        1,
    )
    getAccumulationSteps, setAccumulationSteps = accessors(accumulationSteps)

    maxGradNorm = AutoParam("Clip the whole batch's gradient to this norm.", to.number(0))
    getMaxGradNorm, setMaxGradNorm = accessors(maxGradNorm)

    compile = AutoParam(
        "'off', or for Torch 'cuda_graph', which replays the step on a GPU, or 'inductor', which "
        "is torch.compile. 'auto' uses only what is known not to change the result.",
        to.one_of("auto", "off", "cuda_graph", "inductor"),
        "auto",
    )
    getCompile, setCompile = accessors(compile)


class FeatureParams(HasParams):
    """Features"""

    featuresCol = AutoParam("The model's input: a Vector, array or number.", to.text, "features")
    getFeaturesCol, setFeaturesCol = accessors(featuresCol)

    featuresCols = AutoParam(
        "Instead of featuresCol: one model input per entry, by name where the model has that name, "
        "and else in order. An inner list is joined side by side into one input. "
        "A model with a single input gets all of them joined.",
        to.list_of(to.text_or_texts),
    )
    getFeaturesCols, setFeaturesCols = accessors(featuresCols)

    inputShapes = AutoParam(
        "Each input's shape per row, with no batch axis: [[1, 28, 28]]. A scalar column arrives "
        "as (batch, 1) unless its shape is given as [].",
        to.list_of(to.optional(to.shape)),
    )
    getInputShapes, setInputShapes = accessors(inputShapes)

    inputTypes = AutoParam(
        "A dtype name for each input. If unset, the one that a Keras input declares. Otherwise an "
        "input made only of integer columns is tried as int64 and then as float, and all else "
        "takes the model's float type.",
        to.list_of(to.optional(to.one_of(*_DTYPES))),
    )
    getInputTypes, setInputTypes = accessors(inputTypes)

    preprocess = AutoParam(
        "A function from a dict of one batch's feature columns to the model's input, or a tuple or "
        "dict of inputs. It is the same in fit and transform, and is saved with the model. "
        "Or a dict from column to function. It may make the labels. inputShapes and inputTypes "
        "then describe the inputs that it returns.",
        to.function_or_functions,
    )
    getPreprocess, setPreprocess = accessors(preprocess)

    def _feature_names(self) -> list[list[str]]:
        entries = self._either("featuresCol", "featuresCols")
        return [[entry] if isinstance(entry, str) else entry for entry in entries]


class LabelParams(HasParams):
    """Labels and validation"""

    labelCol = AutoParam(
        "What the model learns to predict. An empty string for none. Where the step or the model "
        "computes the loss, the default column may be absent.",
        to.text,
        "label",
    )
    getLabelCol, setLabelCol = accessors(labelCol)

    labelCols = AutoParam(
        "Instead of labelCol: a label for each of the model's outputs, matched by name if it "
        "returns a dict with these keys and else in order.",
        to.list_of(to.text),
    )
    getLabelCols, setLabelCols = accessors(labelCols)

    weightCol = AutoParam("How much each row counts in the loss and the metrics.", to.text)
    getWeightCol, setWeightCol = accessors(weightCol)

    classWeight = AutoParam(
        "'balanced', or a dict by class. It multiplies each row's weight.", _class_weight
    )
    getClassWeight, setClassWeight = accessors(classWeight)

    validationIndicatorCol = AutoParam(
        "Rows where this column is true, or not 0, are held out for validation.", to.text
    )
    getValidationIndicatorCol, setValidationIndicatorCol = accessors(validationIndicatorCol)

    validationFraction = AutoParam(
        "Instead of validationIndicatorCol: the chance that a row is held out.", to.number(0, 1)
    )
    getValidationFraction, setValidationFraction = accessors(validationFraction)

    earlyStoppingPatience = AutoParam(
        "Stop after this many epochs without improvement, and return the best epoch's weights.",
        to.whole(0),
    )
    getEarlyStoppingPatience, setEarlyStoppingPatience = accessors(earlyStoppingPatience)

    earlyStoppingMetric = AutoParam(
        "The entry of history that early stopping watches.", to.text, "val_loss"
    )
    getEarlyStoppingMetric, setEarlyStoppingMetric = accessors(earlyStoppingMetric)

    greaterIsBetter = AutoParam(
        "Whether early stopping wants that entry high. If unset, the metric itself must say.",
        to.flag,
    )
    getGreaterIsBetter, setGreaterIsBetter = accessors(greaterIsBetter)


class OutputParams(HasParams):
    """Output columns and invalid rows"""

    predictionCol = AutoParam("An empty string leaves the column out.", to.text, "prediction")
    getPredictionCol, setPredictionCol = accessors(predictionCol)

    probabilityCol = AutoParam(
        "A Vector of probabilities. An empty string leaves it out.", to.text, "probability"
    )
    getProbabilityCol, setProbabilityCol = accessors(probabilityCol)

    rawPredictionCol = AutoParam(
        "A Vector of the network's own scores. Two logits are centred, so that either ranks the "
        "rows. An empty string leaves it out.",
        to.text,
        "rawPrediction",
    )
    getRawPredictionCol, setRawPredictionCol = accessors(rawPredictionCol)

    threshold = AutoParam(
        "Binary and multilabel predictions are 1 where the probability is above this.",
        to.number(0, 1, closed=True),
        0.5,
    )
    getThreshold, setThreshold = accessors(threshold)

    thresholds = AutoParam(
        "Instead of threshold, one for each class. As in MLlib, the class with the highest "
        "probability over its threshold is predicted. Multilabel compares each with its own.",
        _thresholds,
    )
    getThresholds, setThresholds = accessors(thresholds)

    labelIndexCol = AutoParam(
        "Where the label is present, transform adds its index among the model's labels, and one "
        "past the last for an unknown class. prediction is then an index too.",
        to.text,
    )
    getLabelIndexCol, setLabelIndexCol = accessors(labelIndexCol)

    handleInvalid = AutoParam(
        "For null, NaN, infinite or corrupt values. 'error' stops. Under 'skip' and 'keep' fit "
        "drops and counts such rows; transform drops them under 'skip' and gives them null outputs "
        "under 'keep'. 'pass' hands the features' nulls to preprocess.",
        to.one_of("error", "skip", "keep", "pass"),
        "error",
    )
    getHandleInvalid, setHandleInvalid = accessors(handleInvalid)

    errorCol = AutoParam(
        "Under handleInvalid 'keep': why a row's outputs are null, and else null.", to.text
    )
    getErrorCol, setErrorCol = accessors(errorCol)

    def _label_of(self, head: Head) -> str:
        is_set = self.hasParam("labelCol") and self.isSet("labelCol")
        return self.getOrDefault("labelCol") if is_set else head.label or "label"

    def _predicted_label_col(self) -> str:
        """Only the tabular classifier has this Param."""
        return self.getOrDefault("predictedLabelCol") if hasattr(self, "predictedLabelCol") else ""


class PredictStepParams(HasParams):
    """Outputs of any type"""

    predictStep = AutoParam(
        "f(model, batch), which replaces the forward pass in transform. It returns an array or a "
        "list with an entry for each row, or a dict of them.",
        to.function,
    )
    getPredictStep, setPredictStep = accessors(predictStep)

    outputSchema = AutoParam(
        "What predictStep returns, in Spark's DDL: a type for predictionCol, or named fields, "
        "which give a column each. 'array<float>' if unset.",
        to.text,
    )
    getOutputSchema, setOutputSchema = accessors(outputSchema)


class ModelOnlyParams(HasParams):
    """Models only"""

    outputLayer = AutoParam(
        "The name of an inner layer, whose output goes to predictionCol as a Vector.", to.text
    )
    getOutputLayer, setOutputLayer = accessors(outputLayer)

    labelCol = AutoParam("The label that labelIndexCol is the index of.", to.text, "label")
    getLabelCol, setLabelCol = accessors(labelCol)


class RunParams(HasParams):
    """Task and device"""

    task = AutoParam(
        "'classification', 'multilabel', 'regression' or 'raw'. 'auto' follows the loss; an "
        "unknown loss gives 'raw'.",
        to.one_of("auto", *TASKS),
        "auto",
    )
    getTask, setTask = accessors(task)

    device = AutoParam(
        "'cpu' or 'cuda'. 'auto' takes a GPU that Spark assigned, or any in local mode, and else "
        "the CPU.",
        to.one_of("auto", "cpu", "cuda"),
        "auto",
    )
    getDevice, setDevice = accessors(device)

    precision = AutoParam(
        "'bf16' and 'fp16' compute in half precision where that is safe, and keep the weights as "
        "they are. A fit in 'fp16' scales its loss. 'tf32' rounds only the factors of a GPU's "
        "matrix products. A fitted model starts with 'fp32', and a TorchModel also takes 'int8', "
        "for CPUs.",
        to.one_of("fp32", "tf32", "bf16", "fp16", "int8"),
        "fp32",
    )
    getPrecision, setPrecision = accessors(precision)

    inferenceBatchSize = AutoParam(
        "Rows per call of the network in transform. Chosen from the row size if unset.", to.whole(1)
    )
    getInferenceBatchSize, setInferenceBatchSize = accessors(inferenceBatchSize)


class ScoringParams(FeatureParams, OutputParams, PredictStepParams, RunParams):
    """What an estimator hands on to its Model."""


class ModelParams(ScoringParams, ModelOnlyParams):
    """What scoring needs."""


class EstimatorParams(
    RecoveryParams, ClusterParams, ScoringParams, LabelParams, EpochParams, NetworkParams
):
    """What any fit needs."""

    _config_fields: Mapping[str, Any] = {}
    """Fields of the `TrainConfig` that no Param sets. Horovod's estimators have some."""
    _keeps_order = False
    """Whether it goes on from a stored model that took its columns by position."""

    # The tabular stages change these.
    _excluded_columns: Sequence[str] = ()
    _indexes_classes = False
    """Whether the label holds the classes themselves, and not their indices."""
    _hides_categories = False
    """Whether the network makes some categories unknown in training."""

    def _sized_for(self, config: Any, rows: int) -> Any:
        """Return the `TrainConfig` for so many training rows."""
        return config
