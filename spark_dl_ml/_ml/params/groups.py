"""The Params of the estimators and their Models. A class's docstring heads it in the reference."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam, HasParams, Identity, SecretParam
from spark_dl_ml._network.heads import TASKS, Head

_DTYPES = (
    *("float16", "bfloat16", "float32", "float64"),
    *("bool", "uint8", "int8", "int16", "int32", "int64", "string"),
)


def _class_weight(value: Literal["balanced"] | Mapping[Any, float]) -> str | dict[Any, float]:
    return to.one_of("balanced")(value) if isinstance(value, str) else to.factors(value)


def _thresholds(value: Sequence[float]) -> list[float]:
    numbers = to.list_of(to.number(0, closed=True))(value)
    if numbers.count(0) > 1:
        raise TypeError("At most one of them may be 0.")
    return numbers


def _tensor_plan(value: Mapping[str, Literal["colwise", "rowwise"]]) -> dict[str, str]:
    style = to.one_of("colwise", "rowwise")
    return {name: style(each) for name, each in to.keywords(value).items()}


def _factors(value: Mapping[str, float]) -> dict[str, float]:
    return to.factors(to.keywords(value))


class NetworkParams(stubs.NetworkParams, HasParams):
    """The network"""

    model = AutoParam(
        "The network: an instance, which is never changed and whose weights training starts from, "
        "or a class or function that is called with modelParams under seed. Its parameters "
        "input_shapes, num_classes and data_summary, if it has them, are filled in from the data. "
        "A fitted Model gives its weights, and its features and preprocess where those are unset.",
        to.anything,
    )
    modelParams = AutoParam(
        "Keyword arguments for a model class or function.", to.keywords, {}, identity=Identity.NAME
    )


class EpochParams(stubs.EpochParams, HasParams):
    """Epochs and batches"""

    epochs = AutoParam("Passes over the training rows.", to.whole(1), 10, config="epochs")
    batchSize = AutoParam(
        "Rows per optimizer step, over all workers together.",
        to.whole(1),
        256,
        config="batch_size",
        identity=Identity.NAME,
    )
    stepsPerEpoch = AutoParam(
        "An epoch is this many steps, and the next goes on where it ended. One pass over the rows "
        "if unset.",
        to.whole(1),
        config="epoch_steps",
        identity=Identity.IF_SET,
    )
    augment = AutoParam(
        "f(inputs) -> inputs, after preprocess and for training rows only. Its randomness follows "
        "seed.",
        to.function,
        config="augment",
        identity=Identity.IF_SET,
    )
    shuffle = AutoParam(
        "Whether each epoch takes the rows in a new random order.",
        to.flag,
        True,
        config="shuffle",
        identity=Identity.CONTENT,
    )
    seed = AutoParam(
        "Seeds the initial weights, the shuffle, dropout, augment and validationFraction.",
        to.whole(0, 2**64 - 1),
        0,
        config="seed",
        identity=Identity.NAME,
    )
    callbacks = AutoParam(
        "Torch: instances of spark_dl_ml.Callback. Keras and Lightning: their own.",
        to.list_of(to.anything, empty=True),
        [],
        config="callbacks",
        identity=Identity.CONTENT,
    )


class StepParams(stubs.StepParams, HasParams):
    """The loss and the optimizer. A LightningModule has its own"""

    loss = AutoParam(
        "Torch: 'cross_entropy', 'nll', 'bce_with_logits', 'bce', 'mse', 'l1', 'huber', a loss "
        "module, f(output, label) that returns a batch mean or a value per row, or 'model' for a "
        "network that returns its own. Keras: what compile takes; "
        "the compiled loss if unset. A list gives each label its own.",
        to.anything,
        config="losses",
        identity=Identity.NAME | Identity.CONTENT,
    )
    lossWeights = AutoParam(
        "The weight of each label's loss. If unset, 1 or as a Keras model was compiled.",
        to.list_of(to.number(0, closed=True)),
        config="loss_weights",
        identity=Identity.NAME,
    )
    optimizer = AutoParam(
        "A name, a class, or an instance whose settings and parameter groups are kept. If unset, "
        "'adam', or the one that a Keras model was compiled with.",
        to.anything,
        config="optimizer",
        identity=Identity.NAME,
    )
    optimizerParams = AutoParam(
        "Keyword arguments for the optimizer.",
        to.keywords,
        {},
        config="optimizer_params",
        identity=Identity.NAME | Identity.CONTENT,
    )
    learningRate = AutoParam(
        "The optimizer's own if unset. It is never scaled by the number of workers.",
        to.number(0, closed=True),
        config="learning_rate",
        identity=Identity.NAME,
    )
    lrScheduler = AutoParam(
        "'cosine', 'linear', 'one_cycle', 'plateau', or a function of the optimizer, which gets "
        "total_steps if it has that parameter. Stepped after each optimizer step; "
        "plateau after each epoch, on val_loss if there is one and else on loss.",
        to.name_or_function,
        config="scheduler",
        identity=Identity.NAME | Identity.CONTENT,
    )
    lrSchedulerParams = AutoParam(
        "Keyword arguments for the scheduler.",
        to.keywords,
        {},
        config="scheduler_params",
        identity=Identity.NAME | Identity.CONTENT,
    )
    warmup = AutoParam(
        "Steps, or a fraction of all steps, in which the learning rate rises from 0. Any schedule "
        "starts after them.",
        to.steps_or_fraction,
        0,
        config="warmup",
        identity=Identity.IF_SET,
    )
    metrics = AutoParam(
        "Names such as 'accuracy', or metric objects; computed over all workers' rows. A list of "
        "lists gives each label its own. They replace those that a Keras model was compiled with.",
        to.list_of(to.anything, empty=True),
        [],
        config="metrics",
        identity=Identity.NAME | Identity.CONTENT,
    )
    accumulationSteps = AutoParam(
        "Micro-batches that each worker splits its part of a batch into, to save memory.",
        to.whole(1),
        1,
        config="accumulation_steps",
    )
    maxGradNorm = AutoParam(
        "Clip the whole batch's gradient to this norm.",
        to.number(0),
        config="max_grad_norm",
        identity=Identity.NAME,
    )
    compile = AutoParam(
        "'off', or for Torch 'cuda_graph', which replays the step on a GPU, or 'inductor', which "
        "is torch.compile. 'auto' uses only what is known not to change the result.",
        to.one_of("auto", "off", "cuda_graph", "inductor"),
        "auto",
        config="compile",
    )


class FeatureParams(stubs.FeatureParams, HasParams):
    """Features"""

    featuresCol = AutoParam("The model's input: a Vector, array or number.", to.text, "features")
    featuresCols = AutoParam(
        "Instead of featuresCol: one model input per entry, by name where the model has that name, "
        "and else in order. An inner list is joined side by side into one input. "
        "A model with a single input gets all of them joined.",
        to.list_of(to.text_or_texts),
    )
    inputShapes = AutoParam(
        "Each input's shape per row, with no batch axis: [[1, 28, 28]]. A scalar column arrives "
        "as (batch, 1) unless its shape is given as [].",
        to.list_of(to.optional(to.shape)),
    )
    inputTypes = AutoParam(
        "A dtype name for each input. If unset, the one that a Keras input declares. Otherwise an "
        "input made only of integer columns is tried as int64 and then as float, and all else "
        "takes the model's float type.",
        to.list_of(to.optional(to.one_of(*_DTYPES))),
    )
    preprocess = AutoParam(
        "A function from a dict of one batch's feature columns to the model's input, or a tuple or "
        "dict of inputs. It is the same in fit and transform, and is saved with the model. "
        "Or a dict from column to function. It may make the labels. inputShapes and inputTypes "
        "then describe the inputs that it returns.",
        to.function_or_functions,
        identity=Identity.NAME | Identity.CONTENT,
    )

    def _feature_names(self) -> list[list[str]]:
        entries = self._either("featuresCol", "featuresCols")
        return [[entry] if isinstance(entry, str) else entry for entry in entries]


class LabelParams(stubs.LabelParams, HasParams):
    """Labels and validation"""

    labelCol = AutoParam(
        "What the model learns to predict. An empty string for none. Where the step or the model "
        "computes the loss, the default column may be absent.",
        to.text,
        "label",
    )
    labelCols = AutoParam(
        "Instead of labelCol: a label for each of the model's outputs, matched by name if it "
        "returns a dict with these keys and else in order.",
        to.list_of(to.text),
    )
    weightCol = AutoParam("How much each row counts in the loss and the metrics.", to.text)
    classWeight = AutoParam(
        "'balanced', or a dict by class. It multiplies each row's weight.",
        _class_weight,
        identity=Identity.IF_SET,
    )
    validationIndicatorCol = AutoParam(
        "Rows where this column is true, or not 0, are held out for validation.", to.text
    )
    validationFraction = AutoParam(
        "Instead of validationIndicatorCol: the chance that a row is held out.",
        to.number(0, 1),
        identity=Identity.NAME,
    )
    earlyStoppingPatience = AutoParam(
        "Stop after this many epochs without improvement, and return the best epoch's weights.",
        to.whole(0),
        config="patience",
        identity=Identity.NAME,
    )
    earlyStoppingMetric = AutoParam(
        "The entry of history that early stopping watches.",
        to.text,
        "val_loss",
        config="monitor",
        identity=Identity.NAME,
        needs="earlyStoppingPatience",
    )
    greaterIsBetter = AutoParam(
        "Whether early stopping wants that entry high. If unset, the metric itself must say.",
        to.flag,
        config="greater_is_better",
        identity=Identity.CONTENT,
        needs="earlyStoppingPatience",
    )


class OutputParams(stubs.OutputParams, HasParams):
    """Output columns and invalid rows"""

    predictionCol = AutoParam("An empty string leaves the column out.", to.text, "prediction")
    probabilityCol = AutoParam(
        "A Vector of probabilities. An empty string leaves it out.", to.text, "probability"
    )
    rawPredictionCol = AutoParam(
        "A Vector of the network's own scores. Two logits are centred, so that either ranks the "
        "rows. An empty string leaves it out.",
        to.text,
        "rawPrediction",
    )
    predictedLabelCol = AutoParam(
        "The predicted class as the model's labels have it. An empty string leaves it out.", to.text
    )
    threshold = AutoParam(
        "Binary and multilabel predictions are 1 where the probability is above this.",
        to.number(0, 1, closed=True),
        0.5,
        config="threshold",
    )
    thresholds = AutoParam(
        "Instead of threshold, one for each class. As in MLlib, the class with the highest "
        "probability over its threshold is predicted. Multilabel compares each with its own.",
        _thresholds,
    )
    labelIndexCol = AutoParam(
        "Where the label is present, transform adds its index among the model's labels, and one "
        "past the last for an unknown class. prediction is then an index too.",
        to.text,
    )
    handleInvalid = AutoParam(
        "For null, NaN, infinite or corrupt values. 'error' stops. Under 'skip' and 'keep' fit "
        "drops and counts such rows; transform drops them under 'skip' and gives them null outputs "
        "under 'keep'. 'pass' hands the features' nulls to preprocess.",
        to.one_of("error", "skip", "keep", "pass"),
        "error",
    )
    errorCol = AutoParam(
        "Under handleInvalid 'keep': why a row's outputs are null, and else null.", to.text
    )

    def _label_of(self, head: Head) -> str:
        is_set = self.hasParam("labelCol") and self.isSet("labelCol")
        return self.getOrDefault("labelCol") if is_set else head.label or "label"


class PredictStepParams(stubs.PredictStepParams, HasParams):
    """Outputs of any type"""

    predictStep = AutoParam(
        "f(model, batch), which replaces the forward pass in transform. It returns an array or a "
        "list with an entry for each row, or a dict of them.",
        to.function,
    )
    outputSchema = AutoParam(
        "What predictStep returns, in Spark's DDL: a type for predictionCol, or named fields, "
        "which give a column each. 'array<float>' if unset.",
        to.text,
    )

    _step_heads: Sequence[Head] = ()
    """What a task may give instead of `outputSchema`. One without a type is the network's own."""


class ModelOnlyParams(stubs.ModelOnlyParams, HasParams):
    """Models only"""

    outputLayer = AutoParam(
        "The name of an inner layer, whose output goes to predictionCol as a Vector.", to.text
    )
    labelCol = AutoParam("The label that labelIndexCol is the index of.", to.text, "label")


class RunParams(stubs.RunParams, HasParams):
    """Task and device"""

    task = AutoParam(
        "'classification', 'multilabel', 'regression' or 'raw'. 'auto' follows the loss; an "
        "unknown loss gives 'raw'.",
        to.one_of("auto", *TASKS),
        "auto",
    )
    device = AutoParam(
        "'cpu' or 'cuda'. 'auto' takes a GPU that Spark assigned, or any in local mode, and else "
        "the CPU.",
        to.one_of("auto", "cpu", "cuda"),
        "auto",
        config="device",
    )
    precision = AutoParam(
        "'bf16' and 'fp16' compute in half precision where that is safe, and keep the weights as "
        "they are. A fit in 'fp16' scales its loss. 'tf32' rounds only the factors of a GPU's "
        "matrix products. A fitted model starts with 'fp32'. Torch also takes 'auto', which is "
        "'bf16' on a GPU that has it and else float32, and for scoring on CPUs 'int8'.",
        to.one_of("auto", "fp32", "tf32", "bf16", "fp16", "int8"),
        "fp32",
        config="precision",
        identity=Identity.NAME,
    )
    inferenceBatchSize = AutoParam(
        "Rows per call of the network in transform. Chosen from the row size if unset.", to.whole(1)
    )


class ClusterParams(stubs.ClusterParams, HasParams):
    """Workers, staging and reporting"""

    numWorkers = AutoParam("Spark tasks that train together.", to.whole(1), 1, config="workers")
    coresPerWorker = AutoParam(
        "Threads of one worker. If unset, all cores that the fit has to itself, as far as the "
        "network is large enough to gain from them.",
        to.whole(1),
    )
    networkInterface = AutoParam(
        "Through which workers reach each other, such as 'eth0'. If unset, the one that has the "
        "executor's own address.",
        to.text,
    )
    storePath = AutoParam(
        "Where rows are staged as Parquet: a path or URL that the driver and all executors reach. "
        "If unset, Spark's setting spark.dlml.storePath, or else each worker's own disk.",
        to.path,
    )
    storageOptions = SecretParam(
        "Credentials and endpoints for storePath, checkpointPath and fitOnParquet. They are never "
        "shown, logged or saved, and are refused in a grid."
    )
    dataBackend = AutoParam(
        "What stages and reads the rows: 'arrow', or on Spark 3.5 also 'petastorm'.",
        to.one_of("arrow", "petastorm"),
        "arrow",
    )
    memoryLimit = AutoParam(
        "Bytes (or '2g') of rows that one worker holds; more are streamed. If unset, a quarter of "
        "the worker's share of its machine's memory, or of what Spark allows Python.",
        to.size,
    )
    logToMlflow = AutoParam("Whether a fit logs to the MLflow run that is active.", to.flag, True)
    verbose = AutoParam(
        "0 is silent, 1 shows a progress bar, and 2 adds a line for each epoch.", to.verbosity, 1
    )


class RecoveryParams(stubs.RecoveryParams, HasParams):
    """Failures"""

    checkpointPath = AutoParam(
        "A path or URL, which the driver and all executors reach, where checkpoints outlast the "
        "fit. A fit that finds its own there goes on from the latest.",
        to.path,
    )
    forceResume = AutoParam(
        "Whether to go on from checkpointPath although the starting weights or the code differ.",
        to.flag,
        False,
        needs="checkpointPath",
    )
    maxRestarts = AutoParam(
        "How often training starts again after losing a worker.", to.whole(0), 2
    )
    timeout = AutoParam(
        "The most seconds to wait for a silent worker, for executors to start, "
        "or for slots that cannot be counted.",
        to.number(2, closed=True),
        600,
    )


class TorchParams(stubs.TorchParams, HasParams):
    """TorchEstimator only"""

    trainStep = AutoParam(
        "Instead of loss: f(model, batch). It returns the mean loss, a loss per row, or a dict "
        "with 'loss', other numbers for history, and optionally 'count': how many terms the mean "
        "is over. It serves validation too.",
        to.function,
        config="step",
        identity=Identity.IF_SET,
    )
    learningRateFactors = AutoParam(
        "By a pattern of parameters' names, such as 'backbone.*', what multiplies their learning "
        "rate. 0 freezes them. Where several patterns match, the last counts.",
        _factors,
        {},
        config="rate_factors",
        identity=Identity.IF_SET,
    )
    strategy = AutoParam(
        "'ddp' keeps all the state on every worker. 'zero1' shards the optimizer's, and 'fsdp' "
        "the weights and gradients too. 'pipeline' gives each worker a run of the blocks.",
        to.one_of("ddp", "zero1", "fsdp", "pipeline"),
        "ddp",
        config="parallelism.strategy",
    )
    cpuOffload = AutoParam(
        "With 'fsdp': keep the shards in the host's memory, and update them there.",
        to.flag,
        False,
        config="parallelism.cpu_offload",
    )
    activationCheckpointing = AutoParam(
        "Save memory by computing each block again in the backward pass.",
        to.flag,
        False,
        config="parallelism.activation_checkpointing",
    )
    tensorParallel = AutoParam(
        "The Linear and Embedding layers to split over workers: by name, in which * is any one "
        "part, 'colwise' or 'rowwise'.",
        _tensor_plan,
        {},
        config="parallelism.tensor_plan",
    )
    tensorParallelSize = AutoParam(
        "The workers that share one split network. All of them if unset.",
        to.whole(1),
        config="parallelism.tensor_size",
    )
    gradientCompression = AutoParam(
        "'fp16', 'bf16' or 'powersgd': send less between workers, and accept inexact gradients.",
        to.one_of("fp16", "bf16", "powersgd"),
        config="parallelism.compression",
    )


class KerasParams(stubs.KerasParams, HasParams):
    """KerasEstimator only"""

    customObjects = AutoParam(
        "By name, classes and functions that the model or a Param refers to by name alone. Those "
        "that the model holds are found without this.",
        to.keywords,
        {},
    )


class LightningParams(stubs.LightningParams, HasParams):
    """LightningEstimator only"""

    trainerParams = AutoParam(
        "Keyword arguments for Lightning's Trainer, such as gradient_clip_val.",
        to.keywords,
        {},
        config="trainer_params",
        identity=Identity.IF_SET,
    )


class ScoringParams(FeatureParams, OutputParams, PredictStepParams, RunParams):
    """What an estimator hands on to its Model."""


class ModelParams(ScoringParams, ModelOnlyParams):
    """TorchModel and KerasModel"""

    task = RunParams.task.with_default("raw")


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
    _text_columns: Sequence[str] | None = ()
    """None for those that hold sentences."""
    _indexes_classes = False
    """Whether the label holds the classes themselves, and not their indices."""
    _hides_categories = False
    """Whether the network makes some categories unknown in training."""

    def _sized_for(self, config: Any, rows: int) -> Any:
        """Return the `TrainConfig` for so many training rows."""
        return config
