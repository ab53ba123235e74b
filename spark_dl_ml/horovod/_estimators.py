"""Horovod's estimators for Torch and Keras: what each translates in its own way."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._keras import stages as keras_stages
from spark_dl_ml._keras.model import custom_object_scope
from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam
from spark_dl_ml._network.framework import load_framework
from spark_dl_ml._torch import stages as torch_stages
from spark_dl_ml._train.trainer import EpochRecord, quality_metrics
from spark_dl_ml.horovod import _params
from spark_dl_ml.horovod._models import KerasModel, TorchModel
from spark_dl_ml.horovod._translation import HorovodEstimator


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

    def _unscale(self, fitted: NetworkModel, workers: int) -> None:
        if workers > 1:
            network = fitted.getModel()
            optimizer = getattr(network.optimizer, "inner_optimizer", network.optimizer)
            optimizer.learning_rate = float(optimizer.learning_rate) / workers
            with self._custom_object_scope():
                fitted._take(network)

    def _model(self, history: list[EpochRecord], labels: list[str]) -> KerasModel:
        # Keras's own history has the rate only if a callback logs it.
        names = [*quality_metrics(history[0]), *["learning_rate"] * bool(self.getCallbacks())]
        by_name = {name: [each.get(name) for each in history] for name in names}
        return KerasModel(history=by_name, custom_objects=self.getCustomObjects())

    def _custom_object_scope(self) -> AbstractContextManager[Any]:
        return custom_object_scope(self.getCustomObjects())
