"""Horovod 0.28.1's Spark estimators, translated onto ours. See docs/guide/migrating.md."""

from spark_dl_ml.horovod._estimators import BestModelCheckpoint, KerasEstimator, TorchEstimator
from spark_dl_ml.horovod._models import KerasModel, TorchModel
from spark_dl_ml.horovod._places import SparkBackend, Store

__all__ = [
    "BestModelCheckpoint",
    "KerasEstimator",
    "KerasModel",
    "SparkBackend",
    "Store",
    "TorchEstimator",
    "TorchModel",
]
