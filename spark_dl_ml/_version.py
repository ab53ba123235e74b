"""The release, which the driver and the executors compare."""

__version__ = "0.1.0"
