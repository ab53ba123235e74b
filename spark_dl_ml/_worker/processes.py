"""Runs a rank or a network in another process: a fresh one, or a warm one that outlives its task.

On a machine with GPUs, Spark's own Python worker runs no rank: it serves other tasks afterwards,
whatever has become of its CUDA context. The other process sees its own GPU alone, or none.
"""

import errno
import hashlib
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any, TypeVar

import psutil

from spark_dl_ml._errors import Crashed
from spark_dl_ml._worker import gpus, server
from spark_dl_ml._worker.rank import Rank, Resources, nothing

T = TypeVar("T")

# A process gives its first sign of life only once Python has started.
_START_SECONDS = 10
_EXIT_SECONDS = 10
_LONGEST_LINE = 4000
# A warm process that a task finds may be about to end, from idleness or another task's error.
_ATTEMPTS = 4


def run_in_a_fresh_process(
    main: Callable[[Rank], T], rank: Rank, show: Callable[[str], None] | None = None
) -> T:
    """Run a rank in a new process, which ends with the task, even with one that is killed.

    `show` is for the user's own program, and gets each line of its output. Such a program may be
    silent for any time, and exits in Python's usual way.
    """
    if rank.resources.has_fresh_process and not show:
        return main(rank)
    ours, theirs = socket.socketpair()
    with theirs:
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        process = _start(f"serve_parent({theirs.fileno()})", theirs, rank.slot.gpu, **output)
    assertions: list[str] = []
    relay = threading.Thread(target=_relay, args=(process.stdout, show, assertions), daemon=True)
    relay.start()
    timeout = None if show else rank.timeout + _START_SECONDS
    try:
        result = _Client(lambda: ours, _portable(main, rank), rank.send, rank.listener, timeout)()
    except TimeoutError:
        raise Crashed(f"The framework's process was silent for {timeout:g} seconds.") from None
    except (OSError, psutil.NoSuchProcess):
        status = process.wait()
        relay.join(1)
        if assertions:  # NCCL's watchdog may abort the process before Python hears of the error.
            raise RuntimeError(assertions[0]) from None
        raise Crashed(
            f"The framework's process ended with status {status}: it crashed or ran out of "
            "memory. The executor's log says more."
        ) from None
    else:
        if show:
            rank.wait_for_all()  # The others' programs may still need a server that this one runs.
            ours.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        return result
    finally:
        ours.close()
        process.kill()
        process.wait()
        relay.join(1)  # A process that the child started may keep the pipe open.


def run_reusing_a_process(main: Callable[[Rank], T], rank: Rank, framework: object) -> T:
    """Run a rank that leaves nothing behind if it succeeds: here, or in a warm process."""
    if rank.slot.gpu is None and not gpus.visible():
        return main(rank)
    with in_warm_process(
        _portable(main, rank),
        purpose=("training", framework, rank.slot.number, rank.resources.cores),
        gpu=rank.slot.gpu,
        resources=rank.resources,
        callback=rank.send,
        listener=rank.listener,
        timeout=rank.timeout + _START_SECONDS,
    ) as call:
        return call()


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

    Spark hands a task to any of its Python workers, and keeps them all. If each opened a CUDA
    context, they would fill the GPU. So they all find the same process, by a socket's name.
    A `repeatable` call is made again in a new process, if the old one ends without an answer.
    """
    owner, idle_seconds = psutil.Process(resources.owner), resources.idle_seconds
    key = repr((os.geteuid(), owner.pid, owner.create_time(), purpose, gpu, idle_seconds))
    name = f"\0spark-dl-ml-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
    connect = partial(_connect_or_start, name, gpu, idle_seconds)
    with closing(_Client(connect, function, callback, listener, timeout)) as client:
        client.retry(_ATTEMPTS, client.open)
        yield partial(client.retry, _ATTEMPTS if repeatable else 1, client)


class ChildTraceback(Exception):
    """Stands as the cause of an error from the other process, to show where that was raised."""


@dataclass(eq=False)
class _Client:
    """Calls a function in another process. A call raises `OSError` if that ends or stays silent."""

    connect: Callable[[], socket.socket]
    function: Callable[..., Any]
    callback: Callable[[Any], Any]
    """Gets what the function passes to `Caller.tell` or `Caller.ask`."""
    listener: socket.socket | None
    timeout: float | None
    _connection: server.Connection | None = None
    _process: psutil.Process | None = None

    def open(self) -> server.Connection:
        """Connect, and hand over the function and the listener, unless that is done."""
        if self._connection is None:
            self._connection = server.Connection(connected := self.connect())
            connected.settimeout(self.timeout)
            socket.send_fds(connected, [b"."], [self.listener.fileno()] if self.listener else [])
            # The first call opens the function, with the paths that addPyFile has added by now.
            self._process = psutil.Process(self(sys.path, pickle.dumps(self.function)))
            if self.listener:
                self.listener.close()  # The other process alone holds the port now.
        return self._connection

    def __call__(self, *arguments: Any) -> Any:
        (connection := self.open()).send(*arguments)
        while True:
            match connection.receive():
                case "result", value:
                    return value
                case "tell", message:
                    self.callback(message)
                case "ask", question:
                    connection.send(self.callback(question))
                case "error", error, trace:
                    raise error from ChildTraceback(trace)

    def retry(self, attempts: int, action: Callable[..., Any], *arguments: Any) -> Any:
        """End the process if `action` fails. If the process itself failed, go on with a new one."""
        for _ in range(attempts):
            try:
                return action(*arguments)
            except (OSError, psutil.NoSuchProcess):
                self._end_process()
            except BaseException:
                self._end_process()
                raise
        raise Crashed(
            "The framework's process crashed, froze or ran out of memory. The executor's log says "
            "more."
        )

    def close(self) -> None:
        if self._connection is not None:
            self._connection.socket.close()
        self._connection = self._process = None

    def _end_process(self) -> None:
        """Kill the process if it still runs, and wait until its GPU memory is free."""
        with suppress(psutil.NoSuchProcess):
            if process := self._process:
                process.kill()
                while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.02)
        self.close()


def _start(
    call: str, given: socket.socket, gpu: str | None, **options: Any
) -> subprocess.Popen[Any]:
    """Start Python with this call of a function in `server`, which names the `given` socket.

    `multiprocessing` would leave a helper process behind, and import Spark's main module again.
    """
    return subprocess.Popen(
        [sys.executable, "-u", "-c", f"import {server.__name__} as server; server.{call}"],
        stdin=subprocess.DEVNULL,
        pass_fds=[given.fileno()],
        # `sys.path` has addPyFile's paths.
        env={**os.environ, gpus.VISIBLE: gpu or "", "PYTHONPATH": os.pathsep.join(sys.path)},
        **options,
    )


def _connect_or_start(name: str, gpu: str | None, idle_seconds: float) -> socket.socket:
    """Connect to a warm process. Whoever first binds the name starts it, and the others queue."""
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
            process = _start(call, listener, gpu)
            threading.Thread(target=process.wait, daemon=True).start()  # It leaves no zombie.
            # While the name is still ours, so that a process that fails to start is noticed.
            connected = socket.socket(socket.AF_UNIX)
            connected.connect(name)
            return connected


def _relay(output: IO[str], show: Callable[[str], None] | None, assertions: list[str]) -> None:
    """Pass the child's output on, and keep the first line that tells of a device-side assert."""
    with output:
        while line := output.readline(_LONGEST_LINE):
            if not assertions and "device-side assert triggered" in line:
                assertions.append(line.strip())
            if show:
                show(line.rstrip("\n"))
            else:
                sys.stderr.write(line)


def _portable(main: Callable[[Rank], T], rank: Rank) -> Callable[[], T]:
    """Bind `main` to a copy of the rank that can be pickled."""
    bare = replace(rank, send=nothing, inbox=(), listener=None, wait_for_all=nothing)
    return partial(_as_rank, main, bare)


def _as_rank(main: Callable[[Rank], T], rank: Rank) -> T:
    task = server.caller()
    rank.resources.adopt_files()
    return main(replace(rank, send=task.tell, listener=task.listener))
