"""Deep learning as an ordinary Spark ML stage."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spark_dl_ml._errors import ConfigError, DataError, TrainingError
from spark_dl_ml._torch.callback import Callback

if TYPE_CHECKING:
    from spark_dl_ml._keras.stages import KerasEstimator, KerasModel
    from spark_dl_ml._torch.stages import TorchEstimator, TorchModel

__all__ = [
    "Callback",
    "ConfigError",
    "DataError",
    "KerasEstimator",
    "KerasModel",
    "TorchEstimator",
    "TorchModel",
    "TrainingError",
]

# The stages are imported on first use, so that code which only trains or predicts needs no pyspark.
_STAGES = {
    "KerasEstimator": "_keras",
    "KerasModel": "_keras",
    "TorchEstimator": "_torch",
    "TorchModel": "_torch",
}


def __getattr__(name: str) -> Any:
    if name not in _STAGES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_STAGES[name]}.stages"), name)


def __dir__() -> list[str]:
    return __all__
