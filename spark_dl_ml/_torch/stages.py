"""The Spark ML stages for PyTorch."""

from spark_dl_ml._ml.estimator import NetworkEstimator
from spark_dl_ml._ml.model import NetworkModel


class TorchModel(NetworkModel):
    """Scores DataFrames with a PyTorch network.

    `TorchEstimator.fit` returns one. For a network that was trained elsewhere, make one with
    `TorchModel(model=net, task="classification")`. `explainParams()` lists the Params.
    """

    _framework = "torch"


class TorchEstimator(NetworkEstimator[TorchModel]):
    """Trains a PyTorch network on a DataFrame, on one Spark worker or many.

    `model` and `loss` are required; `explainParams()` lists the other Params.

    >>> net = TorchEstimator(model=Net, loss="cross_entropy", numWorkers=2)
    >>> net.fit(train).transform(test)
    """

    _framework = "torch"
    _model_class = TorchModel
    _other_defaults = (("optimizer", "adam"),)
