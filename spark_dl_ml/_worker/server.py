"""The main program of a process that runs a framework for tasks, which call it over a Unix socket.

It ends at its first error, and when a task is killed in the midst of a call. Either may have left a
broken CUDA context or a collective that never finishes, so no later task gets this process.
"""

import ctypes
import os
import pickle
import queue
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from spark_dl_ml._errors import portable

_SET_PARENT_DEATH_SIGNAL = 1  # From Linux's prctl.h.
_COUNT = struct.Struct("!Q")
_CREDENTIALS = struct.Struct("iII")  # A process, a user and a group.
_PULSE_SECONDS = 1
# One task of a query follows another within this time.
_LINGER_SECONDS = 3

_calls: queue.Queue[Callable[[], None]] = queue.Queue()
_callers: set["Caller"] = set()
_current: "Caller | None" = None
_when_idle: list[Callable[[], None]] = []


@dataclass(eq=False)
class Connection:
    """Carries Python objects. Arrays go straight from and to their own memory."""

    socket: socket.socket
    _sending: threading.Lock = field(default_factory=threading.Lock)

    def send(self, *message: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        content = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
        parts = [memoryview(content), *(each.raw() for each in buffers)]
        with self._sending:
            self.socket.sendall(b"".join(map(_COUNT.pack, [len(parts), *map(len, parts)])))
            for part in filter(len, parts):
                self.socket.sendall(part)

    def receive(self) -> tuple[Any, ...]:
        return self.receive_pickled()()

    def receive_pickled(self) -> Callable[[], tuple[Any, ...]]:
        """Read a message, and return a function that unpickles it, which may import or fail."""
        (count,) = _COUNT.unpack(self._read(_COUNT.size))
        sizes = _COUNT.iter_unpack(self._read(count * _COUNT.size))
        content, *buffers = (self._read(size) for (size,) in sizes)
        return lambda: pickle.loads(content, buffers=buffers)

    def has_hung_up(self) -> bool:
        try:
            return not self.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def _read(self, size: int) -> bytearray:
        buffer = bytearray(size)
        left = memoryview(buffer)
        while left:
            if not (received := self.socket.recv_into(left)):
                raise ConnectionResetError("The other process hung up.")
            left = left[received:]
        return buffer


class Caller:
    """A task that is connected. A thread reads its calls, and the main thread runs them."""

    def __init__(self, connected: socket.socket) -> None:
        self._connection = Connection(connected)
        self._function: Callable[..., Any] | None = self._open
        self.listener: socket.socket | None = None
        """The port that the task handed over, if any."""
        _callers.add(self)
        threading.Thread(target=self._serve, daemon=True).start()

    def tell(self, message: Any) -> None:
        self._connection.send("tell", message)

    def ask(self, question: Any) -> Any:
        self._connection.send("ask", question)
        return self._connection.receive()[0]

    def _open(self, paths: list[str], function: bytes) -> int:
        sys.path[:] = dict.fromkeys([*paths, *sys.path])
        self._function = pickle.loads(function)
        return os.getpid()

    def _serve(self) -> None:
        with suppress(OSError):
            for descriptor in socket.recv_fds(self._connection.socket, 1, 1)[1]:
                self.listener = socket.socket(fileno=descriptor)
            while True:
                self._wait_for(self._connection.receive_pickled())
        _calls.put(self._close)

    def _wait_for(self, arguments: Callable[[], tuple[Any, ...]]) -> None:
        outcome: queue.Queue[Any] = queue.Queue()
        _calls.put(partial(self._run, arguments, outcome.put))
        while True:
            with suppress(queue.Empty):
                return self._reply(outcome.get(timeout=_PULSE_SECONDS))
            if _current is self and self._connection.has_hung_up():
                end(1)
            with suppress(OSError):
                self._connection.send("pulse")

    def _run(self, arguments: Callable[[], tuple[Any, ...]], done: Callable[[Any], None]) -> None:
        global _current
        _current = self
        try:
            assert self._function is not None
            result = self._function(*arguments())
        except Exception as error:
            self._fail(error)
        _current = None
        done(result)

    def _reply(self, result: Any) -> None:
        try:
            self._connection.send("result", result)
        except OSError:
            raise
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> NoReturn:
        with suppress(OSError):
            self._connection.send("error", portable(error), traceback.format_exc())
        end(1)

    def _close(self) -> None:
        self._function = None
        for each in filter(None, [self._connection.socket, self.listener]):
            each.close()
        _callers.discard(self)


def caller() -> Caller:
    """Return the task whose call is running."""
    assert _current is not None
    return _current


def when_idle(*steps: Callable[[], None]) -> None:
    """Have these called in order, a moment after the last task has left, instead of any others."""
    _when_idle[:] = steps


def is_own_user(connected: socket.socket) -> bool:
    """Whether the peer is this user. Anyone reaches an abstract socket, and both ends unpickle."""
    credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()


def serve_parent(descriptor: int) -> None:
    """Serve the one task that started this process."""
    if sys.platform == "linux":  # This ends even a child that is frozen.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    Caller(socket.socket(fileno=descriptor))
    while _callers:
        _calls.get()()


def serve_all(descriptor: int, idle_seconds: float) -> None:
    """Serve every task that connects, until none has for `idle_seconds`."""
    listener = socket.socket(fileno=descriptor)
    listener.set_inheritable(False)
    _accept(listener)
    threading.Thread(target=_accept_all, args=(listener,), daemon=True).start()
    busy = time.monotonic()
    while _callers or time.monotonic() - busy < idle_seconds:
        try:
            call = _calls.get(timeout=0.2)
        except queue.Empty:
            while _when_idle and not _callers and time.monotonic() - busy > _LINGER_SECONDS:
                _when_idle.pop(0)()
        else:
            call()
            del call  # It holds a batch.
            busy = time.monotonic()
    end()


def _accept_all(listener: socket.socket) -> None:
    while True:
        _accept(listener)


def _accept(listener: socket.socket) -> None:
    connected = listener.accept()[0]
    if is_own_user(connected):
        Caller(connected)
    else:
        connected.close()


def end(status: int = 0) -> NoReturn:
    """Exit at once. Python's own way out runs destructors, and NCCL's waits for the other ranks."""
    os._exit(status)
