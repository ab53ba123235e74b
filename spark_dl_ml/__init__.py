"""Deep learning as an ordinary Spark ML stage."""

from importlib import import_module
from importlib.util import find_spec
from pkgutil import iter_modules
from typing import Any

from spark_dl_ml import _dependencies
from spark_dl_ml._errors import ConfigError as ConfigError
from spark_dl_ml._errors import DataError as DataError
from spark_dl_ml._errors import InvalidRow as InvalidRow
from spark_dl_ml._errors import TrainingError as TrainingError
from spark_dl_ml._torch.callback import Callback as Callback
from spark_dl_ml._torch.gathering import gather as gather
from spark_dl_ml._version import __version__ as __version__

# These and the tasks' stages are imported on first use, so that code which only trains or predicts
# needs no pyspark. Editors find all names in __init__.pyi, which `make api` writes.
_ON_SPARK = {
    "EnsembleModel": "_ml.ensemble",
    "HalvingSearch": "_ml.search",
    "HalvingSearchModel": "_ml.search",
    "KerasEstimator": "_keras.stages",
    "KerasModel": "_keras.model",
    "LightningEstimator": "_torch.stages",
    "TorchEstimator": "_torch.stages",
    "TorchModel": "_torch.model",
    "doctor": "_ml.doctor",
    "run": "_ml.run",
}
_WITHOUT_SPARK = ("Callback", "ConfigError", "DataError", "InvalidRow", "TrainingError", "gather")


def _load_pyfunc(path: str) -> Any:
    """Load a pyfunc model. MLflow calls this by name, for all that `logModel` has ever logged."""
    return import_module(f"{__name__}._predict.pyfunc").PyfuncModel(path)


def _task_stages() -> dict[str, Any]:
    """Collect what the modules of `_tasks` list in `__all__`. So a new task needs no entry here."""
    tasks = import_module(f"{__name__}._tasks")
    modules = (import_module(f"{tasks.__name__}.{m.name}") for m in iter_modules(tasks.__path__))
    return {name: getattr(each, name) for each in modules for name in getattr(each, "__all__", ())}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    # A stage's name has a capital. Python also asks here for a submodule, before it imports one.
    if name in _ON_SPARK or name[:1].isupper():
        _dependencies.require("pyspark", name)
        _dependencies.check_installed(*_dependencies.ALWAYS)
        if name in _ON_SPARK:
            return getattr(import_module(f"{__name__}.{_ON_SPARK[name]}"), name)
        if stage := _task_stages().get(name):
            return stage
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    tasks = _task_stages() if find_spec("pyspark") else {}
    return sorted([*_WITHOUT_SPARK, *_ON_SPARK, *tasks])
