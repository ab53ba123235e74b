"""Times an epoch: its rows and seconds for reports, and when a checkpoint is due."""

import time
from collections.abc import Callable, Iterator

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._train.trainer import EpochRecord, Trainer

BOOKKEEPING = (
    *("epoch", "rows", "compile", "learning_rate"),
    *("seconds", "data_seconds", "compute_seconds", "communication_seconds"),
)
"""The entries of an `EpochRecord` that say nothing of how good the network is."""

_REPORT_SECONDS = 0.25


def quality_metrics(record: EpochRecord) -> EpochRecord:
    return {name: value for name, value in record.items() if name not in BOOKKEEPING}


class EpochTimer:
    def __init__(
        self,
        epoch: int,
        trainer: Trainer,
        report: Callable[[EpochRecord], object],
        earlier: EpochRecord,
    ) -> None:
        """Start timing. For a resumed epoch, `earlier` holds its rows and timings so far."""
        self._epoch, self._trainer, self._report = epoch, trainer, report
        self._rows = earlier.get("rows", 0)
        self._started = time.perf_counter() - earlier.get("seconds", 0)
        self._talked = trainer.communication_seconds() - earlier.get("communication_seconds", 0)
        self._waited = earlier.get("data_seconds", 0.0)

    def count(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Pass the training batches on and count their rows, as a callback may stop early."""
        last = self._started
        for batch in self.time(batches):
            self._rows += batch.total_rows
            yield batch
            if (now := time.perf_counter()) - last > _REPORT_SECONDS:
                last, so_far = now, {"rows": self._rows, "seconds": now - self._started}
                loss = self._trainer.running_loss
                self._report({"epoch": self._epoch, "partial": True, "loss": loss} | so_far)

    def time(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def read(self) -> EpochRecord:
        talked = self._trainer.communication_seconds() - self._talked
        seconds = time.perf_counter() - self._started
        return {
            "rows": self._rows,
            "seconds": seconds,
            "data_seconds": self._waited,
            "compute_seconds": max(0.0, seconds - self._waited - talked),
            "communication_seconds": talked,
            "compile": self._trainer.compiled_as,
        }


class CheckpointTimer:
    """Goes by rank 0's clock. Asking that costs a message, so it is asked ever more rarely."""

    def __init__(self, seconds: float, broadcast: Callable[[float], float], step: int) -> None:
        self._seconds, self._broadcast = seconds, broadcast
        self._first = self._since = step
        self._next_look, self._started = step + 1, time.monotonic()

    def is_due(self, step: int) -> bool:
        if step < self._next_look:
            return False
        elapsed, steps = max(time.monotonic() - self._started, 1e-9), step - self._since
        steps_left = self._broadcast((self._seconds - elapsed) * steps / elapsed)
        self._next_look = step + max(1, int(min(steps_left, step - self._first)))
        return steps_left <= 0

    def restart(self, step: int) -> None:
        self._since, self._started = step, time.monotonic()
