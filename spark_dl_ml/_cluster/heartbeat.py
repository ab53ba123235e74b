"""Tells the driver of a task that is frozen or cut off, which Spark would wait for."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from spark_dl_ml._worker.channel import Message

_SECONDS = 1.0
# Once Spark has started a task again, this much silence shows that the first attempt is gone.
_REPLACED_SECONDS = 15


@contextmanager
def every_second(action: Callable[[], object]) -> Iterator[None]:
    """Call `action` in a thread for as long as the block runs."""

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


def wait_to_be_killed(send: Callable[[Message], object], partition: int) -> None:
    """Keep a task's speculative copy idle. This returns if the driver is out of reach."""
    while send({"heartbeat": partition, "copy": True}):
        time.sleep(_SECONDS)


class HeartbeatMonitor:
    """Notices a task whose heartbeats stop. One that never reached the driver is not watched."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._looked = timeout, time.monotonic()
        # Times of the last heartbeat: of running tasks, of all tasks, and of speculative copies.
        self._heard: dict[int, float] = {}
        self._latest: dict[int, float] = {}
        self._copies: dict[int, float] = {}
        self.has_heard_any = False

    def receive(self, message: Message) -> None:
        self.has_heard_any = True
        task, now = message["heartbeat"], time.monotonic()
        if "copy" in message:
            self._copies[task] = now
            self._latest.setdefault(task, now)
            return
        self._heard[task] = self._latest[task] = now
        if message["last"]:
            del self._heard[task]

    def silent_task(self) -> tuple[int, float] | None:
        """Return a task that is silent for too long, and the limit. Call this every second."""
        now, heard = time.monotonic(), self._heard.copy()
        stalled, self._looked = now - self._looked > 2 * _SECONDS, now
        if stalled:  # The driver itself was held up, and has yet to read what came meanwhile.
            return None
        for task, copy in self._copies.copy().items():
            if copy - self._latest.get(task, copy) > _REPLACED_SECONDS:
                return task, _REPLACED_SECONDS
        silent = (task for task, last in heard.items() if now - last > self._timeout)
        return next(((task, self._timeout) for task in silent), None)
