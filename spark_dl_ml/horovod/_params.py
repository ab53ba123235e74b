"""Horovod's Params, under its names and with its accessors, and the classes of their values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyspark.sql import SparkSession
from typing_extensions import Self

from spark_dl_ml._cluster import context
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam, HasParams
from spark_dl_ml.horovod._stores import Store

ONLY_KEEPS_THE_BEST = 10**9
"""A patience with which early stopping never stops."""

_IGNORED_BY_BACKEND = (
    *("use_mpi", "use_gloo", "extra_mpi_args", "executable"),
    *("verbose", "stdout", "stderr", "prefix_output_with_timestamp"),
)


class Compression:
    """The values for `gradient_compression`.

    >>> TorchEstimator(gradient_compression=Compression.fp16)
    """

    __module__ = "spark_dl_ml.horovod"

    none = "none"
    fp16 = "fp16"


class SparkBackend:
    """The number of workers, and what else Horovod passed to `horovod.spark.run`.

    >>> TorchEstimator(backend=SparkBackend(num_proc=2))
    """

    __module__ = "spark_dl_ml.horovod"

    def __init__(
        self,
        num_proc: int | None = None,
        env: Mapping[str, str] | None = None,
        *,
        nics: Any = None,
        start_timeout: float | None = None,
        **others: Any,
    ) -> None:
        names = [nics] if isinstance(nics, str) else list(nics or ())
        if env:
            raise ConfigError("SparkBackend cannot set env. Use Spark's spark.executorEnv.NAME.")
        if len(names) > 1:
            raise ConfigError(f"nics has {sorted(names)}, but workers use one interface. Name it.")
        if unknown := sorted(set(others) - set(_IGNORED_BY_BACKEND)):
            raise ConfigError(f"SparkBackend has no arguments {unknown}.")
        self._num_proc, self._ignored = num_proc, sorted(others)
        self._params = {"networkInterface": next(iter(names), None), "timeout": start_timeout}

    def num_processes(self) -> int:
        if self._num_proc:
            return self._num_proc
        spark = SparkSession.active()
        given = context.setting(spark, "spark.default.parallelism")
        return int(given or context.count_slots(spark) or 1)

    def run(self, *args: Any, **kwargs: Any) -> None:
        raise ConfigError("SparkBackend cannot run a function. Use spark_dl_ml.run.")


class IgnoredParam(AutoParam[Any]):
    def __init__(self, default: Any = None, accessor: str = "") -> None:
        doc = "It tuned Horovod's reader or transport, and does nothing."
        super().__init__(doc, to.anything, default, accessor=accessor)


def row_shape(value: Sequence[int]) -> list[int]:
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

    return to.with_types(convert, cls, Any)


def _validation(value: str | float) -> str | float:
    return value if isinstance(value, str) else to.number(0, 1, closed=True)(value)


class HorovodEstimatorParams(stubs.HorovodEstimatorParams, HasParams):
    num_proc = AutoParam("Workers. If unset, spark.default.parallelism.", to.whole(1))
    backend = AutoParam("A SparkBackend, instead of num_proc.", _instance_of(SparkBackend))
    store = AutoParam("A Store, for staged rows and checkpoints.", _instance_of(Store))
    model = AutoParam("The network: an instance.", to.anything)
    optimizer = AutoParam("Its learning rate is multiplied by the number of workers.", to.anything)
    loss = AutoParam("One, or a list with one for each label.", to.anything)
    loss_weights = AutoParam(
        "The weight of each label's loss.", to.list_of(to.number(0, closed=True))
    )
    metrics = AutoParam("Torch: lists of f(output, label). Keras: metrics.", to.anything)
    callbacks = AutoParam("Keras callbacks, or spark_dl_ml.Callbacks for Torch.", to.anything)
    feature_cols = AutoParam("A column for each of the model's arguments.", to.list_of(to.text))
    label_cols = AutoParam("A column for each of the model's outputs.", to.list_of(to.text))
    label_shapes = AutoParam("Each label's shape, with a leading -1.", to.list_of(row_shape))
    sample_weight_col = AutoParam("How much each row counts in the loss.", to.text)
    validation = AutoParam(
        "The fraction of rows to hold out, or a column that marks them.", _validation
    )
    batch_size = AutoParam("Rows in one worker's batch.", to.whole(1), 32)
    epochs = AutoParam(
        "Passes over the rows, beyond those of a run that is resumed.", to.whole(1), 1
    )
    backward_passes_per_step = AutoParam("Batches in one optimizer step.", to.whole(1), 1)
    shuffle = AutoParam("Whether each epoch has a new order of rows.", to.flag, True)
    random_seed = AutoParam("0 if unset.", to.whole(0))
    run_id = AutoParam("Names the run's folder in store. A run that is there is resumed.", to.text)
    use_gpu = AutoParam("Whether to use a GPU where there is one.", to.flag, True)
    verbose = AutoParam("From 0 to 2.", to.verbosity, 1)
    val_batch_size = IgnoredParam()
    shuffle_buffer_size = IgnoredParam(accessor="ShufflingBufferSize")
    partitions_per_process = IgnoredParam(10)
    train_reader_num_workers = IgnoredParam(2, accessor="TrainReaderNumWorker")
    val_reader_num_workers = IgnoredParam(2, accessor="ValReaderNumWorker")
    reader_pool_type = IgnoredParam("thread")
    inmemory_cache_all = IgnoredParam(False, accessor="InMemoryCacheAll")
    compress_sparse_cols = IgnoredParam(False)
    data_module = IgnoredParam()
    continuous_cols = IgnoredParam()
    categorical_cols = IgnoredParam()
    gradient_compression = AutoParam("Compression.fp16 halves what workers send.", to.anything)
    mp_start_method = IgnoredParam()
    train_steps_per_epoch = AutoParam(
        "Batches of each worker in an epoch. One pass if unset.", to.whole(1)
    )
    validation_steps_per_epoch = AutoParam(
        "The most batches of each worker in a validation.", to.whole(1)
    )
    transformation_fn = AutoParam(
        "From a pandas frame of one batch to the one to train on. transform does not call it.",
        to.function,
    )
    transformation_edit_fields = AutoParam(
        "(name, dtype, shape, nullable) for each field that it adds or changes.",
        to.list_of(to.anything, empty=True),
    )
    transformation_removed_fields = AutoParam(
        "The columns that it reads, and that training does not get.",
        to.list_of(to.text, empty=True),
    )


class HorovodTorchParams(HasParams):
    """The Params that Horovod's Torch estimator and model share."""

    input_shapes = AutoParam("Each input's shape, with a leading -1.", to.list_of(row_shape))
    loss_constructors = AutoParam("Instead of loss: functions that return the losses.", to.anything)


class HorovodKerasParams(HasParams):
    """The Params that Horovod's Keras estimator and model share."""

    custom_objects = AutoParam("Classes and functions by name.", to.keywords, {})


class HorovodModelParams(stubs.HorovodModelParams, HasParams):
    history = AutoParam("The figures of each epoch.", to.anything)
    feature_columns = AutoParam("A column for each of the model's arguments.", to.list_of(to.text))
    label_columns = AutoParam("The labels, whose types the outputs take.", to.list_of(to.text))
    run_id = AutoParam("The run that made this model.", to.text)
    outputCols = AutoParam("If unset, <label>__output for each label.", to.list_of(to.text))

    def setLabelColoumns(self, value: Sequence[str]) -> Self:
        """Set `label_columns`. This is Horovod's spelling."""
        return self.setLabelColumns(value)

    def getOutputCols(self) -> list[str]:
        usual = [f"{label}__output" for label in self.getLabelColumns() or ()]
        return self.getOrDefault(self.outputCols) or usual
