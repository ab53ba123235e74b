"""Deep learning as an ordinary Spark ML stage."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spark_dl_ml import _dependencies
from spark_dl_ml._errors import ConfigError, DataError, InvalidRow, TrainingError
from spark_dl_ml._torch.callback import Callback
from spark_dl_ml._torch.gathering import gather
from spark_dl_ml._version import __version__ as __version__

if TYPE_CHECKING:
    from spark_dl_ml._keras.stages import KerasEstimator, KerasModel
    from spark_dl_ml._lightning.stages import LightningEstimator
    from spark_dl_ml._ml.doctor import doctor
    from spark_dl_ml._ml.run import run
    from spark_dl_ml._tabular.estimators import TabularClassifier, TabularRegressor
    from spark_dl_ml._tabular.models import TabularClassifierModel, TabularRegressorModel
    from spark_dl_ml._torch.stages import TorchEstimator, TorchModel
    from spark_dl_ml._torch.text_generator import TextGenerator
    from spark_dl_ml._tuning.ensemble import EnsembleModel
    from spark_dl_ml._tuning.search import HalvingSearch, HalvingSearchModel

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
    "EnsembleModel": "_tuning.ensemble",
    "HalvingSearch": "_tuning.search",
    "HalvingSearchModel": "_tuning.search",
    "KerasEstimator": "_keras.stages",
    "KerasModel": "_keras.stages",
    "LightningEstimator": "_lightning.stages",
    "TabularClassifier": "_tabular.estimators",
    "TabularClassifierModel": "_tabular.models",
    "TabularRegressor": "_tabular.estimators",
    "TabularRegressorModel": "_tabular.models",
    "TextGenerator": "_torch.text_generator",
    "TorchEstimator": "_torch.stages",
    "TorchModel": "_torch.stages",
    "doctor": "_ml.doctor",
    "run": "_ml.run",
}


def _load_pyfunc(path: str) -> Any:
    """Load a pyfunc model. MLflow calls this by name, for all that `logModel` has ever logged."""
    return import_module(f"{__name__}._mlflow.pyfunc_model").PyfuncModel(path)


def __getattr__(name: str) -> Any:
    if name not in _ON_SPARK:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _dependencies.require("pyspark", name)
    _dependencies.check_installed(*_dependencies.ALWAYS)
    return getattr(import_module(f"{__name__}.{_ON_SPARK[name]}"), name)


def __dir__() -> list[str]:
    return __all__
