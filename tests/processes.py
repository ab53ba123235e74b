"""Runs a stage's `RankTask` in plain processes, which stand for Spark's tasks."""

import multiprocessing
import signal
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait

import cloudpickle

from spark_dl_ml._cluster.jobs import Task
from spark_dl_ml._cluster.rendezvous import Coordinator, RankTask
from spark_dl_ml._cluster.results import CRASHED, Failure, root_cause
from spark_dl_ml._errors import WorkerLost
from spark_dl_ml._worker import gpus
from spark_dl_ml._worker.rank import Resources

# Forked from a server that has made the imports, a rank starts in a tenth of a second.
_FORKING = multiprocessing.get_context("forkserver")
_FORKING.set_forkserver_preload(["tests.preloaded"])


def start_importing():
    """The server does so beside the first tests."""
    forkserver.ensure_running()


def launch(placement, main, receive):
    # A GPU is chosen by the environment with which a process starts, so that takes another one.
    given = Resources(cores=1, gpu_address=None, local=True, has_fresh_process=not gpus.visible())
    placement = replace(placement, useful_threads=1)
    task = cloudpickle.dumps(RankTask(main=main, placement=placement, resources=lambda: given))
    with ExitStack() as stack:
        pipes = {}
        for index in range(placement.workers):
            ours, theirs = _FORKING.Pipe()
            process = _FORKING.Process(target=_run, args=(task, index, theirs))
            with theirs:
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes[stack.enter_context(ours)] = index
        return _collect(pipes, Coordinator(placement.workers, receive))


def _collect(pipes, coordinator):
    returned, failures = [None] * len(pipes), []
    while pipes and all(each.is_secondary for each in failures):
        pipe = wait(list(pipes))[0]
        try:
            message = pipe.recv()
        except (EOFError, ConnectionError):
            raise WorkerLost(CRASHED, pipes[pipe]) from None
        if "returned" in message:
            returned[pipes.pop(pipe)] = message["returned"]
        elif "failure" in message:
            failures.append(message["failure"])
            del pipes[pipe]
        elif (answer := coordinator.handle(message)) is not None:
            pipe.send(answer)
    if failures:
        raise root_cause(failures)
    return coordinator.finish(returned)


@dataclass
class _Sender:
    pipe: Connection
    has_given_up = False

    def send(self, message):
        self.pipe.send(message)
        return True

    def ask(self, question):
        self.send({"question": question})
        return self.pipe.recv()


def _run(task, index, pipe):
    try:
        pipe.send({"returned": cloudpickle.loads(task).run(Task(iter(()), index, _Sender(pipe)))})
    except Exception as error:
        pipe.send({"failure": Failure.of(error, index)})
    signal.pause()  # The others may still need its server. It is killed once all have answered.
