"""The package as a stranger installs it. `make test-wheel` builds the environments."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pages import ROOT, code_blocks

INSTALLED = Path(os.environ.get("INSTALLED", "unset"))


@pytest.mark.parametrize(("extra", "absent"), [("torch", "keras"), ("keras", "torch")])
def test_the_readmes_example_runs_with_one_extra(tmp_path, extra, absent):
    first, keras = code_blocks(ROOT / "README.md")
    rows = "\n".join(line for line in first.splitlines() if "spark_dl_ml" not in line)
    code = first if extra == "torch" else f"{rows.partition('model =')[0]}\n{keras}"
    checks = f"""
import importlib.util, spark_dl_ml, spark_dl_ml.horovod
assert not importlib.util.find_spec({absent!r})
assert spark_dl_ml.__file__.startswith({str(INSTALLED)!r})
print("accuracy", model.transform(df).where("prediction = label").count() / df.count())
"""
    (tmp_path / "example.py").write_text(code + checks)
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYSPARK_PYTHON")}
    environment["PATH"] = f"{INSTALLED / extra / 'bin'}:{os.defpath}"
    done = subprocess.run(
        ["python", "example.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert float(done.stdout.split("accuracy")[-1]) > 0.9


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
    assert "typed.py:4: error: Argument 1 has incompatible type" in found.stdout
