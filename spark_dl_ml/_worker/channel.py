"""A connection from tasks to the driver, for progress, heartbeats, failures and large results.

Where the driver is out of reach, messages are dropped. Only ranks without a barrier stage depend on
it, to find each other. A connection must open with the job's secret. Each message is then a line of
JSON, and only an upload is followed by other bytes.
"""

import hmac
import json
import math
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any

Message = dict[str, Any]
Receiver = Callable[[Message], Any]
"""Gets each message. What it returns for a question is the answer, and for an upload the file."""

_LONGEST_LINE = 1 << 16
_PATIENCE_SECONDS = 2


_HEARTBEAT_SECONDS = 1.0
# Once Spark has started a task again, this much silence shows that the first attempt is gone.
_REPLACED_SECONDS = 15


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
                self._socket.sendall(f"{json.dumps(message)}\n".encode())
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
        connection.sendall(f"{json.dumps({'upload': name})}\n".encode())
        _read_line(connection)  # From now on the driver looks for no more lines.
        for block in blocks:
            connection.sendall(block)
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)


def _connect(address: Address) -> socket.socket:
    connection = socket.create_connection((address.host, address.port), _PATIENCE_SECONDS)
    connection.sendall(f"{address.secret}\n".encode())
    return connection


def _read_line(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:
        if not (line := stream.readline()).endswith(b"\n"):
            raise ConnectionResetError
    return line


@contextmanager
def listen(host: str | None, receive: Receiver) -> Iterator[Address | None]:
    """Listen on the driver. `receive` is called from one thread, and not after this block."""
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
        target=_serve, args=(server, stopped, address.secret.encode(), receive), daemon=True
    )
    thread.start()
    try:
        yield address
    finally:
        stop.close()
        thread.join()


@dataclass
class _Peer:
    trusted: bool = False
    unread: bytes = b""
    upload: IO[bytes] | None = None


def _serve(server: socket.socket, stopped: socket.socket, secret: bytes, receive: Receiver) -> None:
    with selectors.DefaultSelector() as selector:
        selector.register(server, selectors.EVENT_READ)
        selector.register(stopped, selectors.EVENT_READ)
        try:
            while ready := _to_handle(selector, stopped):
                for connection, peer in ready.items():
                    assert isinstance(connection, socket.socket)
                    if connection is server:
                        selector.register(server.accept()[0], selectors.EVENT_READ, _Peer())
                    elif not _read(connection, peer, secret, receive):
                        selector.unregister(connection)
                        connection.close()
        finally:
            for key in selector.get_map().values():
                assert isinstance(key.fileobj, socket.socket)
                key.fileobj.close()


def _to_handle(selector: selectors.BaseSelector, stopped: socket.socket) -> dict[Any, Any]:
    """Wait for sockets with data. Once told to stop, return only what tasks have sent already."""
    ready = {key.fileobj: key.data for key, _ in selector.select()}
    if stopped in ready:
        return {c: peer for c, peer in ready.items() if peer and peer.trusted and not peer.upload}
    return ready


def _read(connection: socket.socket, peer: _Peer, secret: bytes, receive: Receiver) -> bool:
    """Handle what has arrived, and say whether to keep the connection."""
    try:
        data = connection.recv(_LONGEST_LINE)
        if peer.upload:
            return peer.upload.write(data) > 0
    except OSError:
        return False
    *lines, peer.unread = (peer.unread + data).split(b"\n")
    for line in lines:
        if peer.trusted:
            answer = receive(message := json.loads(line))
            if "upload" in message:
                peer.upload = answer
                return _reply(connection, True)
            if "question" in message and not _reply(connection, answer):
                return False
        elif hmac.compare_digest(line, secret):
            peer.trusted = True
        else:
            return False
    return bool(data) and len(peer.unread) <= _LONGEST_LINE


def _reply(connection: socket.socket, answer: Any) -> bool:
    try:
        connection.settimeout(_PATIENCE_SECONDS)
        connection.sendall(f"{json.dumps(answer)}\n".encode())
    except OSError:
        return False
    return True


@contextmanager
def every_second(action: Callable[[], object]) -> Iterator[None]:
    """Call `action` in a thread for as long as the block runs."""

    def repeat() -> None:
        pause = 0.0
        while not done.wait(pause):
            with suppress(Exception):  # The next call may well succeed.
                action()
            pause = _HEARTBEAT_SECONDS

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
        time.sleep(_HEARTBEAT_SECONDS)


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
        stalled, self._looked = now - self._looked > 2 * _HEARTBEAT_SECONDS, now
        if stalled:  # The driver itself was held up, and has yet to read what came meanwhile.
            return None
        for task, copy in self._copies.copy().items():
            if copy - self._latest.get(task, copy) > _REPLACED_SECONDS:
                return task, _REPLACED_SECONDS
        silent = (task for task, last in heard.items() if now - last > self._timeout)
        return next(((task, self._timeout) for task in silent), None)
