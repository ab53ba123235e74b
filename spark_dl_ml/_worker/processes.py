"""Runs a function in another process: a fresh one, or a warm one that outlives its task."""

import errno
import hashlib
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import IO, Any, TypeVar

import psutil

from spark_dl_ml._errors import Crashed
from spark_dl_ml._worker import gpus, server
from spark_dl_ml._worker.rank import Rank, Resources, nothing
from spark_dl_ml._worker.server import Connection, Remote

# Calls a function in a fresh Python process, which ends with the task, even one that is killed.
# `multiprocessing` would leave a helper process behind, and would import the Spark worker's main
# module again.


T = TypeVar("T")

_EXIT_SECONDS = 10
_LONGEST_LINE = 4000


def start(
    call: str, given: socket.socket, environment: Mapping[str, str], **options: Any
) -> subprocess.Popen[Any]:
    """Starts Python with this call of a function in `server`, which names the `given` socket."""
    return subprocess.Popen(
        [sys.executable, "-u", "-c", f"import {server.__name__} as server; server.{call}"],
        stdin=subprocess.DEVNULL,
        pass_fds=[given.fileno()],
        # With addPyFile's paths.
        env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)},
        **options,
    )


@contextmanager
def in_child(
    function: Callable[..., T],
    *,
    environment: Mapping[str, str],
    callback: Callable[[Any], Any],
    listener: socket.socket | None = None,
    timeout: float | None = None,
    show: Callable[[str], None] | None = None,
) -> Iterator[Callable[..., T]]:
    """Yields a stand-in for `function`, which keeps its state in the child between calls.

    The child is taken for frozen after `timeout` seconds of silence. `show` is for the user's own
    program: it gets each line of output, and the child gets time to exit as a program does.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        process = start(f"serve_parent({theirs.fileno()})", theirs, environment, **output)
    assertions: list[str] = []
    relay = threading.Thread(target=_relay, args=(process.stdout, show, assertions), daemon=True)
    relay.start()
    ours.settimeout(timeout)
    remote = Remote(Connection(ours), callback)

    def guarded(action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except TimeoutError:
            raise Crashed(f"The framework's process was silent for {timeout:g} seconds.") from None
        except OSError:
            status = process.wait()
            relay.join(1)
        if assertions:  # NCCL's watchdog may abort the process before Python hears of the error.
            raise RuntimeError(assertions[0])
        raise Crashed(
            f"The framework's process ended with status {status}: it crashed or ran out of "
            "memory. The executor's log says more."
        )

    try:
        guarded(remote.open, function, listener)
        yield lambda *arguments: guarded(remote, *arguments)
        ours.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS if show else 0)
    finally:
        ours.close()
        process.kill()
        process.wait()
        relay.join(1)  # A process that the child started may keep the pipe open.


def _relay(output: IO[str], show: Callable[[str], None] | None, assertions: list[str]) -> None:
    """Passes the child's output on, and keeps the first line that tells of a device-side assert."""
    with output:
        while line := output.readline(_LONGEST_LINE):
            if not assertions and "device-side assert triggered" in line:
                assertions.append(line.strip())
            if show:
                show(line.rstrip("\n"))
            else:
                sys.stderr.write(line)


# Calls a function in a process that outlives its task, so that the next one starts warm. Spark
# hands a task to any of its Python workers, and keeps them all. If each opened a CUDA context, they
# would fill the GPU. So all of an executor's workers find the same process by its name.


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
            process = start(call, listener, gpus.only(gpu))
            threading.Thread(target=process.wait, daemon=True).start()  # It leaves no zombie.
            # While the name is still ours, so that a process that fails to start is noticed.
            connected = socket.socket(socket.AF_UNIX)
            connected.connect(name)
            return connected


# Decides which process runs a rank, and so how a process that has touched a GPU ends. On a machine
# with GPUs, Spark's own Python worker runs no rank: it serves other tasks afterwards, whatever has
# become of its CUDA context. The rank's process sees its own GPU alone, or none.


# A process gives its first sign of life only once Python has started.
_START_SECONDS = 10


def run_reusing_a_process(main: Callable[[Rank], T], rank: Rank, framework: object) -> T:
    """Run a rank that leaves nothing behind if it succeeds: here, or in a warm process."""
    if rank.slot.gpu is None and not gpus.visible():
        return main(rank)
    process = in_warm_process(
        _portable(main, rank),
        purpose=("training", framework, rank.slot.number, rank.resources.cores),
        gpu=rank.slot.gpu,
        resources=rank.resources,
        callback=rank.send,
        listener=rank.listener,
        timeout=rank.timeout + _START_SECONDS,
    )
    return _run(process, rank, nothing)


def run_in_a_fresh_process(
    main: Callable[[Rank], T], rank: Rank, show: Callable[[str], None] | None = None
) -> T:
    """Run a rank in a new process. `show` gets the output of the user's own program."""
    process = in_child(
        _portable(main, rank),
        environment=gpus.only(rank.slot.gpu),
        callback=rank.send,
        listener=rank.listener,
        timeout=None if show else rank.timeout + _START_SECONDS,
        show=show,
    )
    # The others' programs may still need a server that this one runs.
    return _run(process, rank, rank.wait_for_all if show else nothing)


def _run(
    process: AbstractContextManager[Callable[[], T]], rank: Rank, before_end: Callable[[], None]
) -> T:
    with process as call:
        if rank.listener:
            rank.listener.close()  # The other process alone holds the port now.
        result = call()
        before_end()
        return result


def _portable(main: Callable[[Rank], T], rank: Rank) -> Callable[[], T]:
    bare = replace(rank, send=nothing, inbox=(), listener=None, wait_for_all=nothing)
    return partial(_as_rank, main, bare)


def _as_rank(main: Callable[[Rank], T], rank: Rank) -> T:
    task = server.caller()
    rank.resources.adopt_files()
    return main(replace(rank, send=task.tell, listener=task.listener))
