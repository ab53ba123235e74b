"""The Spark ML stages for Keras."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from typing_extensions import Self, Unpack

from spark_dl_ml._core.framework import load_framework
from spark_dl_ml._fit.fit import Fit
from spark_dl_ml._fit.workspace import Workspace
from spark_dl_ml._ml.estimator import NetworkEstimator
from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._ml.persistence import SavedStage
from spark_dl_ml._params.frameworks import KerasParams
from spark_dl_ml._params.keywords import KerasKeywords, ModelKeywords
from spark_dl_ml._sources.source import Source


class KerasModel(NetworkModel):
    """Scores DataFrames with a Keras model.

    `KerasEstimator.fit` returns one. For a model that was trained elsewhere, make one with
    `KerasModel(model=net, task="classification")`; `customObjects` may name what that model needs
    and does not hold. `explainParams()` lists the Params.
    """

    _framework = "keras"
    _other_arguments = ("model", "customObjects")

    def __init__(
        self,
        *,
        model: Any = None,
        customObjects: Mapping[str, Any] | None = None,
        **params: Unpack[ModelKeywords],
    ) -> None:
        super().__init__(**params)
        if model is not None:
            with custom_object_scope(customObjects or {}):
                self._take(model)


class KerasEstimator(NetworkEstimator[KerasModel], KerasParams):
    """Trains a Keras 3 model on a DataFrame, on one Spark worker or many.

    `model` is required, and `loss` unless it is compiled; `explainParams()` lists the other Params.

    >>> net = KerasEstimator(model=compiled_model, numWorkers=2)
    >>> net.fit(train).transform(test)
    """

    _framework = "keras"
    _model_class = KerasModel

    def __init__(self, **params: Unpack[KerasKeywords]) -> None:
        super().__init__()
        self._set(**params)

    def setParams(self, **params: Unpack[KerasKeywords]) -> Self:
        """Set several Params by name."""
        return self._set(**params)

    def _prepare(self, source: Source, workspace: Workspace, alone: bool) -> Fit:
        with custom_object_scope(self.getCustomObjects()):
            return super()._prepare(source, workspace, alone)

    def _contents(self) -> SavedStage:
        with custom_object_scope(self.getCustomObjects()):
            return super()._contents()


def custom_object_scope(objects: Mapping[str, Any]) -> AbstractContextManager[Any]:
    load_framework("keras")
    from spark_dl_ml._keras import custom_objects

    return custom_objects.scope(objects)
