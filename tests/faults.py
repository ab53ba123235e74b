"""Callback actions that leave a trace, or bring a worker down."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

from spark_dl_ml._train.trainer import quality_metrics
from tests.dataframes import assert_same_weights


@dataclass
class Diary:
    """Notes each epoch or step of rank 0. Once, a rank sends itself `signal` when it is `at`."""

    folder: Path
    at: int | None = None
    rank: int = 0
    signal: int = signal.SIGKILL

    def __call__(self, rank, epoch=None, steps=None, **_):
        number = epoch or steps
        if (rank, number) == (self.rank, self.at) and not (self.folder / "victim").exists():
            (self.folder / "victim").write_text(str(os.getpid()))
            os.kill(os.getpid(), self.signal)
        if rank == 0:
            with (self.folder / "diary").open("a") as file:
                print(number, file=file)

    def read(self):
        """What was noted since the last call."""
        file = self.folder / "diary"
        numbers = list(map(int, file.read_text().split())) if file.exists() else []
        file.unlink(missing_ok=True)
        return numbers


def assert_same_fit(kit, actual, expected):
    assert_same_weights(kit.weights(actual.getModel()), kit.weights(expected.getModel()), 0)
    for left, right in zip(actual.history, expected.history, strict=True):
        assert quality_metrics(left) == pytest.approx(quality_metrics(right), rel=1e-6)
        assert left["rows"] == right["rows"]
