"""The oldest release of each library that works, and the error for one that is older or absent."""

import re
import sys
from importlib import metadata
from importlib.util import find_spec

from spark_dl_ml._errors import ConfigError

FLOORS = {
    "cloudpickle": "2.2.1",
    "keras": "3.5",
    "lightning": "2.6",
    "matplotlib": "3.7",
    "mlflow": "2.21",
    "numpy": "1.23.5",
    "onnx": "1.17",
    "onnxruntime": "1.23",
    "onnxscript": "0.5",
    "pandas": "1.5.3",
    "psutil": "5.9",
    "pyarrow": "14.0.1",
    "pyspark": "3.5",
    "safetensors": "0.4",
    "tensorflow": "2.17",
    "torch": "2.6",
    "torchmetrics": "1.6",
    "transformers": "4.45",
}
ALWAYS = ("cloudpickle", "numpy", "pandas", "psutil", "pyarrow")
"""What every process needs, whether it trains, scores or serves."""

_OTHER_NAMES = {"tensorflow": ("tensorflow-cpu",), "mlflow": ("mlflow-skinny",)}


def version_of(package: str) -> str:
    """Look up a version without an import. It is empty for a package without metadata."""
    names = (package, *_OTHER_NAMES.get(package, ()))
    return next((each.version for name in names for each in metadata.distributions(name=name)), "")


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def check_floors(versions: dict[str, str | None], where: str = "This Python") -> None:
    """Refuse all that are too old, in one error."""
    old = {
        name: version
        for name, version in versions.items()
        if version and release(version) < release(FLOORS.get(name, "0"))
    }
    if old:
        found = " and ".join(f"{name} {version}" for name, version in old.items())
        wanted = " ".join(f"'{name}>={FLOORS[name]}'" for name in old)
        raise ConfigError(
            f"{where} has {found}, which spark_dl_ml does not support. Choose a newer runtime, or "
            f"run: pip install {wanted}"
        )


def check_installed(*packages: str) -> None:
    """Check the floors of those that this process has. What is imported already is what counts."""
    check_floors(
        {p: getattr(sys.modules.get(p), "__version__", "") or version_of(p) for p in packages}
    )


def require(package: str, feature: str) -> None:
    if find_spec(package) is None:
        raise ConfigError(f"{feature} needs {package}. Run: pip install {package}")
    check_installed(package)
