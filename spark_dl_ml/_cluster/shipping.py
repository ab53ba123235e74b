"""Sends this package to the executors, which use it where they have none installed."""

import shutil
import tempfile
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

import pyspark
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, internals
from spark_dl_ml._dependencies import version_of
from spark_dl_ml._network import own_source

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
_served: WeakSet[Any] = WeakSet()


def ship(spark: SparkSession) -> None:
    """Do so once for each application, unless tasks run here and the package is installed."""
    application = internals.spark_context(spark) or spark
    with _lock:
        if application not in _served:
            if not (context.shares_machine(spark) and version_of(own_source.PACKAGE)):
                _send(spark)
            _served.add(application)


def write_archive(folder: Path) -> str:
    with tempfile.TemporaryDirectory() as content:
        own_source.copy_into(Path(content, "shipped"))
        Path(content, f"{own_source.PACKAGE}.py").write_text(_STAND_IN)
        name = folder / f"{own_source.PACKAGE}-{uuid.uuid4().hex}"
        return shutil.make_archive(str(name), "zip", content)


def _send(spark: SparkSession) -> None:
    if context.is_classic(spark):
        # Later executors fetch the file from where it is, so it goes where the JVM cleans up.
        folder = tempfile.mkdtemp(dir=pyspark.SparkFiles.getRootDirectory())
        internals.spark_context(spark).addPyFile(write_archive(Path(folder)))
        return
    # A server may take no files. Then a task names what it lacks.
    with tempfile.TemporaryDirectory() as folder, suppress(PySparkException):
        spark.addArtifacts(write_archive(Path(folder)), pyfile=True)
