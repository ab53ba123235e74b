"""Spark's Python daemon with the frameworks imported, so that a new worker need not import them.

Tests kill many workers. Those that run a script or a notebook use the stock daemon.
"""

import sys
import zipimport
from importlib import import_module

SETTINGS = {
    "spark.python.daemon.module": "tests.warm_daemon",
    # Spark starts a daemon for each environment, and would set this for SQL's tasks alone.
    "spark.executorEnv.SPARK_SIMPLIFIED_TRACEBACK": "1",
}

if __name__ == "__main__":
    # Half of a tiny task's time goes into Spark's archives: it lists them anew and compiles them.
    zipimport.zipimporter.invalidate_caches = lambda self: None
    sys.path.sort(key=lambda path: path.endswith((".zip", ".jar")))
    from pyspark import daemon

    import_module("pyspark.worker")
    import_module("tests.preloaded")
    daemon.manager()
