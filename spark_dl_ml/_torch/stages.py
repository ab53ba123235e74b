"""The Spark ML stages for PyTorch."""

from typing_extensions import Self, Unpack

from spark_dl_ml._core.parallelism import Parallelism
from spark_dl_ml._ml.estimator import NetworkEstimator
from spark_dl_ml._ml.model import NetworkModel
from spark_dl_ml._params.frameworks import TorchParams
from spark_dl_ml._params.keywords import TorchKeywords


class TorchModel(NetworkModel):
    """Scores DataFrames with a PyTorch network.

    `TorchEstimator.fit` returns one. For a network that was trained elsewhere, make one with
    `TorchModel(model=net, task="classification")`. `explainParams()` lists the Params.
    """

    _framework = "torch"


class TorchEstimator(NetworkEstimator[TorchModel], TorchParams):
    """Trains a PyTorch network on a DataFrame, on one Spark worker or many.

    `model` and `loss` are required; `explainParams()` lists the other Params.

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

    def _parallelism(self) -> Parallelism:
        return Parallelism(
            strategy=self.getStrategy(),
            cpu_offload=self.getCpuOffload(),
            activation_checkpointing=self.getActivationCheckpointing(),
            tensor_plan=self.getTensorParallel(),
            tensor_size=self.getTensorParallelSize(),
            compression=self.getGradientCompression(),
        )
