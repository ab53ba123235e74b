"""Calls a function in a process that outlives its task, so that the next one starts warm.

Spark hands a task to any of its Python workers, and keeps them all. If each opened a CUDA context,
they would fill the GPU. So all of an executor's workers find the same process by its name.
"""

import errno
import hashlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

import psutil

from spark_dl_ml._errors import Crashed
from spark_dl_ml._worker import child, gpus, server
from spark_dl_ml._worker.rank import Resources
from spark_dl_ml._worker.rpc import Connection, Remote

T = TypeVar("T")

# A process that a task finds may be about to end, of idleness or of another task's error.
_ATTEMPTS = 4


@contextmanager
def in_warm_process(
    function: Callable[..., T],
    *,
    purpose: tuple[object, ...],
    gpu: str | None,
    resources: Resources,
    callback: Callable[[Any], Any],
    listener: socket.socket | None = None,
    timeout: float | None = None,
    repeatable: bool = False,
) -> Iterator[Callable[..., T]]:
    """Yield a stub for `function` in the process that this executor keeps for `purpose` and `gpu`.

    A `repeatable` call is made again in a new process, if the old one ends without an answer.
    """
    owner, idle_seconds = psutil.Process(resources.owner), resources.idle_seconds
    key = repr((os.geteuid(), owner.pid, owner.create_time(), purpose, gpu, idle_seconds))
    name = f"\0spark-dl-ml-{hashlib.sha256(key.encode()).hexdigest()[:32]}"

    def connect() -> Remote:
        connected = _connect(name, gpu, idle_seconds)
        connected.settimeout(timeout)
        return Remote(Connection(connected), callback)

    with closing(_Client(connect, function, listener, repeatable)) as client:
        client.call_after_opening(None)
        yield lambda *arguments: client.call_after_opening(arguments)


class _Client:
    def __init__(
        self,
        connect: Callable[[], Remote],
        function: Callable[..., Any],
        listener: socket.socket | None,
        repeatable: bool,
    ) -> None:
        self._connect, self._function = connect, function
        self._listener, self._repeatable = listener, repeatable
        self._remote: Remote | None = None
        self._process: psutil.Process | None = None

    def call_after_opening(self, arguments: tuple[Any, ...] | None) -> Any:
        for _ in range(_ATTEMPTS):
            try:
                if self._remote is None:
                    self._remote = self._connect()
                    self._process = psutil.Process(
                        self._remote.open(self._function, self._listener)
                    )
                return None if arguments is None else self._remote(*arguments)
            except (OSError, psutil.NoSuchProcess):
                self._end_process()
                if arguments is not None and not self._repeatable:
                    break
            except BaseException:
                self._end_process()
                raise
        raise Crashed(
            "The framework's process crashed, froze or ran out of memory. The executor's log says "
            "more."
        )

    def close(self) -> None:
        if self._remote is not None:
            self._remote.connection.socket.close()
        self._remote = self._process = None

    def _end_process(self) -> None:
        """Kill the process if it still runs, and wait until its GPU memory is free."""
        with suppress(psutil.NoSuchProcess):
            if process := self._process:
                process.kill()
                while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.02)
        self.close()


def _connect(name: str, gpu: str | None, idle_seconds: float) -> socket.socket:
    """Connect to the process. Whoever first binds the name starts it, and the others queue."""
    while True:
        connected = socket.socket(socket.AF_UNIX)
        if connected.connect_ex(name) == 0:
            if server.is_own_user(connected):
                return connected
            connected.close()
            raise RuntimeError(f"Another user's process holds the socket {name[1:]}.")
        connected.close()
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(name)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                time.sleep(0.01)
                continue
            listener.listen(socket.SOMAXCONN)
            call = f"serve_all({listener.fileno()}, float('{idle_seconds}'))"
            process = child.start(call, listener, gpus.only(gpu))
            threading.Thread(target=process.wait, daemon=True).start()  # It leaves no zombie.
            # While the name is still ours, so that a process that fails to start is noticed.
            connected = socket.socket(socket.AF_UNIX)
            connected.connect(name)
            return connected
