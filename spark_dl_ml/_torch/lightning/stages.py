"""The Spark ML stage for Lightning."""

from spark_dl_ml._ml.estimator import NetworkEstimator
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.groups import LightningParams
from spark_dl_ml._torch.model import TorchModel


class LightningEstimator(stubs.LightningEstimator, NetworkEstimator[TorchModel], LightningParams):
    """Trains an unchanged LightningModule on a DataFrame, with Lightning's own `Trainer`.

    The module's steps get each batch as a DataLoader would give it: `(features, label)`. What it
    logs goes to `history`, and `fit` returns a `TorchModel`. `explainParams()` lists the Params.

    >>> LightningEstimator(model=module, trainerParams={"gradient_clip_val": 1.0}).fit(train)
    """

    _framework = "lightning"
    _model_class = TorchModel
