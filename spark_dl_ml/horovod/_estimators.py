"""Horovod's estimators. Each turns its Params into those of one of ours, which does the fit."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import pandas as pd
from pyspark.ml import Estimator
from pyspark.ml.param import Param
from pyspark.sql import DataFrame, SparkSession, functions
from typing_extensions import Self

from spark_dl_ml._errors import ConfigError, DataError, TrainingError, warn
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._keras import stages as keras_stages
from spark_dl_ml._keras.model import custom_object_scope
from spark_dl_ml._ml.estimator import NetworkEstimator
from spark_dl_ml._ml.fit.sources import FrameSource, ParquetSource, Source
from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam
from spark_dl_ml._ml.persistence import HoldsObjects
from spark_dl_ml._network.framework import load_framework
from spark_dl_ml._storage import store
from spark_dl_ml._torch import stages as torch_stages
from spark_dl_ml._train.checkpoints import CheckpointFolder
from spark_dl_ml._train.config import Parallelism
from spark_dl_ml._train.trainer import EpochRecord, quality_metrics
from spark_dl_ml.horovod import _params
from spark_dl_ml.horovod._models import HorovodModel, KerasModel, TorchModel
from spark_dl_ml.horovod._params import SparkBackend

# Errors name our Params. Where Horovod's keyword is quite different, a line is added that gives it.
_KEYWORDS = {
    "accumulationSteps": "backward_passes_per_step",
    "checkpointPath": "store",
    "earlyStoppingMetric": "checkpoint_callback's monitor",
    "networkInterface": "nics",
    "numWorkers": "num_proc",
    "preprocess": "transformation_fn",
    "trainStep": "train_minibatch_fn",
    "trainerParams": "trainer_args",
    "weightCol": "sample_weight_col",
}


@dataclass(frozen=True, kw_only=True)
class _Transformation:
    """`transformation_fn` as a `preprocess` that also makes the labels. No Model keeps it."""

    function: Callable[[pd.DataFrame], Any]
    inputs: Sequence[str]
    targets: Sequence[str]
    """The labels and the weight."""
    labelCols: Sequence[str]
    """Those of them that are columns."""
    edited: dict[str, tuple[Any, Any]]
    """By field, its dtype and shape."""

    def __call__(self, columns: dict[str, Any]) -> dict[int | str, np.ndarray]:
        cells = {name: list(each) if np.ndim(each[0]) else each for name, each in columns.items()}
        frame = self.function(pd.DataFrame(cells))
        returned: Any = getattr(frame, "keys", tuple)()
        if missing := [name for name in (*self.inputs, *self.targets) if name not in returned]:
            raise ConfigError(
                f"transformation_fn must return a pandas DataFrame with the columns {missing} too."
            )
        inputs = (self._array(name, frame[name]) for name in self.inputs)
        by_place: dict[Any, Any] = {
            i: x[:, None] if x.ndim == 1 else x for i, x in enumerate(inputs)
        }
        return by_place | {name: self._array(name, frame[name]) for name in self.targets}

    def _array(self, name: str, cells: Any) -> np.ndarray:
        dtype, shape = self.edited.get(name, (None, None))
        array = np.array(list(cells), dtype)
        return array if shape is None or None in shape else array.reshape(len(array), *shape)


M = TypeVar("M", bound=HorovodModel)


class HorovodEstimator(Estimator[M], _params.HorovodEstimatorParams, HoldsObjects, Generic[M]):
    _ours: ClassVar[type[NetworkEstimator]]
    _required: ClassVar[tuple[str, ...]] = ("model", "feature_cols", "label_cols")
    _is_copy = False

    def copy(self, extra: dict[Param, Any] | None = None) -> Self:
        copied = super().copy(extra)
        copied._is_copy = self.run_id not in (extra or {})
        return copied

    def fit(self, df: DataFrame, params: Any = None) -> Any:
        """Train on `df`. This is Spark's own `fit`, under Horovod's name for the DataFrame."""
        return super().fit(df, params)

    def fit_on_parquet(self, params: dict[Param, Any] | None = None, dataset_idx: Any = None) -> M:
        """Train on the Parquet at the store's train path. With `validation`, hold out that at its
        val path."""
        own, spark = self.copy(params) if params else self, SparkSession.active()
        if (place := own.getStore()) is None:
            raise ConfigError("fit_on_parquet needs a store. Set one, from Store.create(prefix).")
        train = place.get_train_data_path(dataset_idx)
        if not own.getValidation():
            source = ParquetSource(spark, place._locate(train))
            return own._fit_source(source, None)
        mark, paths = f"held_out_{uuid.uuid4().hex}", (train, place.get_val_data_path(dataset_idx))
        first, second = (
            spark.read.parquet(path).withColumn(mark, functions.lit(held_out))
            for held_out, path in enumerate(paths)
        )
        return own._fit_source(FrameSource(first.unionByName(second)), mark)

    def _fit(self, dataset: DataFrame) -> M:
        return self._fit_source(FrameSource(dataset), self.getValidation())

    def _fit_source(self, source: Source, validation: str | float | None) -> M:
        try:
            return self._translate_and_fit(source, validation)
        except (ConfigError, DataError, TrainingError) as error:
            message, *rest = error.args
            if pairs := [f"{ours} is {its}" for ours, its in _KEYWORDS.items() if ours in message]:
                error.args = (f"{message}\nIn Horovod's keywords, {', '.join(pairs)}.", *rest)
            raise

    def _translate_and_fit(self, source: Source, validation: str | float | None) -> M:
        for name in self._required:
            if self.getOrDefault(name) is None:
                raise ConfigError(f"{name} is required.")
        if self.getBackend() and self.getNumProc():
            raise ConfigError("Both backend and num_proc are set. Set one of them to None.")
        backend = self.getBackend() or SparkBackend(self.getNumProc())
        self._warn_of_ignored(backend)
        workers, passes = backend.num_processes(), self.getBackwardPassesPerStep()
        run_id = self._run_id()
        where, done = self._in_store(run_id)
        steps = self.getTrainStepsPerEpoch()
        params = {
            "model": self.getModel(),
            "featuresCols": self.getFeatureCols(),
            "labelCols": self.getLabelCols(),
            "weightCol": self.getSampleWeightCol(),
            "validationIndicatorCol": validation if isinstance(validation, str) else None,
            "validationFraction": None if isinstance(validation, str) else validation or None,
            "numWorkers": workers,
            "batchSize": self.getBatchSize() * workers * passes,
            "epochs": done + self.getEpochs(),
            "stepsPerEpoch": steps and -(-steps // passes),
            "shuffle": self.getShuffle(),
            "seed": self.getRandomSeed(),
            "device": "auto" if self.getUseGpu() else "cpu",
            "verbose": self.getVerbose(),
            "task": "raw",
            "predictionCol": f"output_{uuid.uuid4().hex}",
        }
        params |= where | backend._params | self._framework_params(workers)
        ours = self._ours()._set(**params | self._transformation_params(source.schema))
        conventions = {"preprocess_is_for_fit": True, "weighs_metrics": False}
        ours._config_fields = self._config_fields(workers) | conventions
        try:
            fitted = ours._fit_source(source)
            if len(fitted.history) == done:
                raise ConfigError("A callback has ended that run.")
        except ConfigError as error:
            if not done:
                raise
            raise ConfigError(
                f"run_id {run_id!r} resumes only with its own rows, batch_size and num_proc. "
                f"Otherwise start a new run, from the earlier model's getModel(). {error}"
            ) from error
        if fitted.isSet("preprocess"):  # As under Horovod, transform takes the columns as they are.
            shapes = [each["shape"] for each in fitted._inputs]
            fitted.setParams(preprocess=None, featuresCols=[*self._inputs()], inputShapes=shapes)
        model = self._model(fitted, fitted.history[done:], workers)._resetUid(self.uid)
        model._adopt(fitted, self._inputs(), self.getLabelCols(), source.schema)
        return model.setRunId(run_id)

    def _inputs(self) -> list[str]:
        removed = self.getTransformationRemovedFields() or ()
        return [name for name in self.getFeatureCols() if name not in removed]

    def _targets(self) -> list[str]:
        return self.getLabelCols() + list(filter(None, [self.getSampleWeightCol()]))

    def _transformation_params(self, schema: Schema) -> dict[str, Any]:
        edited = self.getTransformationEditFields() or ()
        removed = self.getTransformationRemovedFields() or ()
        if not (self.isSet(self.transformation_fn) or edited or removed):
            return {}
        function = _Transformation(
            function=self.getOrDefault("transformation_fn") or pd.DataFrame,
            inputs=self._inputs(),
            targets=self._targets(),
            labelCols=list(filter(schema.has, self._targets())),
            edited={name: (dtype, shape) for name, dtype, shape, *_ in edited},
        )
        for name in function.edited.keys() - {*function.inputs, *function.targets}:
            warn(f"transformation_edit_fields has {name!r}, which is in no list of columns.")
        made = (name for name in function.edited if not schema.has(name))
        read = dict.fromkeys([*self.getFeatureCols(), *removed]).keys() - {*made}
        return {"preprocess": function, "featuresCols": sorted(read)}

    def _config_fields(self, workers: int) -> dict[str, Any]:
        """Return what our estimators have no Param for."""
        steps, given = self.getValidationStepsPerEpoch(), self.getGradientCompression()
        fields = {"validation_steps": steps and -(-steps // self.getBackwardPassesPerStep())}
        kind = str(getattr(given, "__name__", given)).lower().removesuffix("compressor")
        if kind not in ("none", "fp16"):
            warn(f"gradient_compression does nothing as {given!r}. Use Compression.fp16.")
        return fields | ({"parallelism": Parallelism(compression=kind)} if kind == "fp16" else {})

    def _run_id(self) -> str:
        """Name the run. The points of a grid, which are copies, each get one of their own."""
        given, fresh = self.getRunId(), uuid.uuid4().hex[:12]
        return given if given and not self._is_copy else f"{given or self._framework}_{fresh}"

    def _in_store(self, run_id: str) -> tuple[dict[str, Any], int]:
        """Return our Params for the store, and the epochs that this run has behind it."""
        if (place := self.getStore()) is None:
            return {}, 0
        path, options, latest = place.get_checkpoint_path(run_id), place.storage_options, None
        if path:
            folder = store.FileStore(place._locate(path), "store")
            latest = CheckpointFolder(store=folder).latest()
        # As URLs, since a store's plain path is local, whatever Spark's default file system is.
        where = {"storePath": place.get_full_path(place.prefix_path), "storageOptions": options}
        where["checkpointPath"] = path and place.get_full_path(path)
        where["forceResume"] = bool(path)  # Horovod goes on with a run_id, whatever model holds.
        return where, latest.epoch if latest else 0

    def _warn_of_ignored(self, backend: SparkBackend) -> None:
        ignored = [
            param.name
            for param, value in self._paramMap.items()
            if isinstance(param, _params.IgnoredParam) and value != param.default
        ]
        if names := sorted(ignored) + backend._ignored:
            warn(f"These tuned Horovod's reader or transport, and do nothing: {', '.join(names)}.")

    def _values_to_save(self) -> dict[str, Any]:
        values = super()._values_to_save()
        return {name: each for name, each in values.items() if name not in ("store", "backend")}

    def _framework_params(self, workers: int) -> dict[str, Any]:
        raise NotImplementedError

    def _model(self, fitted: NetworkModel, history: list[EpochRecord], workers: int) -> M:
        raise NotImplementedError


class TorchEstimator(
    stubs.HorovodTorchEstimator, HorovodEstimator[TorchModel], _params.HorovodTorchParams
):
    """Stands in for `horovod.spark.torch.TorchEstimator`. `explainParams()` lists the keywords.

    >>> TorchEstimator(model=network, optimizer=optimizer, loss=loss, num_proc=2,
    ...                feature_cols=["features"], input_shapes=[[-1, 4]], label_cols=["label"])
    """

    __module__ = "spark_dl_ml.horovod"
    _framework, _ours = "torch", torch_stages.TorchEstimator

    train_minibatch_fn = AutoParam("Computes one batch's loss and gradient.", to.function)

    def _framework_params(self, workers: int) -> dict[str, Any]:
        load_framework("torch")
        from spark_dl_ml.horovod import _torch_conventions as conventions

        count = len(self.getLabelCols())
        given = conventions.losses(self.getLoss(), self.getLossConstructors())
        losses = list(given) if isinstance(given, list | tuple) else [given]
        losses *= count if len(losses) == 1 else 1
        shapes: list[Any] = [*(self.getLabelShapes() or ())] or [None] * count
        if {len(losses), len(shapes)} != {count}:
            raise ConfigError(f"loss and label_shapes must each suit the {count} label_cols.")
        weighted, inputs = bool(self.getSampleWeightCol()), self.getInputShapes()
        losses = [conventions.Loss(*pair, weighted) for pair in zip(losses, shapes, strict=True)]
        weights = self.getLossWeights() or [1 / count] * count
        objective: dict[str, Any] = {"loss": losses, "lossWeights": weights}
        if function := self.getOrDefault("train_minibatch_fn"):
            objective = {"trainStep": conventions.Minibatch(function, losses, weights, weighted)}
        return objective | {
            "optimizer": conventions.scaled(self.getOptimizer(), workers),
            "accumulationSteps": self.getBackwardPassesPerStep(),
            "metrics": conventions.metrics(self.getMetrics() or (), shapes),
            "callbacks": self.getCallbacks(),
            "inputShapes": inputs and list(map(_params.without_batch_axis, inputs)),
            "inputTypes": ["float32"] * len(self._inputs()),
        }

    def _model(self, fitted: NetworkModel, history: list[EpochRecord], workers: int) -> TorchModel:
        from spark_dl_ml.horovod import _torch_conventions as conventions

        labels = [head.label for head in fitted._heads if head.label]
        model = TorchModel(input_shapes=self.getInputShapes(), loss=self.getLoss())
        model._keep_optimizer(self.getOptimizer(), self.getModel())
        return model.setHistory(conventions.history(history, labels, len(self.getMetrics() or ())))


@dataclass
class BestModelCheckpoint:
    """As `checkpoint_callback`, it has the fit return the epoch with the best `monitor`.

    >>> KerasEstimator(checkpoint_callback=BestModelCheckpoint(monitor="val_loss"))
    """

    __module__ = "spark_dl_ml.horovod"

    monitor: str = "val_loss"
    verbose: int = 0
    save_weights_only: bool = False
    mode: str = "auto"
    save_freq: str = "epoch"
    save_best_only: ClassVar[bool] = True


class KerasEstimator(
    stubs.HorovodKerasEstimator, HorovodEstimator[KerasModel], _params.HorovodKerasParams
):
    """Stands in for `horovod.spark.keras.KerasEstimator`. `explainParams()` lists the keywords.

    >>> KerasEstimator(model=compiled_model, loss="mse", feature_cols=["x"], label_cols=["y"])
    """

    __module__ = "spark_dl_ml.horovod"
    _framework, _ours = "keras", keras_stages.KerasEstimator
    _required = (*HorovodEstimator._required, "loss")

    checkpoint_callback = AutoParam("A BestModelCheckpoint, or a ModelCheckpoint.", to.anything)
    backend_env = _params.IgnoredParam()

    def _framework_params(self, workers: int) -> dict[str, Any]:
        load_framework("keras")
        from spark_dl_ml.horovod import _keras_conventions as conventions

        optimizer = self.getOptimizer() or getattr(self.getModel(), "optimizer", None)
        return {
            "optimizer": optimizer,
            "accumulationSteps": self.getBackwardPassesPerStep(),
            "learningRate": conventions.scaled_rate(optimizer, workers),
            "loss": self.getLoss(),
            "lossWeights": self.getLossWeights(),
            "metrics": conventions.metrics(self.getMetrics() or []),
            "customObjects": self.getCustomObjects(),
            **conventions.callbacks(self.getCallbacks() or [], self.getCheckpointCallback()),
        }

    def _inputs(self) -> list[str]:
        """List the features in the order of the model's inputs, if they have those names."""
        given, declared = super()._inputs(), [each.name for each in self._declared_inputs()]
        is_transformed = self.isSet(self.transformation_fn)
        return declared if is_transformed and set(declared) == set(given) else given

    def _declared_inputs(self) -> list[Any]:
        return load_framework("keras").declared_inputs(self.getModel(), len(super()._inputs()))

    def _transformation_params(self, schema: Schema) -> dict[str, Any]:
        params = super()._transformation_params(schema)
        return params and params | {"inputShapes": [e.shape for e in self._declared_inputs()]}

    def _config_fields(self, workers: int) -> dict[str, Any]:
        shapes = [tuple(_params.without_batch_axis(each)) for each in self.getLabelShapes() or ()]
        if shapes and len(shapes) != len(self.getLabelCols()):
            raise ConfigError("label_shapes must have a shape for each of label_cols.")
        return super()._config_fields(workers) | {"label_shapes": tuple(shapes) or None}

    def _model(self, fitted: NetworkModel, history: list[EpochRecord], workers: int) -> KerasModel:
        if workers > 1:  # The network carries its optimizer, which gets its own rate back.
            network = fitted.getModel()
            optimizer = getattr(network.optimizer, "inner_optimizer", network.optimizer)
            optimizer.learning_rate = float(optimizer.learning_rate) / workers
            with self._custom_object_scope():
                fitted._take(network)
        # Keras's own history has the rate only if a callback logs it.
        names = [*quality_metrics(history[0]), *["learning_rate"] * bool(self.getCallbacks())]
        by_name = {name: [each.get(name) for each in history] for name in names}
        return KerasModel(history=by_name, custom_objects=self.getCustomObjects())

    def _custom_object_scope(self) -> AbstractContextManager[Any]:
        return custom_object_scope(self.getCustomObjects())
