"""`gather`: the rows of all workers, for a loss that compares rows with each other."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Importing the package's public names must not load torch.
    from torch import Tensor


@dataclass
class RunningStep:
    group: Any
    """The `Group` of the ranks that have the other rows."""
    counts: bool = True
    """False for a made-up row, with which a rank that has none keeps in step."""
    gathered: list["Tensor"] = field(default_factory=list)
    """What `gather` has returned."""


_running: ContextVar[RunningStep | None] = ContextVar("running step", default=None)


@contextmanager
def running(group: Any, counts: bool = True) -> Iterator[RunningStep]:
    token = _running.set(step := RunningStep(group, counts))
    try:
        yield step
    finally:
        _running.reset(token)


def running_step() -> RunningStep | None:
    return _running.get()


def gather(tensor: "Tensor") -> "Tensor":
    """Return this worker's rows of a tensor, followed by those of all other workers.

    Call it within `trainStep` or a loss. Gradients flow back to the worker that each row came
    from. Anywhere else it returns its argument, so the same step runs in plain torch.

    >>> scores = users @ gather(items).T  # Row i belongs with column i.
    >>> loss = cross_entropy(scores, torch.arange(len(users), device=users.device))
    """
    if (step := running_step()) is None:
        return tensor
    whole = step.group.gather_rows(tensor, step.counts)
    step.gathered.append(whole)
    return whole


gather.__module__ = "spark_dl_ml"  # A saved step refers to it by this name.
