"""Starts ranks as plain processes on loopback, as `launch` does in Spark's tasks."""

import multiprocessing
import signal
import socket
import warnings
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing import forkserver
from multiprocessing.connection import wait

import cloudpickle

from spark_dl_ml._cluster.results import CRASHED, Failure
from spark_dl_ml._errors import WorkerLost
from spark_dl_ml._worker import gpus, processes
from spark_dl_ml._worker.rank import Rank, Resources, nothing

# Forked from a server that has made the imports, a rank starts in a tenth of a second.
_FORKING = multiprocessing.get_context("forkserver")
_FORKING.set_forkserver_preload(["tests.preloaded"])


def start_importing():
    """The server does so beside the first tests."""
    forkserver.ensure_running()


def launch(placement, main, receive):
    world, resources = placement.workers, Resources(cores=1, gpu_address=None, local=True)
    usable = resources.usable_gpus(placement.device)
    with ExitStack() as stack:
        slots = [stack.enter_context(gpus.take_slot(usable, i, world)) for i in range(world)]
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in slots]
        first = Rank(
            index=0,
            world=world,
            resources=resources,
            loader_threads=placement.cores or 1,
            own_gpus=len({slot.gpu for slot in slots if slot.gpu}) == world,
            timeout=placement.timeout,
            secret="test",
            send=nothing,
            addresses=tuple(each.getsockname() for each in ports) if world > 1 else (),
        )
        pipes = {}
        for index, (slot, port) in enumerate(zip(slots, ports, strict=True)):
            rank = replace(first, index=index, slot=slot, listener=port if world > 1 else None)
            ours, theirs = _FORKING.Pipe(duplex=False)
            process = _FORKING.Process(target=_run, args=(cloudpickle.dumps(main), rank, theirs))
            with theirs, port:
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes[stack.enter_context(ours)] = index
        return _collect(pipes, receive)


def _collect(pipes, receive):
    results, lost = [None] * len(pipes), None
    while pipes:
        for pipe in wait(list(pipes)):
            try:
                kind, value = pipe.recv()
            except EOFError:
                raise WorkerLost(CRASHED, pipes[pipe]) from None
            if kind == "message" and "warning" in value:
                warnings.warn(value["warning"], stacklevel=1)
            elif kind == "message":
                receive(value)
            elif kind == "result":
                results[pipes.pop(pipe)] = value
            elif value.is_secondary:  # That peer's own error is the one to show.
                lost = value
                del pipes[pipe]
            else:
                raise value.error()
    if lost:
        raise lost.error()
    return results


def _run(main, rank, pipe):
    if not gpus.visible():  # This process is as fresh as a child would be.
        processes.run_in_a_fresh_process = lambda main, rank: main(rank)
    try:
        rank = replace(rank, send=lambda message: pipe.send(("message", message)))
        pipe.send(("result", cloudpickle.loads(main)(rank)))
    except Exception as error:
        pipe.send(("failure", Failure.of(error, rank.index)))
    signal.pause()  # The others may still need its server. It is killed once all have answered.
