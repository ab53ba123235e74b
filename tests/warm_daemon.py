"""Spark's Python daemon with the frameworks imported, so that a new worker need not import them.

Tests kill many workers. Those that run a script or a notebook use the stock daemon.
"""

from importlib import import_module

from pyspark import daemon

if __name__ == "__main__":
    import_module("tests.preloaded")
    daemon.manager()
