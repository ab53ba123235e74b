"""The Spark ML Estimators for PyTorch and Lightning."""

from spark_dl_ml._ml.estimator import NetworkEstimator
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.groups import LightningParams, StepParams, TorchParams
from spark_dl_ml._torch.model import TorchModel


class TorchEstimator(stubs.TorchEstimator, NetworkEstimator[TorchModel], StepParams, TorchParams):
    """Trains a PyTorch network on a DataFrame, on one Spark worker or many.

    `model` is required, and `loss` or `trainStep`. It reads the columns `features` and `label`,
    and `fit` returns a `TorchModel`. `batchSize` is over all workers. `explainParams()` lists the
    Params.

    >>> net = TorchEstimator(model=Net, loss="cross_entropy", numWorkers=2)
    >>> net.fit(train).transform(test)
    """

    _framework = "torch"
    _model_class = TorchModel

    optimizer = StepParams.optimizer.with_default("adam")


class LightningEstimator(stubs.LightningEstimator, NetworkEstimator[TorchModel], LightningParams):
    """Trains an unchanged LightningModule on a DataFrame, with Lightning's own `Trainer`.

    The module's steps get each batch as a DataLoader would give it: `(features, label)`. What it
    logs goes to `history`, and `fit` returns a `TorchModel`. `explainParams()` lists the Params.

    >>> LightningEstimator(model=module, trainerParams={"gradient_clip_val": 1.0}).fit(train)
    """

    _framework = "lightning"
    _model_class = TorchModel
