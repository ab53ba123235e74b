"""Decides, alike on all ranks, after which steps of a long epoch a checkpoint is due."""

import time
from collections.abc import Callable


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
