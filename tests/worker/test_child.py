import os
import signal

import numpy as np
import pandas as pd
import psutil
import pytest

from spark_dl_ml._cluster.results import Failure
from spark_dl_ml._errors import Crashed, DataError, ForeignError, InvalidRows, TrainingError
from spark_dl_ml._worker.processes import in_child


def child(function, **options):
    return in_child(function, **{"environment": {}, "callback": print} | options)


def test_a_child_keeps_its_state_and_ends_with_the_block():
    with child([np.arange(1 << 20), os.getpid].pop) as pop:
        assert pop() is os.getpid
        assert (pop() == np.arange(1 << 20)).all()
    with child(os.getpid) as getpid:
        pid = getpid()
    assert not psutil.pid_exists(pid)


def test_a_child_has_its_own_environment():
    with child(os.getenv, environment={"CUDA_VISIBLE_DEVICES": "7"}) as getenv:
        assert getenv("CUDA_VISIBLE_DEVICES") == "7"


def test_an_error_keeps_its_name_and_ends_the_child():
    with child([1].pop) as pop:
        with pytest.raises(Exception, match="IndexError: pop index out of range"):
            pop(5)
        with pytest.raises(Crashed):
            pop()


def fail_as_pandas():
    raise pd.errors.DataError("not ours")


def test_an_error_is_known_by_its_class_and_not_by_its_name():
    with child(fail_as_pandas) as call, pytest.raises(ForeignError, match="DataError: not ours"):
        call()
    assert type(Failure.of(pd.errors.DataError("not ours"), 0).error()) is TrainingError
    assert type(Failure.of(InvalidRows("ours"), 0).error()) is DataError


def test_a_child_that_dies_or_freezes_is_reported():
    with child(os._exit) as end, pytest.raises(Crashed, match="status 3"):
        end(3)
    with child(signal.raise_signal, timeout=5) as send, pytest.raises(Crashed, match="silent"):
        send(signal.SIGSTOP)


def abort_as_nccls_watchdog():
    os.write(2, b"  what():  watchdog: CUDA error: device-side assert triggered\n")
    os._exit(134)


def test_an_assert_that_aborts_the_process_is_no_crash_to_be_retried():
    with child(abort_as_nccls_watchdog) as call, pytest.raises(RuntimeError) as caught:
        call()
    assert type(caught.value) is RuntimeError
    assert "device-side assert" in str(caught.value)
