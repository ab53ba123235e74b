"""Deep learning as an ordinary Spark ML stage."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spark_dl_ml import _dependencies
from spark_dl_ml._errors import ConfigError, DataError, InvalidRow, TrainingError
from spark_dl_ml._torch.callback import Callback
from spark_dl_ml._torch.gathering import gather
from spark_dl_ml._version import __version__ as __version__

if TYPE_CHECKING:
    from spark_dl_ml._keras.model import KerasModel
    from spark_dl_ml._keras.stages import KerasEstimator
    from spark_dl_ml._ml.doctor import doctor
    from spark_dl_ml._ml.ensemble import EnsembleModel
    from spark_dl_ml._ml.run import run
    from spark_dl_ml._ml.search import HalvingSearch, HalvingSearchModel
    from spark_dl_ml._tasks.tabular import (
        TabularClassifier,
        TabularClassifierModel,
        TabularRegressor,
        TabularRegressorModel,
    )
    from spark_dl_ml._tasks.text_generator import TextGenerator
    from spark_dl_ml._torch.lightning.stages import LightningEstimator
    from spark_dl_ml._torch.model import TorchModel
    from spark_dl_ml._torch.stages import TorchEstimator

__all__ = [
    "Callback",
    "ConfigError",
    "DataError",
    "EnsembleModel",
    "HalvingSearch",
    "HalvingSearchModel",
    "InvalidRow",
    "KerasEstimator",
    "KerasModel",
    "LightningEstimator",
    "TabularClassifier",
    "TabularClassifierModel",
    "TabularRegressor",
    "TabularRegressorModel",
    "TextGenerator",
    "TorchEstimator",
    "TorchModel",
    "TrainingError",
    "doctor",
    "gather",
    "run",
]

# These are imported on first use, so that code which only trains or predicts needs no pyspark.
_ON_SPARK = {
    "EnsembleModel": "_ml.ensemble",
    "HalvingSearch": "_ml.search",
    "HalvingSearchModel": "_ml.search",
    "KerasEstimator": "_keras.stages",
    "KerasModel": "_keras.model",
    "LightningEstimator": "_torch.lightning.stages",
    "TabularClassifier": "_tasks.tabular",
    "TabularClassifierModel": "_tasks.tabular",
    "TabularRegressor": "_tasks.tabular",
    "TabularRegressorModel": "_tasks.tabular",
    "TextGenerator": "_tasks.text_generator",
    "TorchEstimator": "_torch.stages",
    "TorchModel": "_torch.model",
    "doctor": "_ml.doctor",
    "run": "_ml.run",
}


def _load_pyfunc(path: str) -> Any:
    """Load a pyfunc model. MLflow calls this by name, for all that `logModel` has ever logged."""
    return import_module(f"{__name__}._predict.pyfunc").PyfuncModel(path)


def __getattr__(name: str) -> Any:
    if name not in _ON_SPARK:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _dependencies.require("pyspark", name)
    _dependencies.check_installed(*_dependencies.ALWAYS)
    return getattr(import_module(f"{__name__}.{_ON_SPARK[name]}"), name)


def __dir__() -> list[str]:
    return __all__
