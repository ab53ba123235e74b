"""Imports Lightning."""

from spark_dl_ml._core.framework import Framework
from spark_dl_ml._lightning.framework import Lightning


def load(variant: str | None) -> Framework:
    return Lightning()
