"""The Spark ML Estimator for Keras."""

from contextlib import AbstractContextManager
from typing import Any

from spark_dl_ml._keras.model import KerasModel, custom_object_scope
from spark_dl_ml._ml.estimator import NetworkEstimator
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.groups import KerasParams, StepParams


class KerasEstimator(stubs.KerasEstimator, NetworkEstimator[KerasModel], StepParams, KerasParams):
    """Trains a Keras 3 model on a DataFrame, on one Spark worker or many.

    `model` is required, and `loss` unless it is compiled. It reads the columns `features` and
    `label`, and `fit` returns a `KerasModel`. `explainParams()` lists the Params.

    >>> net = KerasEstimator(model=compiled_model, numWorkers=2)
    >>> net.fit(train).transform(test)
    """

    _framework = "keras"
    _model_class = KerasModel

    def _custom_object_scope(self) -> AbstractContextManager[Any]:
        return custom_object_scope(self.getCustomObjects())
