"""The Spark ML stages for PyTorch."""

from typing_extensions import Self, Unpack

from spark_dl_ml._ml.estimator import NetworkEstimator
from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._ml.params.frameworks import TorchParams
from spark_dl_ml._ml.params.groups import StepParams
from spark_dl_ml._ml.params.keywords import TorchKeywords


class TorchModel(NetworkModel):
    """Scores DataFrames with a PyTorch network.

    `TorchEstimator.fit` returns one, or make one for a network that was trained elsewhere. A
    classifier adds `rawPrediction`, `probability` and `prediction`, and any other network just
    `prediction`. `explainParams()` lists the Params.

    >>> TorchModel(model=Net(), task="classification").transform(test)
    """

    _framework = "torch"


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
