"""Sends this package to the executors, and checks their release and their libraries."""

import re
import shutil
import socket
import tempfile
import threading
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from weakref import WeakSet

import pyspark
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, internals
from spark_dl_ml._dependencies import ALWAYS, check_floors, version_of
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._log import log
from spark_dl_ml._version import __version__

PACKAGE = __name__.partition(".")[0]

_NEEDED = (PACKAGE, *ALWAYS, "tqdm", "typing_extensions")

# Spark puts a zip before all installed packages. But an installed copy is compiled already, and is
# the one that the cluster's owner chose. So the zip's top has only this module, which prefers that.
_LOADER = """
import importlib.util, os, sys

archive = os.path.dirname(__file__)
sys.path[:] = [each for each in sys.path if each != archive]
del sys.modules[__name__]
if not getattr(importlib.util.find_spec(__name__), "origin", None):
    sys.path.append(os.path.join(archive, "shipped"))
importlib.import_module(__name__)
"""

_lock = threading.Lock()
_shipped_to: WeakSet[Any] = WeakSet()


class SameRelease:
    """Checks the executor's release as it is unpickled. Put it first among a task's arguments."""

    def __reduce__(self) -> tuple[Any, ...]:
        return check_release, (__version__,)


def check_release(on_driver: str) -> None:
    """Refuse a driver of another release. Other releases call this by name."""
    if on_driver != __version__:
        raise ConfigError(
            f"The driver has spark_dl_ml {on_driver}, but the executor on {socket.gethostname()} "
            f"has {__version__}. Install the same release on both."
        )


def installed(packages: Iterable[str]) -> dict[str, str | None]:
    """Look up versions without importing the packages. None stands for one that is missing."""
    return {name: version_of(name) if find_spec(name) else None for name in packages}


def compare(on_executors: Iterable[Mapping[str, str | None]]) -> None:
    """Refuse a package that is missing or too old, and log one that differs from the driver's."""
    for name, theirs in dict.fromkeys(pair for each in on_executors for pair in each.items()):
        if theirs is None:
            raise ConfigError(_cannot_import(name))
        check_floors({name: theirs}, "An executor")
        ours = installed([name])[name]
        if ours and theirs and ours.split(".")[:2] != theirs.split(".")[:2]:
            log.info("The driver has %s %s, and an executor has %s", name, ours, theirs)


def explain(error: BaseException) -> ConfigError | None:
    """Explain an error that Spark raised before our code could run in a task, if it is known."""
    text = str(error)
    if missing := re.search(f"No module named '({'|'.join(_NEEDED)})['.]", text):
        return ConfigError(_cannot_import(missing[1]))
    other = re.search(r"The driver has spark_dl_ml \d.*|Python in worker has different v.*", text)
    return ConfigError(other[0]) if other else None


def _cannot_import(module: str) -> str:
    return (
        f"Spark's Python workers cannot import {module}. Install it on the executors, or "
        "point PYSPARK_PYTHON at a Python that has it before Spark starts."
    )


def ship(spark: SparkSession) -> None:
    """Send this package once for each application, unless tasks run here and it is installed."""
    application = internals.spark_context(spark) or spark
    with _lock:
        if application not in _shipped_to:
            if not (context.shares_machine(spark) and version_of(PACKAGE)):
                _send(spark)
            _shipped_to.add(application)


def write_archive(folder: Path) -> str:
    with tempfile.TemporaryDirectory() as content:
        copy_source(Path(content, "shipped"))
        Path(content, f"{PACKAGE}.py").write_text(_LOADER)
        name = folder / f"{PACKAGE}-{uuid.uuid4().hex}"
        return shutil.make_archive(str(name), "zip", content)


def _send(spark: SparkSession) -> None:
    if context.is_classic(spark):
        # Later executors fetch the file from where it is, so it goes where the JVM cleans up.
        folder = tempfile.mkdtemp(dir=pyspark.SparkFiles.getRootDirectory())
        internals.spark_context(spark).addPyFile(write_archive(Path(folder)))
        return
    # A Connect server may refuse files. Then `explain` names what a task lacks.
    with tempfile.TemporaryDirectory() as folder, suppress(PySparkException):
        spark.addArtifacts(write_archive(Path(folder)), pyfile=True)


def copy_source(folder: Path) -> Path:
    """Copy this package, from a folder or a zip, for a process that lacks it. Return the copy."""
    _copy(resources.files(PACKAGE), folder / PACKAGE)
    return folder / PACKAGE


def _copy(source: Any, target: Path) -> None:
    target.mkdir(parents=True)
    for each in source.iterdir():
        if each.is_file():
            (target / each.name).write_bytes(each.read_bytes())
        elif each.name != "__pycache__":
            _copy(each, target / each.name)
