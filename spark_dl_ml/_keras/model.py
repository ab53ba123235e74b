"""The Spark ML Model for Keras."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from typing_extensions import Unpack

from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._network.framework import load_framework


class KerasModel(NetworkModel):
    """Scores DataFrames with a Keras model.

    `KerasEstimator.fit` returns one, or make one for a model that was trained elsewhere;
    `customObjects` may name what that needs and does not hold. `explainParams()` lists the Params.

    >>> KerasModel(model=compiled_model, task="classification").transform(test)
    """

    _framework = "keras"

    def __init__(
        self,
        *,
        model: Any = None,
        customObjects: Mapping[str, Any] | None = None,
        **params: Unpack[stubs.NetworkModelKeywords],
    ) -> None:
        super().__init__(**params)
        if model is not None:
            with custom_object_scope(customObjects or {}):
                self._take(model)


def custom_object_scope(objects: Mapping[str, Any]) -> AbstractContextManager[Any]:
    load_framework("keras")
    from spark_dl_ml._keras import custom_objects

    return custom_objects.scope(objects)
