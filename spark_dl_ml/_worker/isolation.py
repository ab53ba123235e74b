"""Decides which process runs a rank, and so how a process that has touched a GPU ends.

On a machine with GPUs, Spark's own Python worker runs no rank: it serves other tasks afterwards,
whatever has become of its CUDA context. The rank's process sees its own GPU alone, or none.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from spark_dl_ml._worker import gpus, server
from spark_dl_ml._worker.child import in_child
from spark_dl_ml._worker.rank import Rank, nothing
from spark_dl_ml._worker.warm import in_warm_process

T = TypeVar("T")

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
