"""The base of every task: an estimator and a Model that only set up the general ones."""

from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from pyspark.ml import Model
from pyspark.sql import DataFrame

from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml.estimator import BaseEstimator
from spark_dl_ml._ml.fit.fit import Fit
from spark_dl_ml._ml.fit.sources import Source
from spark_dl_ml._ml.params.auto_param import HasParams
from spark_dl_ml._ml.params.groups import RecoveryParams
from spark_dl_ml._ml.persistence import Persistent, SavedStage
from spark_dl_ml._torch.model import TorchModel
from spark_dl_ml._torch.stages import TorchEstimator

# A task's `model` and `task` mean something else than those of the general stages.
_OTHER_MEANING = ("model", "task")


class FittedTask(Model, Persistent):
    """Holds a `TorchModel`. Only that and its own Params are saved."""

    @cached_property
    def _model(self) -> TorchModel:
        return TorchModel()

    @property
    def history(self) -> list[dict[str, Any]]:
        """A dict for each epoch of its fit, as a `TorchModel` has."""
        return self._model.history

    def getModel(self) -> Any:
        """Return a copy of the network, on the CPU."""
        return self._model.getModel()

    def _contents(self) -> SavedStage:
        return SavedStage(params=self._values_to_save(), stages={"model": self._model})

    def _restore(self, contents: SavedStage) -> None:
        self._model = contents.stages["model"]


class TaskModel(FittedTask):
    """Scores each row with a copy of its `TorchModel` that `_set_up` has prepared."""

    def predict(self, frame: Any) -> Any:
        """Score a pandas DataFrame or one row in this process, as `TorchModel.predict` does."""
        return self._scorer(frame).predict(frame)

    def logModel(self, name: str, dataset: DataFrame | None = None, **options: Any) -> Any:
        """Log an MLflow pyfunc model, as `TorchModel.logModel` does."""
        return self._scorer(dataset).logModel(name, dataset, **options)

    def _set_up(self, scorer: TorchModel) -> None:
        """Set the scorer's other Params. It already has those that it shares with this stage."""

    def _follow_data(self, scorer: TorchModel, data: Any) -> None:
        """Check or adapt to what is scored: a DataFrame of Spark or pandas, one row, or None."""

    def _scorer(self, data: Any) -> TorchModel:
        scorer = _pass_on(self, self._model.copy(), *_OTHER_MEANING)
        self._set_up(scorer)
        self._follow_data(scorer, data)
        return scorer

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return self._scorer(dataset).transform(dataset)


M = TypeVar("M", bound=Model)
P = TypeVar("P", bound=HasParams)


class TaskEstimator(BaseEstimator[M], RecoveryParams, Generic[M]):
    """Fits with a `TorchEstimator` that `_set_up` has prepared.

    `_model_class` is a `TaskModel`, which shows only the Params that it declares, or a subclass of
    `TorchModel`, which shows all of them.
    """

    _framework = "torch"
    _trainer_class: ClassVar[type[TorchEstimator]] = TorchEstimator

    def _set_up(self, trainer: Any, schema: Schema) -> None:
        """Set the trainer's other Params. It already has those that it shares with this stage."""
        raise NotImplementedError

    def _fit_params(self, source: Source) -> TorchEstimator:
        trainer = self._new_trainer()
        self._set_up(trainer, source.schema)
        return trainer

    def _new_trainer(self, *but: str) -> Any:
        return _pass_on(self, self._trainer_class()._resetUid(self.uid), *_OTHER_MEANING, *but)

    def _make_model(self, fit: Fit) -> M:
        if issubclass(self._model_class, TorchModel):
            return super()._make_model(fit)
        model = self._new_model(self._model_class)
        assert isinstance(fit.params, TorchEstimator)
        model._model = fit.params._make_model(fit)
        return model

    def _new_model(self, cls: type[P], *but: str) -> P:
        # As in MLlib, the shared uid lets a map of the estimator's Params apply to the model.
        # Like any fitted model, it may score on another kind of machine than it was trained on.
        return _pass_on(self, cls()._resetUid(self.uid), "device", "precision", *but)


def _pass_on(stage: HasParams, other: P, *but: str) -> P:
    """Give the other a stage's values and defaults, for the Params that both have."""
    for name in filter(other.hasParam, stage._declared_params().keys() - set(but)):
        other._defaultParamMap[other.getParam(name)] = stage._defaultParamMap[stage.getParam(name)]
        other._set(**{name: stage.getOrDefault(name) if stage.isSet(name) else None})
    return other
