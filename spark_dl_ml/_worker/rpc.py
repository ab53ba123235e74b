"""Function calls over a Unix socket, between a task and a process that works for it."""

import pickle
import socket
import struct
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_COUNT = struct.Struct("!Q")


class ChildTraceback(Exception):
    """Stands as the cause of an error from the other process, to show where that was raised."""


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
        return self.receive_later()()

    def receive_later(self) -> Callable[[], tuple[Any, ...]]:
        """Reads a message, and returns what unpickles it, which may import modules or fail."""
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


@dataclass(frozen=True)
class Remote:
    """The task's stub for a function in another process. It raises `OSError` if that one ends."""

    connection: Connection
    callback: Callable[[Any], Any]
    """Gets what the function passes to `Caller.tell` or `Caller.ask`."""

    def open(self, function: Callable[..., Any], listener: socket.socket | None = None) -> int:
        """Hands over the function that calls go to, and returns the other process's id."""
        descriptors = [listener.fileno()] if listener else []
        socket.send_fds(self.connection.socket, [b"."], descriptors)
        # With the paths that addPyFile has added since that process started.
        return self(sys.path, pickle.dumps(function))

    def __call__(self, *arguments: Any) -> Any:
        self.connection.send(*arguments)
        while True:
            match self.connection.receive():
                case "result", value:
                    return value
                case "tell", message:
                    self.callback(message)
                case "ask", question:
                    self.connection.send(self.callback(question))
                case "error", error, trace:
                    raise error from ChildTraceback(trace)
