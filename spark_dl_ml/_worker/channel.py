"""A connection from tasks to the driver, for progress, heartbeats, failures and large results.

Where the driver is out of reach, messages are dropped. Only ranks without a barrier stage depend on
it, to find each other. A connection must open with the job's secret. Each message is then a line of
JSON, and only an upload is followed by other bytes.
"""

import hmac
import io
import json
import math
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any

Message = dict[str, Any]
Receiver = Callable[[Message], Any]
"""Gets each message. What it returns for a question is the answer, and for an upload the file."""

_LONGEST_LINE = 1 << 16
_PATIENCE_SECONDS = 2


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    secret: str = field(repr=False)


class Sender:
    """A task's end, for any thread. It connects when there is first something to say."""

    def __init__(self, address: Address | None) -> None:
        self._address, self._lock = address, threading.Lock()
        self._socket: socket.socket | None = None
        self._next_try, self._pause = 0.0, math.inf  # A driver that never answered is given up.

    @property
    def has_given_up(self) -> bool:
        return self._address is None or self._next_try == math.inf

    def send(self, message: Message) -> bool:
        """Send a message, and return whether it went out."""
        return self._exchange(message) is not None

    def ask(self, question: Message) -> Any:
        """Return the driver's answer, or None if none came."""
        return json.loads(self._exchange({"question": question}) or "null")

    def _exchange(self, message: Message) -> bytes | None:
        with self._lock:
            if self._address is None or time.monotonic() < self._next_try:
                return None
            try:
                if self._socket is None:
                    self._socket = _connect(self._address)
                    self._pause = _PATIENCE_SECONDS
                self._socket.sendall(_line(message))
                return _read_line(self._socket) if "question" in message else b""
            except OSError:
                self._hang_up(self._pause)
                return None

    def close(self) -> None:
        with self._lock:
            self._hang_up(math.inf)

    def _hang_up(self, seconds: float) -> None:
        if self._socket is not None:
            self._socket.close()
        self._socket, self._next_try = None, time.monotonic() + seconds


def answers(address: Address) -> bool:
    """Whether the driver can be reached."""
    with suppress(OSError), _connect(address):
        return True
    return False


def upload(address: Address, name: str, blocks: Iterable[bytes], timeout: float) -> None:
    """Send a file on a connection of its own, and wait until the driver has it all."""
    with _connect(address) as connection:
        connection.settimeout(timeout)
        connection.sendall(_line({"upload": name}))
        for block in blocks:
            connection.sendall(block)
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)


def _connect(address: Address) -> socket.socket:
    connection = socket.create_connection((address.host, address.port), _PATIENCE_SECONDS)
    connection.sendall(f"{address.secret}\n".encode())
    return connection


def _line(value: Any) -> bytes:
    return f"{json.dumps(value)}\n".encode()


def _read_line(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:
        if not (line := stream.readline()).endswith(b"\n"):
            raise ConnectionResetError
    return line


@contextmanager
def listen(host: str | None, receive: Receiver) -> Iterator[Address | None]:
    """Listen on the driver. `receive` gets one message at a time, and none after this block."""
    server = None
    if host is not None:
        with suppress(OSError):  # Behind NAT, the address that executors use is not ours to bind.
            server = socket.create_server((host, 0))
    if host is None or server is None:
        yield None
        return
    address = Address(host, server.getsockname()[1], secrets.token_hex(16))
    stop, stopped = socket.socketpair()
    thread = threading.Thread(
        target=_accept_all, args=(server, stopped, address.secret, receive), daemon=True
    )
    with server, stopped:
        thread.start()
        try:
            yield address
        finally:
            stop.close()
            thread.join()


def _accept_all(
    server: socket.socket, stopped: socket.socket, secret: str, receive: Receiver
) -> None:
    """Serve each connection in a thread, until the other end of `stopped` is closed."""
    threads, lock = [], threading.Lock()
    while stopped not in wait([server, stopped]):
        incoming = _Incoming(server.accept()[0], stopped)
        thread = threading.Thread(target=incoming.serve, args=(secret, receive, lock), daemon=True)
        thread.start()
        threads.append(thread)
    for thread in threads:
        thread.join()


class _Incoming(io.RawIOBase):
    """The driver's end of one connection."""

    def __init__(self, connection: socket.socket, stopped: socket.socket) -> None:
        self._connection, self._stopped = connection, stopped
        connection.settimeout(_PATIENCE_SECONDS)

    def serve(self, secret: str, receive: Receiver, lock: threading.Lock) -> None:
        with suppress(OSError), self._connection, io.BufferedReader(self, _LONGEST_LINE) as stream:
            if not hmac.compare_digest(stream.readline(_LONGEST_LINE), f"{secret}\n".encode()):
                return
            while (line := stream.readline(_LONGEST_LINE)).endswith(b"\n"):
                with lock:
                    answer = receive(message := json.loads(line))
                if "upload" in message:
                    shutil.copyfileobj(stream, answer)
                elif "question" in message:
                    self._connection.sendall(_line(answer))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Wait for data. Once the driver stops listening, read only what has been sent already."""
        has_data = self._connection in wait([self._connection, self._stopped])
        return self._connection.recv_into(buffer) if has_data else 0
