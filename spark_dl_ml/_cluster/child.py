"""Calls a function in a fresh Python process, for a framework that can be set up only once in each.

The child ends when its parent does, even if that is killed. `multiprocessing` would leave a helper
process behind, and would import the Spark worker's main module again.
"""

import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, TypeVar

from spark_dl_ml._cluster.channel import Message
from spark_dl_ml._cluster.rank import Rank, nothing
from spark_dl_ml._errors import Crashed

T = TypeVar("T")

_SET_PARENT_DEATH_SIGNAL = 1  # From Linux's prctl.h.
_EXIT_SECONDS = 10
_LONGEST_LINE = 4000

_parent: Connection


class ChildTraceback(Exception):
    """Stands as the cause of an error from the child, to show where that was raised."""


@contextmanager
def in_child(
    function: Callable[..., T],
    receive: Callable[[Message], object] = nothing,
    descriptors: Sequence[int] = (),
    show: Callable[[str], None] | None = None,
) -> Iterator[Callable[..., T]]:
    """Yields a stand-in for `function`, which keeps its state in the child between calls.

    `show` is for the user's own program: it gets each line of output, and the child gets time to
    exit as a program does.
    """
    ours, theirs = Pipe()
    with theirs:
        code = f"import {__name__} as child; child.serve({theirs.fileno()})"
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", code],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if show else None,
            stderr=subprocess.STDOUT if show else None,
            errors="replace",
            pass_fds=[theirs.fileno(), *descriptors],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # With addPyFile's paths.
        )
    relay = threading.Thread(target=_relay, args=(process.stdout, show), daemon=True)
    relay.start()

    def call(*arguments: Any) -> T:
        try:
            ours.send(arguments)
            while (reply := ours.recv())[0] == "message":
                receive(reply[1])
        except (EOFError, OSError):
            raise Crashed(
                f"The framework's process ended with status {process.wait()}: it crashed or ran "
                "out of memory. The executor's log says more."
            ) from None
        if reply[0] == "error":
            # A namesake: the class itself may need a framework that this process has not imported.
            raise type(reply[1], (Exception,), {})(reply[2]) from ChildTraceback(reply[3])
        return reply[1]

    try:
        ours.send_bytes(pickle.dumps(function))
        yield call
        ours.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS if show else 0)
    finally:
        ours.close()
        process.kill()
        process.wait()
        assert process.stdin is not None
        process.stdin.close()
        relay.join(1)  # A process that the child started may keep the pipe open.


def _relay(output: IO[str] | None, show: Callable[[str], None] | None) -> None:
    if output and show:
        with output:
            while line := output.readline(_LONGEST_LINE):
                show(line.rstrip("\n"))


def as_rank_in_child(
    main: Callable[[Rank], T], rank: Rank, show: Callable[[str], None] | None = None
) -> T:
    descriptors = [rank.listener.fileno()] if rank.listener else []
    portable = replace(rank, send=_tell_parent, inbox=(), listener=None, wait_for_all=nothing)
    with in_child(partial(_as_rank, main, portable), rank.send, descriptors, show) as call:
        if rank.listener:
            rank.listener.close()  # The child alone holds the port now.
        result = call(*descriptors)
        if show:  # The others' programs may still need a server that this one runs.
            rank.wait_for_all()
        return result


def _as_rank(main: Callable[[Rank], T], rank: Rank, descriptor: int | None = None) -> T:
    return main(
        rank if descriptor is None else replace(rank, listener=socket.socket(fileno=descriptor))
    )


def _tell_parent(message: Message) -> None:
    _parent.send(("message", message))


def serve(descriptor: int) -> None:
    """The child's main function."""
    global _parent
    _parent = Connection(descriptor)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if sys.platform == "linux":  # This ends even a child that is frozen.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    function = _parent.recv()
    while True:
        try:
            arguments = _parent.recv()
        except EOFError:
            return
        try:
            _parent.send(("result", function(*arguments)))
        except Exception as error:
            _parent.send(("error", type(error).__name__, str(error), traceback.format_exc()))


def _end_with_parent() -> None:
    os.read(0, 1)  # Nothing is ever written, so this returns when the parent's end closes.
    os._exit(1)
