"""The base of every task: an estimator and a Model that only set up the general ones."""

from typing import Any, ClassVar, Generic, TypeVar

import pandas as pd
from pyspark.ml import Model
from pyspark.ml.param import Params
from pyspark.sql import DataFrame

from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml.estimator import BaseEstimator
from spark_dl_ml._ml.fit.fit import Fit
from spark_dl_ml._ml.fit.sources import Source
from spark_dl_ml._ml.params.groups import RecoveryParams
from spark_dl_ml._ml.persistence import Persistent, SavedStage
from spark_dl_ml._torch.model import TorchModel
from spark_dl_ml._torch.stages import TorchEstimator


class TaskModel(Model, Persistent):
    """Holds a `TorchModel`, and scores with a copy of it that `_set_up` has prepared.

    Only its own Params and the `TorchModel` that it holds are saved, and not what `_set_up` adds.
    """

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        self._model = TorchModel()

    def getModel(self) -> Any:
        """Return a copy of the network, on the CPU."""
        return self._model.getModel()

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Score a pandas DataFrame in this process, and return the output columns."""
        return self._scorer().predict(frame)

    def logModel(self, name: str, **options: Any) -> Any:
        """Log an MLflow pyfunc model, as `TorchModel.logModel` does."""
        return self._scorer().logModel(name, **options)

    def _set_up(self, scorer: TorchModel) -> None:
        """Set the scorer's other Params. It already has those that it shares with this stage."""

    def _scorer(self) -> TorchModel:
        scorer = self._model.copy()
        scorer._set(**_shared_values(self, scorer))
        self._set_up(scorer)
        return scorer

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return self._scorer().transform(dataset)

    def _contents(self) -> SavedStage:
        return SavedStage(params=self._values_to_save(), stages={"model": self._model})

    def _restore(self, contents: SavedStage) -> None:
        self._model = contents.stages["model"]


M = TypeVar("M", bound=Model)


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
        trainer = self._trainer_class()._resetUid(self.uid)
        trainer._set(**_shared_values(self, trainer))
        self._set_up(trainer, source.schema)
        return trainer

    def _make_model(self, fit: Fit) -> M:
        if issubclass(self._model_class, TorchModel):
            return super()._make_model(fit)
        # As in MLlib, the shared uid lets a map of the estimator's Params apply to the model.
        model = self._model_class()._resetUid(self.uid)
        assert isinstance(fit.params, TorchEstimator)
        model._model = fit.params._make_model(fit)
        # Like any fitted model, it may score on another kind of machine than it was trained on.
        values = _shared_values(self, model)
        return model._set(**{n: v for n, v in values.items() if n not in ("device", "precision")})


def _shared_values(stage: Params, other: Params) -> dict[str, Any]:
    """Return a stage's values, defaults included, for the Params that the other has too."""
    values = stage.extractParamMap().items()
    return {param.name: value for param, value in values if other.hasParam(param.name)}
