"""A process that outlives its task, for as long as nothing has gone wrong in it."""

import operator
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from spark_dl_ml._errors import Crashed
from spark_dl_ml._worker.processes import in_warm_process
from spark_dl_ml._worker.rank import Resources
from tests.dataframes import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GPUs are used only on Linux")


def warm(function, purpose, gpu="0", idle=5, owner=None, **options):
    owner = owner or os.getpid()
    resources = Resources(cores=1, gpu_address=None, local=True, idle_seconds=idle, owner=owner)
    return in_warm_process(
        function, purpose=(purpose,), gpu=gpu, resources=resources, callback=print, **options
    )


def whereabouts():
    return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]


def ask(purpose, **options):
    with warm(whereabouts, purpose, **options) as call:
        return call()


def wait_until_gone(pid):
    wait_for(lambda: not psutil.pid_exists(pid))


def test_tasks_share_one_process_for_each_gpu_which_ends_when_idle(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        found = set(pool.map(lambda gpu: ask(tmp_path, gpu=gpu, idle=2), "01" * 4))
    assert sorted(gpu for _, gpu in found) == ["0", "1"]
    for pid, _ in found:
        wait_until_gone(pid)


def test_an_error_ends_it_and_another_tasks_call_is_repeated_elsewhere(tmp_path):
    with warm(os.getpid, tmp_path, repeatable=True) as other, warm(os.getpid, tmp_path) as once:
        pid = other()
        with warm(operator.truediv, tmp_path) as divide, pytest.raises(Exception, match="by zero"):
            divide(1, 0)
        wait_until_gone(pid)
        assert other() != pid
        with pytest.raises(Crashed):
            once()


def stay(file):
    file.touch()
    wait_for(lambda: False)


@pytest.mark.heavy
def test_a_task_that_is_killed_in_a_call_takes_it_along(tmp_path):
    pid, _ = ask(tmp_path, idle=600)
    code = f"""
from pathlib import Path, PosixPath
from {__name__} import stay, warm
with warm(stay, {tmp_path!r}, idle=600, owner={os.getpid()}) as call:
    call(Path({str(tmp_path / "called")!r}))
"""
    with subprocess.Popen([sys.executable, "-c", code]) as task:
        wait_for((tmp_path / "called").exists)
        task.kill()
    wait_until_gone(pid)
