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
def beating(send: Callable[[Message], object], partition: int) -> Iterator[None]:
    beat = {"heartbeat": partition, "last": False}
    try:
        with every_second(lambda: send(beat)):
            yield
    finally:
        send(beat | {"last": True})


class HeartbeatMonitor:
    """Notices a task whose heartbeats stop. One that never reached the driver is not watched."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._looked = timeout, time.monotonic()
        self._heard: dict[int, float] = {}
        self.has_heard_any = False

    def receive(self, message: Message) -> None:
        self.has_heard_any = True
        if message["last"]:
            self._heard.pop(message["heartbeat"], None)
        else:
            self._heard[message["heartbeat"]] = time.monotonic()

    def silent_task(self) -> int | None:
        """Return a task that has been silent for too long, if any. Call this every second."""
        now, heard = time.monotonic(), self._heard.copy()
        stalled, self._looked = now - self._looked > 2 * _SECONDS, now
        if stalled:  # The driver itself was held up, and has yet to read what came meanwhile.
            return None
        return next((task for task, last in heard.items() if now - last > self._timeout), None)
