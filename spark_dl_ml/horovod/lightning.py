"""Stands in for `horovod.spark.lightning`."""

from typing import Any, ClassVar

from spark_dl_ml._errors import ConfigError, warn
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml.fit.sources import Source
from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam
from spark_dl_ml._network.framework import load_framework
from spark_dl_ml._torch.stages import LightningEstimator
from spark_dl_ml._train.trainer import EpochRecord, quality_metrics
from spark_dl_ml.horovod import _estimators, _models
from spark_dl_ml.horovod._params import ONLY_KEEPS_THE_BEST, IgnoredParam, without_batch_axis

__all__ = ["TorchEstimator", "TorchModel"]

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
_PLAIN_TORCH_PARAMS = (
    *("optimizer", "loss", "loss_constructors", "loss_weights", "metrics"),
    *("label_shapes", "train_minibatch_fn"),
)


class TorchModel(_models.TorchModel):
    """Stands in for `horovod.spark.lightning.TorchModel`, and adds a column `<label>__output`.

    >>> TorchModel(model=module, feature_columns=["x"], input_shapes=[[4]], label_columns=["y"])
    """

    def _prepare(self, scorer: NetworkModel) -> None:
        if not scorer.history:  # A fit has found the inputs' types.
            super()._prepare(scorer)


class TorchEstimator(stubs.HorovodLightningEstimator, _estimators.TorchEstimator):
    """Stands in for `horovod.spark.lightning.TorchEstimator`. A batch is a dict by column.

    >>> TorchEstimator(model=module, num_proc=2, feature_cols=["features"], label_cols=["label"],
    ...                input_shapes=[[-1, 4]], trainer_args={"gradient_clip_val": 1.0})
    """

    _ours: ClassVar[Any] = LightningEstimator

    trainer_args = AutoParam("Keyword arguments for Lightning's Trainer.", to.keywords)
    logger = AutoParam("A logger of Lightning's.", to.anything)
    log_every_n_steps = AutoParam("How often that logger writes.", to.whole(1), 50)
    profiler = AutoParam("A profiler of Lightning's.", to.anything)
    num_gpus = AutoParam("For each worker: 0 or 1.", to.whole(0, 1), accessor="NumGPUs")
    terminate_on_nan = IgnoredParam(False)  # A loss of NaN always ends a fit.
    loader_num_epochs = IgnoredParam()
    debug_data_loader = IgnoredParam(False)
    train_async_data_loader_queue_size = IgnoredParam()
    val_async_data_loader_queue_size = IgnoredParam()

    def _fit_source(self, source: Source, validation: str | float | None) -> Any:
        if self.getModel() is None or hasattr(self.getModel(), "training_step"):
            return super()._fit_source(source, validation)
        plain = self._copyValues(_estimators.TorchEstimator()._resetUid(self.uid))
        plain._is_copy = self._is_copy
        if unused := [
            p.name
            for p in self._paramMap
            if not plain.hasParam(p.name) and self.getOrDefault(p) != self._defaults()[p.name]
        ]:
            warn(f"These do nothing, as model is no LightningModule: {', '.join(unused)}.")
        return plain._fit_source(source, validation)

    def _framework_params(self, workers: int) -> dict[str, Any]:
        load_framework("lightning")
        if unused := [name for name in _PLAIN_TORCH_PARAMS if self.getOrDefault(name)]:
            warn(f"These do nothing, as a LightningModule has its own steps: {', '.join(unused)}.")
        if self.getBackwardPassesPerStep() > 1:
            raise ConfigError(
                "backward_passes_per_step is accumulate_grad_batches in trainer_args here."
            )
        trainer = {"logger": self.getLogger() or False, "profiler": self.getProfiler()}
        trainer |= {"log_every_n_steps": self.getLogEveryNSteps()} | (self.getTrainerArgs() or {})
        halves = "parallelism" in super()._config_fields(workers)
        conventions = _conventions(self._lightning(), workers, halves)
        shapes, gpus = self.getInputShapes(), self.getNumGPUs()
        return ({} if gpus is None else {"device": "cuda" if gpus else "cpu"}) | {
            "trainerParams": trainer,
            "callbacks": [*(self.getCallbacks() or ()), conventions],
            "inputShapes": shapes and list(map(without_batch_axis, shapes)),
        }

    def _added_fields(self) -> list[str]:
        """Name what transformation_fn adds to a batch, beside features, labels and the weight."""
        known = {*self.getFeatureCols(), *super()._targets()}
        return [name for name, *_ in self.getTransformationEditFields() or () if name not in known]

    def _targets(self) -> list[str]:
        return super()._targets() + self._added_fields()

    def _transformation_params(self, schema: Schema) -> dict[str, Any]:
        params = super()._transformation_params(schema)
        return params and params | {"labelCols": self.getLabelCols() + self._added_fields()}

    def _config_fields(self, workers: int) -> dict[str, Any]:
        fields = super()._config_fields(workers) | {"input_names": tuple(self._inputs())}
        # The fit returns the first ModelCheckpoint's best epoch, unless that keeps the latest.
        kind = self._lightning().callbacks.ModelCheckpoint
        first = next((each for each in self.getCallbacks() or () if isinstance(each, kind)), None)
        if first is not None and first.monitor not in (None, "step", "epoch"):
            fields |= {"monitor": first.monitor, "greater_is_better": first.mode == "max"}
            fields["patience"] = ONLY_KEEPS_THE_BEST
        return fields

    def _lightning(self) -> Any:
        """Import the Lightning package that the model is written for."""
        from spark_dl_ml._torch.lightning.assembly import package_of

        return package_of(self.getModel())

    def _model(self, fitted: NetworkModel, history: list[EpochRecord], workers: int) -> TorchModel:
        return TorchModel(input_shapes=self.getInputShapes(), history=quality_metrics(history[-1]))


def _conventions(lightning: Any, workers: int, halves_gradients: bool) -> Any:
    """Make the callback that treats a module's optimizers and gradients as Horovod does."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    class Conventions(lightning.Callback):
        def on_fit_start(self, trainer: Any, _: Any) -> None:
            """Multiply the learning rates. A checkpoint's own replace them afterwards."""
            for group in (group for each in trainer.optimizers for group in each.param_groups):
                group.update({name: group[name] * workers for name in _RATES if name in group})
            for config in trainer.lr_scheduler_configs:
                if hasattr(config.scheduler, "base_lrs"):
                    config.scheduler.base_lrs = [workers * lr for lr in config.scheduler.base_lrs]
            if halves_gradients and trainer.world_size > 1:
                trainer.model.register_comm_hook(None, fp16_compress_hook)

    return Conventions()
