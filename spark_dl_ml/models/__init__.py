"""Ready-made Torch networks.

Pass the class as `model`: it is sized from the data, and `modelParams` takes its other arguments.

>>> TorchEstimator(model=MLP, loss="cross_entropy").fit(df)
"""

from spark_dl_ml.models._dense import MLP, NeuralCF, TabularNet
from spark_dl_ml.models._forecaster import Forecaster
from spark_dl_ml.models._table import TabularEnsemble
from spark_dl_ml.models._text import TextEmbedder

__all__ = ["MLP", "Forecaster", "NeuralCF", "TabularEnsemble", "TabularNet", "TextEmbedder"]
