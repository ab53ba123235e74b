"""Horovod's Params, under its names and with its accessors."""

from collections.abc import Callable
from typing import Any

from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params.auto_param import AutoParam, HasParams, accessors
from spark_dl_ml.horovod._backend import SparkBackend
from spark_dl_ml.horovod._stores import Store

ONLY_KEEPS_THE_BEST = 10**9
"""A patience with which early stopping never stops."""


class Compression:
    """The values for `gradient_compression`.

    >>> TorchEstimator(gradient_compression=Compression.fp16)
    """

    __module__ = "spark_dl_ml.horovod"

    none = "none"
    fp16 = "fp16"


class IgnoredParam(AutoParam[Any]):
    def __init__(self, default: Any = None) -> None:
        super().__init__(
            "It tuned Horovod's reader or transport, and does nothing.", to.anything, default
        )


def row_shape(value: Any) -> list[int]:
    shape = to.list_of(to.whole(-1), empty=True)(value)
    to.shape(without_batch_axis(shape))
    return shape


def without_batch_axis(shape: list[int]) -> list[int]:
    return shape[1:] if shape[:1] == [-1] else shape


def _instance_of(cls: type) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if not isinstance(value, cls) or type(value).__module__ != cls.__module__:
            raise TypeError(
                f"Expected a spark_dl_ml.horovod.{cls.__name__}, and no subclass of yours."
            )
        return value

    return convert


def _validation(value: Any) -> str | float:
    return value if isinstance(value, str) else to.number(0, 1, closed=True)(value)


class HorovodEstimatorParams(HasParams):
    num_proc = AutoParam("Workers. If unset, spark.default.parallelism.", to.whole(1))
    getNumProc, setNumProc = accessors(num_proc)
    backend = AutoParam("A SparkBackend, instead of num_proc.", _instance_of(SparkBackend))
    getBackend, setBackend = accessors(backend)
    store = AutoParam("A Store, for staged rows and checkpoints.", _instance_of(Store))
    getStore, setStore = accessors(store)
    model = AutoParam("The network: an instance.", to.anything)
    getModel, setModel = accessors(model)
    optimizer = AutoParam("Its learning rate is multiplied by the number of workers.", to.anything)
    getOptimizer, setOptimizer = accessors(optimizer)
    loss = AutoParam("One, or a list with one for each label.", to.anything)
    getLoss, setLoss = accessors(loss)
    loss_weights = AutoParam(
        "The weight of each label's loss.", to.list_of(to.number(0, closed=True))
    )
    getLossWeights, setLossWeights = accessors(loss_weights)
    metrics = AutoParam("Torch: lists of f(output, label). Keras: metrics.", to.anything)
    getMetrics, setMetrics = accessors(metrics)
    callbacks = AutoParam("Keras callbacks, or spark_dl_ml.Callbacks for Torch.", to.anything)
    getCallbacks, setCallbacks = accessors(callbacks)
    feature_cols = AutoParam("A column for each of the model's arguments.", to.list_of(to.text))
    getFeatureCols, setFeatureCols = accessors(feature_cols)
    label_cols = AutoParam("A column for each of the model's outputs.", to.list_of(to.text))
    getLabelCols, setLabelCols = accessors(label_cols)
    label_shapes = AutoParam("Each label's shape, with a leading -1.", to.list_of(row_shape))
    getLabelShapes, setLabelShapes = accessors(label_shapes)
    sample_weight_col = AutoParam("How much each row counts in the loss.", to.text)
    getSampleWeightCol, setSampleWeightCol = accessors(sample_weight_col)
    validation = AutoParam(
        "The fraction of rows to hold out, or a column that marks them.", _validation
    )
    getValidation, setValidation = accessors(validation)
    batch_size = AutoParam("Rows in one worker's batch.", to.whole(1), 32)
    getBatchSize, setBatchSize = accessors(batch_size)
    epochs = AutoParam(
        "Passes over the rows, beyond those of a run that is resumed.", to.whole(1), 1
    )
    getEpochs, setEpochs = accessors(epochs)
    backward_passes_per_step = AutoParam("Batches in one optimizer step.", to.whole(1), 1)
    getBackwardPassesPerStep, setBackwardPassesPerStep = accessors(backward_passes_per_step)
    shuffle = AutoParam("Whether each epoch has a new order of rows.", to.flag, True)
    getShuffle, setShuffle = accessors(shuffle)
    random_seed = AutoParam("0 if unset.", to.whole(0))
    getRandomSeed, setRandomSeed = accessors(random_seed)
    run_id = AutoParam("Names the run's folder in store. A run that is there is resumed.", to.text)
    getRunId, setRunId = accessors(run_id)
    use_gpu = AutoParam("Whether to use a GPU where there is one.", to.flag, True)
    getUseGpu, setUseGpu = accessors(use_gpu)
    verbose = AutoParam("From 0 to 2.", to.verbosity, 1)
    getVerbose, setVerbose = accessors(verbose)

    val_batch_size = IgnoredParam()
    getValBatchSize, setValBatchSize = accessors(val_batch_size)
    shuffle_buffer_size = IgnoredParam()
    getShufflingBufferSize, setShufflingBufferSize = accessors(shuffle_buffer_size)
    partitions_per_process = IgnoredParam(10)
    getPartitionsPerProcess, setPartitionsPerProcess = accessors(partitions_per_process)
    train_reader_num_workers = IgnoredParam(2)
    getTrainReaderNumWorker, setTrainReaderNumWorker = accessors(train_reader_num_workers)
    val_reader_num_workers = IgnoredParam(2)
    getValReaderNumWorker, setValReaderNumWorker = accessors(val_reader_num_workers)
    reader_pool_type = IgnoredParam("thread")
    getReaderPoolType, setReaderPoolType = accessors(reader_pool_type)
    inmemory_cache_all = IgnoredParam(False)
    getInMemoryCacheAll, setInMemoryCacheAll = accessors(inmemory_cache_all)
    compress_sparse_cols = IgnoredParam(False)
    getCompressSparseCols, setCompressSparseCols = accessors(compress_sparse_cols)
    data_module = IgnoredParam()
    getDataModule, setDataModule = accessors(data_module)
    continuous_cols = IgnoredParam()
    getContinuousCols, setContinuousCols = accessors(continuous_cols)
    categorical_cols = IgnoredParam()
    getCategoricalCols, setCategoricalCols = accessors(categorical_cols)
    gradient_compression = AutoParam("Compression.fp16 halves what workers send.", to.anything)
    getGradientCompression, setGradientCompression = accessors(gradient_compression)
    mp_start_method = IgnoredParam()
    getMpStartMethod, setMpStartMethod = accessors(mp_start_method)

    train_steps_per_epoch = AutoParam(
        "Batches of each worker in an epoch. One pass if unset.", to.whole(1)
    )
    getTrainStepsPerEpoch, setTrainStepsPerEpoch = accessors(train_steps_per_epoch)
    validation_steps_per_epoch = AutoParam(
        "The most batches of each worker in a validation.", to.whole(1)
    )
    getValidationStepsPerEpoch, setValidationStepsPerEpoch = accessors(validation_steps_per_epoch)
    transformation_fn = AutoParam(
        "From a pandas frame of one batch to the one to train on. transform does not call it.",
        to.function,
    )
    getTransformationFn, setTransformationFn = accessors(transformation_fn)
    transformation_edit_fields = AutoParam(
        "(name, dtype, shape, nullable) for each field that it adds or changes.",
        to.list_of(to.anything, empty=True),
    )
    getTransformationEditFields, setTransformationEditFields = accessors(transformation_edit_fields)
    transformation_removed_fields = AutoParam(
        "The columns that it reads, and that training does not get.",
        to.list_of(to.text, empty=True),
    )
    getTransformationRemovedFields, setTransformationRemovedFields = accessors(
        transformation_removed_fields
    )


class HorovodTorchParams(HasParams):
    """The Params that Horovod's Torch estimator and model share."""

    input_shapes = AutoParam("Each input's shape, with a leading -1.", to.list_of(row_shape))
    getInputShapes, setInputShapes = accessors(input_shapes)
    loss_constructors = AutoParam("Instead of loss: functions that return the losses.", to.anything)
    getLossConstructors, setLossConstructors = accessors(loss_constructors)


class HorovodKerasParams(HasParams):
    """The Params that Horovod's Keras estimator and model share."""

    custom_objects = AutoParam("Classes and functions by name.", to.keywords, {})
    getCustomObjects, setCustomObjects = accessors(custom_objects)


class HorovodModelParams(HasParams):
    history = AutoParam("The figures of each epoch.", to.anything)
    getHistory, setHistory = accessors(history)
    feature_columns = AutoParam("A column for each of the model's arguments.", to.list_of(to.text))
    getFeatureColumns, setFeatureColumns = accessors(feature_columns)
    label_columns = AutoParam("The labels, whose types the outputs take.", to.list_of(to.text))
    getLabelColumns, setLabelColumns = accessors(label_columns)
    setLabelColoumns = setLabelColumns  # Horovod's spelling.
    run_id = AutoParam("The run that made this model.", to.text)
    getRunId, setRunId = accessors(run_id)
    outputCols = AutoParam("If unset, <label>__output for each label.", to.list_of(to.text))
    setOutputCols = accessors(outputCols)[1]

    def getOutputCols(self) -> list[str]:
        usual = [f"{label}__output" for label in self.getLabelColumns() or ()]
        return self.getOrDefault(self.outputCols) or usual
