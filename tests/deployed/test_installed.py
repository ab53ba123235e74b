"""The package as a stranger installs it. `make test-wheel` builds the environments."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pages import ROOT, accuracy_in, code_blocks

INSTALLED = Path(os.environ.get("INSTALLED", "unset"))


def output_of(extra, script, folder):
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYSPARK_PYTHON")}
    environment["PATH"] = f"{INSTALLED / extra / 'bin'}:{os.defpath}"
    done = subprocess.run(["python", script], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr[-4000:].decode()
    assert b"\r" not in done.stderr or extra != "demo"  # The README leaves Spark's own bar on.
    assert b"support pandas" not in done.stderr
    return done.stdout.decode()


@pytest.mark.slow
@pytest.mark.spark
def test_the_demo_learns_with_its_own_extra(tmp_path):
    assert accuracy_in(output_of("demo", ROOT / "examples" / "digits.py", tmp_path)) > 0.93


@pytest.mark.spark
@pytest.mark.parametrize(
    ("extra", "absent"),
    [pytest.param("torch", "keras", marks=pytest.mark.slow), ("keras", "torch")],
)
def test_the_readmes_example_runs_with_one_extra(tmp_path, extra, absent):
    first, keras, *_ = code_blocks(ROOT / "README.md")
    rows = re.sub(r"from (torch|spark_dl_ml) .*", "", first.partition("network =")[0])
    code = first if extra == "torch" else rows + keras
    checks = f"""
import importlib.util, spark_dl_ml, spark_dl_ml.horovod
assert not importlib.util.find_spec({absent!r})
assert spark_dl_ml.__file__.startswith({str(INSTALLED)!r})
print("Test accuracy:", model.transform(df).where("prediction = label").count() / df.count())
"""
    (tmp_path / "example.py").write_text(code + checks)
    assert accuracy_in(output_of(extra, "example.py", tmp_path)) > 0.9


def test_a_type_checker_knows_the_keywords_getters_and_setters(tmp_path):
    lines = [
        "from spark_dl_ml import TorchEstimator",
        "reveal_type(TorchEstimator(strategy='fsdp').setEpochs(3).getBatchSize())",
        "TorchEstimator(epoch=3)",
        "TorchEstimator().setEpochs('three')",
    ]
    (tmp_path / "typed.py").write_text("\n".join(lines))
    # That environment has no torch, whose own hints take minutes to read.
    python = INSTALLED / "keras" / "bin" / "python"
    command = [sys.executable, "-m", "mypy", f"--python-executable={python}", "typed.py"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    found = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert 'typed.py:2: note: Revealed type is "int"' in found.stdout.replace("builtins.", "")
    assert 'typed.py:3: error: Unexpected keyword argument "epoch"' in found.stdout
    assert 'typed.py:4: error: Argument 1 to "setEpochs"' in found.stdout
