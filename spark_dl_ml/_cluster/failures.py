"""Carries a task's error to the driver: as a result, as a message, or inside Spark's own error."""

import json
import re
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field

from spark_dl_ml._errors import (
    ERROR_KINDS,
    ForeignError,
    PeerLost,
    TrainingError,
    WorkerLost,
    portable,
)

CRASHED = "A worker crashed or ran out of memory. The executors' logs say more."


@dataclass(frozen=True)
class Failure:
    """An error in a form that JSON can hold."""

    kind: int
    """The place of its class in `ERROR_KINDS`."""
    message: str
    traceback: str = ""
    partition: int | None = None
    time: float = field(default_factory=time.time)

    @classmethod
    def of(cls, error: Exception, partition: int | None = None) -> "Failure":
        trace = "".join(traceback.format_exception(error)) if error.__traceback__ else ""
        copy = portable(error)
        return cls(ERROR_KINDS.index(type(copy)), str(copy)[:2000], trace[-8000:], partition)

    @property
    def is_secondary(self) -> bool:
        """Whether it only says that another rank has failed."""
        return ERROR_KINDS[self.kind] is PeerLost

    def error(self) -> Exception:
        """Make the error for the driver to raise."""
        kind, origin = ERROR_KINDS[self.kind], (self.partition, self.traceback)
        if issubclass(kind, PeerLost):
            return WorkerLost(self.message, *origin)
        if kind is ForeignError:
            return TrainingError(f"Rank {self.partition} failed. {self.message}", *origin)
        return TrainingError(self.message, *origin) if kind is TrainingError else kind(self.message)

    def for_spark(self) -> Exception:
        """Make an error for a task to raise, which `quoted_in` finds in Spark's report of it."""
        return RuntimeError(f"{self.message} failure:{json.dumps(vars(self)).encode().hex()};")

    @classmethod
    def quoted_in(cls, error: BaseException) -> list["Failure"]:
        found = re.findall(r"failure:([0-9a-f]+);", str(error))
        return [cls(**json.loads(bytes.fromhex(each))) for each in found]


def root_cause(failures: Iterable[Failure]) -> Exception:
    """Return the earliest error that is not merely the effect of another."""
    return min(failures, key=lambda failure: (failure.is_secondary, failure.time)).error()
