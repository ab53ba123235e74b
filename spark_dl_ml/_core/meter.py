"""Counts an epoch's rows and seconds, and reports on the way."""

import time
from collections.abc import Callable, Iterator

from spark_dl_ml._core.framework import Learner, Record
from spark_dl_ml._data.feed import Batch

BOOKKEEPING = (
    *("epoch", "rows", "compile"),
    *("seconds", "data_seconds", "compute_seconds", "communication_seconds"),
)
"""The entries of a `Record` that say nothing of how good the network is."""

_REPORT_SECONDS = 0.25


def figures(record: Record) -> Record:
    return {name: value for name, value in record.items() if name not in BOOKKEEPING}


class Meter:
    def __init__(
        self,
        epoch: int,
        learner: Learner,
        report: Callable[[Record], object],
        rows: int,
        earlier: Record,
    ) -> None:
        """For an epoch that has had so many `rows`, when `read` gave `earlier`."""
        self._epoch, self._learner, self._report, self._rows = epoch, learner, report, rows
        self._started = time.perf_counter() - earlier.get("seconds", 0)
        self._talked = learner.communication_seconds() - earlier.get("communication_seconds", 0)
        self._waited = earlier.get("data_seconds", 0.0)

    def count(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """For the training rows, which a callback may cut short."""
        last = self._started
        for batch in self.time(batches):
            self._rows += batch.total_rows
            yield batch
            if (now := time.perf_counter()) - last > _REPORT_SECONDS:
                last, so_far = now, {"rows": self._rows, "seconds": now - self._started}
                loss = self._learner.running_loss
                self._report({"epoch": self._epoch, "partial": True, "loss": loss} | so_far)

    def time(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def read(self) -> Record:
        talked = self._learner.communication_seconds() - self._talked
        seconds = time.perf_counter() - self._started
        return {
            "rows": self._rows,
            "seconds": seconds,
            "data_seconds": self._waited,
            "compute_seconds": max(0.0, seconds - self._waited - talked),
            "communication_seconds": talked,
            "compile": self._learner.compiled_as,
        }
