"""Turns Horovod's Params into those of our estimators, and has these fit."""

import uuid
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from pyspark.ml import Estimator
from pyspark.ml.param import Param
from pyspark.sql import DataFrame, SparkSession, functions
from typing_extensions import Self, Unpack

from spark_dl_ml._core.framework import EpochRecord, load_framework
from spark_dl_ml._errors import ConfigError, warn
from spark_dl_ml._keras import stages as keras_stages
from spark_dl_ml._ml.estimator import NetworkEstimator
from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._ml.persistence import HoldsObjects
from spark_dl_ml._params import converters as to
from spark_dl_ml._params.auto_param import AutoParam, accessors
from spark_dl_ml._sources.dataframe import FrameSource
from spark_dl_ml._sources.parquet import ParquetSource
from spark_dl_ml._sources.source import Source
from spark_dl_ml._storage import store
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._torch import stages as torch_stages
from spark_dl_ml._train.checkpoints import CheckpointFolder
from spark_dl_ml._train.epoch_timer import quality_metrics
from spark_dl_ml.horovod import _params
from spark_dl_ml.horovod._keywords import HorovodKerasKeywords, HorovodTorchKeywords
from spark_dl_ml.horovod._models import HorovodModel, KerasModel, TorchModel
from spark_dl_ml.horovod._places import SparkBackend

M = TypeVar("M", bound=HorovodModel)


class HorovodEstimator(Estimator[M], _params.HorovodEstimatorParams, HoldsObjects, Generic[M]):
    _ours: ClassVar[type[NetworkEstimator]]
    _is_copy = False

    def setParams(self, **params: Any) -> Self:
        """Set several Params by name."""
        return self._set(**params)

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
            source = ParquetSource(spark, Location.of(train, place.storage_options))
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
        for name in ("model", "loss", "feature_cols", "label_cols"):
            if self.getOrDefault(name) is None:
                raise ConfigError(f"{name} is required.")
        if self.getBackend() and self.getNumProc():
            raise ConfigError("Both backend and num_proc are set. Set one of them to None.")
        backend = self.getBackend() or SparkBackend(self.getNumProc())
        self._warn_of_ignored(backend)
        workers, passes = backend.num_processes(), self.getBackwardPassesPerStep()
        run_id = self._run_id()
        where, done = self._in_store(run_id)
        ours = self._ours().setParams(  # type: ignore[attr-defined]
            model=self.getModel(),
            featuresCols=self.getFeatureCols(),
            labelCols=self.getLabelCols(),
            weightCol=self.getSampleWeightCol(),
            validationIndicatorCol=validation if isinstance(validation, str) else None,
            validationFraction=None if isinstance(validation, str) else validation or None,
            numWorkers=workers,
            batchSize=self.getBatchSize() * workers * passes,
            accumulationSteps=passes,
            epochs=done + self.getEpochs(),
            shuffle=self.getShuffle(),
            seed=self.getRandomSeed(),
            device="auto" if self.getUseGpu() else "cpu",
            verbose=self.getVerbose(),
            task="raw",
            predictionCol=f"output_{uuid.uuid4().hex}",
            **where | backend._params | self._framework_params(workers),
        )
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
        self._unscale(fitted, workers)
        labels = [head.label for head in fitted._heads if head.label]
        model = self._model(fitted.history[done:], labels)._resetUid(self.uid)
        model._adopt(fitted, self.getFeatureCols(), self.getLabelCols(), source.schema)
        return model.setRunId(run_id)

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
            folder = store.FileStore(Location.of(path, options), "store")
            latest = CheckpointFolder(store=folder).latest()
        where = {"storePath": place.prefix_path, "storageOptions": options, "checkpointPath": path}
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

    def _unscale(self, fitted: NetworkModel, workers: int) -> None:
        """Put the learning rate back, if the network carries its optimizer."""

    def _model(self, history: list[EpochRecord], labels: list[str]) -> M:
        raise NotImplementedError


class TorchEstimator(HorovodEstimator[TorchModel], _params.HorovodTorchParams):
    """Stands in for `horovod.spark.torch.TorchEstimator`. `explainParams()` lists the keywords.

    >>> TorchEstimator(model=network, optimizer=optimizer, loss=loss, num_proc=2,
    ...                feature_cols=["features"], input_shapes=[[-1, 4]], label_cols=["label"])
    """

    __module__ = "spark_dl_ml.horovod"
    _framework, _ours = "torch", torch_stages.TorchEstimator

    train_minibatch_fn = _params.refused("Write the loop yourself, and give it to spark_dl_ml.run.")
    getTrainMinibatchFn, setTrainMinibatchFn = accessors(train_minibatch_fn)

    def __init__(self, **params: Unpack[HorovodTorchKeywords]) -> None:
        super().__init__()
        self._set(**params)

    def _framework_params(self, workers: int) -> dict[str, Any]:
        load_framework("torch")
        from spark_dl_ml.horovod import _torch_conventions as conventions

        count, given = len(self.getLabelCols()), self.getLoss()
        losses = list(given) if isinstance(given, list | tuple) else [given]
        losses *= count if len(losses) == 1 else 1
        shapes: list[Any] = [*(self.getLabelShapes() or ())] or [None] * count
        if {len(losses), len(shapes)} != {count}:
            raise ConfigError(f"loss and label_shapes must each suit the {count} label_cols.")
        weighted, inputs = bool(self.getSampleWeightCol()), self.getInputShapes()
        return {
            "optimizer": conventions.scaled(self.getOptimizer(), workers),
            "loss": [
                conventions.Loss(*pair, weighted) for pair in zip(losses, shapes, strict=True)
            ],
            "lossWeights": self.getLossWeights() or [1 / count] * count,
            "metrics": conventions.metrics(self.getMetrics() or (), shapes),
            "callbacks": self.getCallbacks(),
            "inputShapes": inputs and list(map(_params.without_batch_axis, inputs)),
            "inputTypes": ["float32"] * len(self.getFeatureCols()),
        }

    def _model(self, history: list[EpochRecord], labels: list[str]) -> TorchModel:
        from spark_dl_ml.horovod import _torch_conventions as conventions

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


class KerasEstimator(HorovodEstimator[KerasModel], _params.HorovodKerasParams):
    """Stands in for `horovod.spark.keras.KerasEstimator`. `explainParams()` lists the keywords.

    >>> KerasEstimator(model=compiled_model, loss="mse", feature_cols=["x"], label_cols=["y"])
    """

    __module__ = "spark_dl_ml.horovod"
    _framework, _ours = "keras", keras_stages.KerasEstimator

    checkpoint_callback = AutoParam("A BestModelCheckpoint, or a ModelCheckpoint.", to.anything)
    getCheckpointCallback, setCheckpointCallback = accessors(checkpoint_callback)
    label_shapes = _params.refused("Labels get the shape of their output. Reshape in the loss.")
    backend_env = _params.IgnoredParam()
    getBackendEnv, setBackendEnv = accessors(backend_env)

    def __init__(self, **params: Unpack[HorovodKerasKeywords]) -> None:
        super().__init__()
        self._set(**params)

    def _framework_params(self, workers: int) -> dict[str, Any]:
        load_framework("keras")
        from spark_dl_ml.horovod import _keras_conventions as conventions

        optimizer = self.getOptimizer() or getattr(self.getModel(), "optimizer", None)
        return {
            "optimizer": optimizer,
            "learningRate": conventions.scaled_rate(optimizer, workers),
            "loss": self.getLoss(),
            "lossWeights": self.getLossWeights(),
            "metrics": conventions.metrics(self.getMetrics() or []),
            "customObjects": self.getCustomObjects(),
            **conventions.callbacks(self.getCallbacks() or [], self.getCheckpointCallback()),
        }

    def _unscale(self, fitted: NetworkModel, workers: int) -> None:
        if workers > 1:
            network = fitted.getModel()
            optimizer = getattr(network.optimizer, "inner_optimizer", network.optimizer)
            optimizer.learning_rate = float(optimizer.learning_rate) / workers
            with self._custom_object_scope():
                fitted._take(network)

    def _model(self, history: list[EpochRecord], labels: list[str]) -> KerasModel:
        by_name = {
            name: [each.get(name) for each in history] for name in quality_metrics(history[0])
        }
        return KerasModel(history=by_name, custom_objects=self.getCustomObjects())

    def _custom_object_scope(self) -> AbstractContextManager[Any]:
        return keras_stages.custom_object_scope(self.getCustomObjects())
