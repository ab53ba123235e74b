"""The Spark ML Estimator for PyTorch."""

from typing_extensions import Self, Unpack

from spark_dl_ml._ml.estimator import NetworkEstimator
from spark_dl_ml._ml.params.frameworks import TorchParams
from spark_dl_ml._ml.params.groups import StepParams
from spark_dl_ml._ml.params.keywords import TorchKeywords
from spark_dl_ml._torch.model import TorchModel


class TorchEstimator(NetworkEstimator[TorchModel], StepParams, TorchParams):
    """Trains a PyTorch network on a DataFrame, on one Spark worker or many.

    `model` is required, and `loss` or `trainStep`. It reads the columns `features` and `label`,
    and `fit` returns a `TorchModel`. `batchSize` is over all workers. `explainParams()` lists the
    Params.

    >>> net = TorchEstimator(model=Net, loss="cross_entropy", numWorkers=2)
    >>> net.fit(train).transform(test)
    """

    _framework = "torch"
    _model_class = TorchModel
    _other_defaults = (("optimizer", "adam"),)

    def __init__(self, **params: Unpack[TorchKeywords]) -> None:
        super().__init__()
        self._set(**params)

    def setParams(self, **params: Unpack[TorchKeywords]) -> Self:
        """Set several Params by name."""
        return self._set(**params)
