"""Ready-made Torch networks.

Pass the class as `model`: it is sized from the data, and `modelParams` takes its other arguments.

>>> TorchEstimator(model=MLP, loss="cross_entropy").fit(df)
"""

from spark_dl_ml.models._history_encoder import HistoryEncoder
from spark_dl_ml.models._pretrained import ImageEmbedder, OneLogit, TextEmbedder
from spark_dl_ml.models._quantiles import Quantiles
from spark_dl_ml.models._series_ensemble import SeriesEnsemble
from spark_dl_ml.models._sized import MLP, Forecaster, NeuralCF, TabularNet
from spark_dl_ml.models._table import TabularEnsemble, TabularOutputs, TabularRanges

__all__ = [
    "MLP",
    "Forecaster",
    "HistoryEncoder",
    "ImageEmbedder",
    "NeuralCF",
    "OneLogit",
    "Quantiles",
    "SeriesEnsemble",
    "TabularEnsemble",
    "TabularNet",
    "TabularOutputs",
    "TabularRanges",
    "TextEmbedder",
]
