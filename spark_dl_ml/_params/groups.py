"""The Params of the network, its data and its training."""

from spark_dl_ml._core.heads import TASKS
from spark_dl_ml._params import converters as to
from spark_dl_ml._params.auto_param import AutoParam, HasParams, accessors
from spark_dl_ml._params.cluster import ClusterParams, RecoveryParams

_DTYPES = (
    *("float16", "bfloat16", "float32", "float64"),
    *("bool", "uint8", "int8", "int16", "int32", "int64", "string"),
)


class NetworkParams(HasParams):
    """The network and its loss"""

    model = AutoParam(
        "The network: an instance, which is never changed and whose weights training starts from, "
        "or a class or function that is called with modelParams under seed. Its parameters "
        "input_shapes, num_classes and data_summary, if it has them, are filled in from the data.",
        to.anything,
    )
    getModel, setModel = accessors(model)

    modelParams = AutoParam("Keyword arguments for a model class or function.", to.keywords, {})
    getModelParams, setModelParams = accessors(modelParams)

    loss = AutoParam(
        "Torch: 'cross_entropy', 'nll', 'bce_with_logits', 'bce', 'mse', 'l1', 'huber', a loss "
        "module, or f(output, label) that returns a batch mean or a value per row. Keras: what "
        "compile takes; the compiled loss if unset. A list gives each label its own.",
        to.anything,
    )
    getLoss, setLoss = accessors(loss)

    lossWeights = AutoParam(
        "The weight of each label's loss. If unset, 1 or as a Keras model was compiled.",
        to.list_of(to.number(0, closed=True)),
    )
    getLossWeights, setLossWeights = accessors(lossWeights)


class TrainingParams(HasParams):
    """Training"""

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
        "'cosine', 'one_cycle', 'plateau', or a function of the optimizer. Stepped after each "
        "optimizer step; plateau after each epoch, on val_loss if there is one and else on loss.",
        to.name_or_function,
    )
    getLrScheduler, setLrScheduler = accessors(lrScheduler)

    lrSchedulerParams = AutoParam("Keyword arguments for the scheduler.", to.keywords, {})
    getLrSchedulerParams, setLrSchedulerParams = accessors(lrSchedulerParams)

    metrics = AutoParam(
        "Names such as 'accuracy', or metric objects; computed over all workers' rows. A list of "
        "lists gives each label its own. They replace those that a Keras model was compiled with.",
        to.list_of(to.anything, empty=True),
        [],
    )
    getMetrics, setMetrics = accessors(metrics)

    callbacks = AutoParam(
        "Torch: instances of spark_dl_ml.Callback. Keras: Keras callbacks.",
        to.list_of(to.anything, empty=True),
        [],
    )
    getCallbacks, setCallbacks = accessors(callbacks)

    epochs = AutoParam("Passes over the training rows.", to.whole(1), 10)
    getEpochs, setEpochs = accessors(epochs)

    batchSize = AutoParam("Rows per optimizer step, over all workers together.", to.whole(1), 256)
    getBatchSize, setBatchSize = accessors(batchSize)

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

    shuffle = AutoParam("Whether each epoch takes the rows in a new random order.", to.flag, True)
    getShuffle, setShuffle = accessors(shuffle)

    seed = AutoParam(
        "Seeds the initial weights, the shuffle, dropout and validationFraction.",
        to.whole(0, 2**64 - 1),
        0,
    )
    getSeed, setSeed = accessors(seed)


class FeatureParams(HasParams):
    """Features"""

    featuresCol = AutoParam("The model's input: a Vector, array or number.", to.text, "features")
    getFeaturesCol, setFeaturesCol = accessors(featuresCol)

    featuresCols = AutoParam(
        "Instead of featuresCol: one model input per entry, in order. An inner list is joined "
        "side by side into one input. A model with a single input gets all of them joined.",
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
        "inputShapes and inputTypes then describe what it returns.",
        to.function,
    )
    getPreprocess, setPreprocess = accessors(preprocess)

    def _feature_names(self) -> list[list[str]]:
        entries = self._either("featuresCol", "featuresCols")
        return [[entry] if isinstance(entry, str) else entry for entry in entries]


class LabelParams(HasParams):
    """Labels and validation"""

    labelCol = AutoParam("What the model learns to predict.", to.text, "label")
    getLabelCol, setLabelCol = accessors(labelCol)

    labelCols = AutoParam(
        "Instead of labelCol: a label for each of the model's outputs, matched by name if it "
        "returns a dict with these keys and else in order.",
        to.list_of(to.text),
    )
    getLabelCols, setLabelCols = accessors(labelCols)

    weightCol = AutoParam("How much each row counts in the loss.", to.text)
    getWeightCol, setWeightCol = accessors(weightCol)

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
        "A Vector of the network's own scores. An empty string leaves it out.",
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

    handleInvalid = AutoParam(
        "For null, NaN, infinite or corrupt values. 'error' stops. Under 'skip' and 'keep' fit "
        "drops and counts such rows; transform drops them under 'skip' and gives them null outputs "
        "under 'keep'.",
        to.one_of("error", "skip", "keep"),
        "error",
    )
    getHandleInvalid, setHandleInvalid = accessors(handleInvalid)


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
        "they are. A fit in 'fp16' scales its loss. A fitted model starts with 'fp32', and a "
        "TorchModel also takes 'int8', for CPUs.",
        to.one_of("fp32", "bf16", "fp16", "int8"),
        "fp32",
    )
    getPrecision, setPrecision = accessors(precision)

    inferenceBatchSize = AutoParam(
        "Rows per call of the network in transform. Chosen from the row size if unset.", to.whole(1)
    )
    getInferenceBatchSize, setInferenceBatchSize = accessors(inferenceBatchSize)


class ModelParams(FeatureParams, OutputParams, RunParams):
    """What scoring needs."""


class EstimatorParams(
    RecoveryParams, ClusterParams, ModelParams, LabelParams, TrainingParams, NetworkParams
):
    """What fitting needs."""
