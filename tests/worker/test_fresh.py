"""A process that runs one rank, and how its end is reported."""

import atexit
import os
import signal
import socket
from dataclasses import replace

import numpy as np
import pandas as pd
import psutil
import pytest

from spark_dl_ml._cluster.results import Failure
from spark_dl_ml._errors import Crashed, DataError, ForeignError, InvalidRows, TrainingError
from spark_dl_ml._worker import gpus, processes
from spark_dl_ml._worker.rank import Rank, Resources

RESOURCES = Resources(cores=1, gpu_address=None, local=True)


def fresh(main, show=None, **fields):
    rank = Rank(index=0, world=1, resources=RESOURCES, timeout=60, secret="", send=print)
    return processes.run_in_a_fresh_process(main, replace(rank, **fields), show)


def look_around(rank):
    rank.warn("here")
    return os.getpid(), os.environ[gpus.VISIBLE], rank.listener.getsockname(), np.arange(1 << 20)


def test_it_has_the_ranks_gpu_and_port_and_ends_with_the_call():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, sent = listener.getsockname(), []
        pid, gpu, port, array = fresh(
            look_around, slot=gpus.Slot("7"), listener=listener, send=sent.append
        )
        assert listener.fileno() == -1
    assert (gpu, port, sent) == ("7", address, [{"warning": "here"}])
    assert (array == np.arange(1 << 20)).all()
    assert not psutil.pid_exists(pid)


def print_now_and_at_exit(_):
    atexit.register(print, "last")
    print("first")


def test_a_users_program_shows_its_output_and_exits_as_usual():
    fresh(print_now_and_at_exit, (lines := []).append)
    assert lines == ["first", "last"]


def fail_as_pandas(_):
    raise pd.errors.DataError("not ours")


def test_an_error_is_known_by_its_class_and_not_by_its_name():
    with pytest.raises(ForeignError, match="DataError: not ours") as caught:
        fresh(fail_as_pandas)
    assert "in fail_as_pandas" in str(caught.value.__cause__)
    assert type(Failure.of(pd.errors.DataError("not ours"), 0).error()) is TrainingError
    assert type(Failure.of(InvalidRows("ours"), 0).error()) is DataError


def die(_):
    os._exit(3)


def freeze(_):
    signal.raise_signal(signal.SIGSTOP)


@pytest.mark.heavy
def test_one_that_dies_or_freezes_is_reported(monkeypatch):
    with pytest.raises(Crashed, match="status 3"):
        fresh(die)
    monkeypatch.setattr(processes, "_START_SECONDS", 0)
    with pytest.raises(Crashed, match="silent for 5 seconds"):
        fresh(freeze, timeout=5)


def abort_as_nccls_watchdog(_):
    os.write(2, b"  what():  watchdog: CUDA error: device-side assert triggered\n")
    os._exit(134)


def test_an_assert_that_aborts_the_process_is_no_crash_to_be_retried():
    with pytest.raises(RuntimeError, match="device-side assert") as caught:
        fresh(abort_as_nccls_watchdog)
    assert type(caught.value) is RuntimeError
