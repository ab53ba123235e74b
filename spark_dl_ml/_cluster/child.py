"""Calls a function in a fresh Python process, for a framework that can be set up only once in each.

The child ends when its parent does, even if that is killed. `multiprocessing` would leave a helper
process behind, and would import the Spark worker's main module again.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from spark_dl_ml._cluster.channel import Message
from spark_dl_ml._cluster.rank import Rank
from spark_dl_ml._errors import PeerLost

T = TypeVar("T")

_parent: Connection


class ChildTraceback(Exception):
    """Stands as the cause of an error from the child, to show where that was raised."""


@contextmanager
def in_child(
    function: Callable[..., T],
    receive: Callable[[Message], None] = lambda message: None,
    descriptors: Sequence[int] = (),
) -> Iterator[Callable[..., T]]:
    """Yields a stand-in for `function`, which keeps its state in the child between calls."""
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as child; child.serve({theirs.fileno()})"],
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno(), *descriptors],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # With addPyFile's paths.
        )

    def call(*arguments: Any) -> T:
        try:
            ours.send(arguments)
            while (reply := ours.recv())[0] == "message":
                receive(reply[1])
        except (EOFError, OSError):
            raise PeerLost(
                f"The framework's process ended with status {process.wait()}: it crashed or ran "
                "out of memory. The executor's log says more."
            ) from None
        if reply[0] == "error":
            # A namesake: the class itself may need a framework that this process has not imported.
            raise type(reply[1], (Exception,), {})(reply[2]) from ChildTraceback(reply[3])
        return reply[1]

    with ours, process:
        try:
            ours.send_bytes(pickle.dumps(function))
            yield call
        finally:
            process.kill()


def as_rank_in_child(main: Callable[[Rank], T], rank: Rank) -> T:
    descriptors = [rank.listener.fileno()] if rank.listener else []
    portable = replace(rank, send=_tell_parent, listener=None)
    with in_child(partial(_as_rank, main, portable), rank.send, descriptors) as call:
        if rank.listener:
            rank.listener.close()  # The child alone holds the port now.
        return call(*descriptors)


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
    function = _parent.recv()
    while True:
        arguments = _parent.recv()
        try:
            _parent.send(("result", function(*arguments)))
        except Exception as error:
            _parent.send(("error", type(error).__name__, str(error), traceback.format_exc()))


def _end_with_parent() -> None:
    os.read(0, 1)  # Nothing is ever written, so this returns when the parent's end closes.
    os._exit(1)
