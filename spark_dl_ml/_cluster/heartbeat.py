"""Tells the driver of a task that is frozen or cut off, which Spark would wait for."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from spark_dl_ml._worker.channel import Message

_SECONDS = 1.0


@contextmanager
def every_second(action: Callable[[], object]) -> Iterator[None]:
    def repeat() -> None:
        pause = 0.0
        while not done.wait(pause):
            with suppress(Exception):  # The next call may well succeed.
                action()
            pause = _SECONDS

    done, thread = threading.Event(), threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def beating(send: Callable[[Message], object], partition: int, attempt: int) -> Iterator[None]:
    beat = {"heartbeat": partition, "attempt": attempt, "last": False}
    try:
        with every_second(lambda: send(beat)):
            yield
    finally:
        send(beat | {"last": True})


class HeartbeatMonitor:
    """It knows only the tasks that it has heard, since others may have no way to the driver."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._looked = timeout, time.monotonic()
        self._heard: dict[int, float] = {}
        self._attempts: dict[int, int] = {}

    @property
    def has_heard_any(self) -> bool:
        return bool(self._attempts)

    def is_a_retry(self, message: Message) -> bool:
        first = self._attempts.setdefault(message["heartbeat"], message["attempt"])
        return message["attempt"] != first

    def receive(self, message: Message) -> None:
        if message["last"]:
            self._heard.pop(message["heartbeat"], None)
        else:
            self._heard[message["heartbeat"]] = time.monotonic()

    def silent_task(self) -> int | None:
        """To be called every second."""
        now, heard = time.monotonic(), self._heard.copy()
        stalled, self._looked = now - self._looked > 2 * _SECONDS, now
        if stalled:  # The driver itself was held up, and has yet to read what came meanwhile.
            return None
        return next((task for task, last in heard.items() if now - last > self._timeout), None)
