"""Imports PyTorch."""

from spark_dl_ml._core.framework import Framework
from spark_dl_ml._torch.framework import Torch


def load(variant: str | None) -> Framework:
    return Torch()
