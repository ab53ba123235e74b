"""Calls a function in a fresh Python process, which ends with the task, even one that is killed.

`multiprocessing` would leave a helper process behind, and would import the Spark worker's main
module again.
"""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeVar

from spark_dl_ml._errors import Crashed
from spark_dl_ml._worker import server
from spark_dl_ml._worker.rpc import Connection, Remote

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
