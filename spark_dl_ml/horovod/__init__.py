"""Horovod 0.28.1's Spark estimators, translated onto ours. See docs/guide/migrating.md."""

from spark_dl_ml.horovod._estimators import BestModelCheckpoint, KerasEstimator, TorchEstimator
from spark_dl_ml.horovod._models import KerasModel, TorchModel
from spark_dl_ml.horovod._params import Compression, SparkBackend
from spark_dl_ml.horovod._stores import (
    DBFSLocalStore,
    FilesystemStore,
    HDFSStore,
    LocalStore,
    Store,
)

__all__ = [
    "BestModelCheckpoint",
    "Compression",
    "DBFSLocalStore",
    "FilesystemStore",
    "HDFSStore",
    "KerasEstimator",
    "KerasModel",
    "LocalStore",
    "SparkBackend",
    "Store",
    "TorchEstimator",
    "TorchModel",
]
