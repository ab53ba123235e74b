"""Makes calls to a server in a thread, since a client may retry for minutes when that is down."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue

PATIENCE_SECONDS = 20.0


class AsyncLogger:
    """Makes the calls that it is sent one by one, in order."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._busy_since: float | None = None
        threading.Thread(target=self._serve, daemon=True).start()

    def send(self, call: Callable[[], None]) -> None:
        self._calls.put(call)

    def wait(self) -> bool:
        """Wait until all calls are done, and return False if a single one takes too long."""
        done = threading.Event()
        self.send(done.set)
        while not done.wait(0.05):
            if (since := self._busy_since) and time.monotonic() - since > PATIENCE_SECONDS:
                return False
        return True

    def _serve(self) -> None:
        while True:
            call = self._calls.get()
            self._busy_since = time.monotonic()
            with suppress(Exception):  # A call reports its own failure. The next must still go.
                call()
            self._busy_since = None
            del call


@cache
def logger_for(server: str) -> AsyncLogger:
    return AsyncLogger()
