"""The Spark ML stages for Keras."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from typing_extensions import Self, Unpack

from spark_dl_ml._ml.estimator import NetworkEstimator
from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._ml.params.frameworks import KerasParams
from spark_dl_ml._ml.params.groups import StepParams
from spark_dl_ml._ml.params.keywords import KerasKeywords, ModelKeywords
from spark_dl_ml._network.framework import load_framework


class KerasModel(NetworkModel):
    """Scores DataFrames with a Keras model.

    `KerasEstimator.fit` returns one, or make one for a model that was trained elsewhere;
    `customObjects` may name what that needs and does not hold. `explainParams()` lists the Params.

    >>> KerasModel(model=compiled_model, task="classification").transform(test)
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


class KerasEstimator(NetworkEstimator[KerasModel], StepParams, KerasParams):
    """Trains a Keras 3 model on a DataFrame, on one Spark worker or many.

    `model` is required, and `loss` unless it is compiled. It reads the columns `features` and
    `label`, and `fit` returns a `KerasModel`. `explainParams()` lists the Params.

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

    def _custom_object_scope(self) -> AbstractContextManager[Any]:
        return custom_object_scope(self.getCustomObjects())


def custom_object_scope(objects: Mapping[str, Any]) -> AbstractContextManager[Any]:
    load_framework("keras")
    from spark_dl_ml._keras import custom_objects

    return custom_objects.scope(objects)
