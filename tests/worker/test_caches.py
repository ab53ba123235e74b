"""Where a worker's caches go. A file stands in for a folder that not even root can write."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PRINT_SETTINGS = "import json, os; print(json.dumps(dict(os.environ)))"
CACHES = {"TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "HF_HOME", "KERAS_HOME", "TORCH_HOME"}
CACHES |= {"TORCHINDUCTOR_CACHE_DIR"}


@pytest.fixture
def in_a_worker(tmp_path):
    def run(code, **settings):
        own = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path), "USER": "driver"}
        own |= {"SPARK_LOCAL_DIRS": str(tmp_path / "container")}
        own |= {name: os.environ[name] for name in ("PATH", "PYTHONPATH")}
        start = "from spark_dl_ml._worker import environment; environment.make_writable()"
        command = [sys.executable, "-c", f"{start}\n{code}"]
        return subprocess.check_output(command, env=own | settings, text=True)

    (tmp_path / "container").mkdir()
    return run


@pytest.fixture
def homeless(tmp_path):
    (tmp_path / "home").touch()
    (tmp_path / "torchinductor_driver").touch()


def test_caches_that_can_be_written_stay(in_a_worker):
    assert not CACHES & set(json.loads(in_a_worker(PRINT_SETTINGS)))


@pytest.mark.usefixtures("homeless")
def test_the_others_move_unless_the_user_has_placed_them(in_a_worker, tmp_path):
    found = json.loads(in_a_worker(PRINT_SETTINGS, TORCH_HOME="/models"))
    assert found["TORCH_HOME"] == "/models"
    for name in CACHES - {"TORCH_HOME"}:
        assert Path(found[name]).is_relative_to(tmp_path / "container")


@pytest.mark.slow
@pytest.mark.usefixtures("homeless")
def test_inductor_compiles_there(in_a_worker):
    pytest.importorskip("torch")
    code = "import torch; print(torch.compile(lambda x: x * 2 + 1)(torch.ones(2)).tolist())"
    assert in_a_worker(code) == "[3.0, 3.0]\n"
