"""Sends this package to the executors, which use it where they have none installed."""

import shutil
import tempfile
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, internals
from spark_dl_ml._core import own_source
from spark_dl_ml._dependencies import version_of

# Spark puts a zip before all installed packages. So the zip has only this at its top, which steps
# aside: an installed package is compiled already, and is the one that the cluster's owner chose.
_STAND_IN = """
import importlib.util, os, sys

archive = os.path.dirname(__file__)
sys.path[:] = [each for each in sys.path if each != archive]
del sys.modules[__name__]
if not getattr(importlib.util.find_spec(__name__), "origin", None):
    sys.path.append(os.path.join(archive, "shipped"))
importlib.import_module(__name__)
"""

_lock = threading.Lock()
# Spark serves the file from where it is, to executors that start later too.
_folders: WeakKeyDictionary[Any, tempfile.TemporaryDirectory[str] | None] = WeakKeyDictionary()


def ship(spark: SparkSession) -> None:
    """Do so once for each application, unless tasks run here and the package is installed."""
    application = internals.spark_context(spark) or spark
    with _lock:
        if application in _folders:
            return
        folder = None
        if not (context.shares_machine(spark) and version_of(own_source.PACKAGE)):
            folder = tempfile.TemporaryDirectory(prefix="spark_dl_ml.")
            _add(spark, write_archive(Path(folder.name)))
        _folders[application] = folder


def write_archive(folder: Path) -> str:
    with tempfile.TemporaryDirectory() as content:
        own_source.copy_into(Path(content, "shipped"))
        Path(content, f"{own_source.PACKAGE}.py").write_text(_STAND_IN)
        name = folder / f"{own_source.PACKAGE}-{uuid.uuid4().hex}"
        return shutil.make_archive(str(name), "zip", content)


def _add(spark: SparkSession, archive: str) -> None:
    if context.is_classic(spark):
        internals.spark_context(spark).addPyFile(archive)
        return
    with suppress(PySparkException):  # A server may take no files. A task names what it lacks.
        spark.addArtifacts(archive, pyfile=True)
