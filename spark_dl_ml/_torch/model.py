"""The Spark ML Model for PyTorch."""

from spark_dl_ml._ml.model import NetworkModel


class TorchModel(NetworkModel):
    """Scores DataFrames with a PyTorch network.

    `TorchEstimator.fit` returns one, or make one for a network that was trained elsewhere. A
    classifier adds `rawPrediction`, `probability` and `prediction`, and any other network just
    `prediction`. `explainParams()` lists the Params.

    >>> TorchModel(model=Net(), task="classification").transform(test)
    """

    _framework = "torch"
