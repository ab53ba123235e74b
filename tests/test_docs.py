"""The notebooks, the demo and the generated page work as they are committed."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.frames import run_script

ROOT = Path(__file__).parent.parent


def accuracy_in(text):
    return float(re.search(r"Test accuracy: ([\d.]+)", text)[1])


@pytest.mark.parametrize(
    ("name", "needs"), [("quickstart", "torch"), ("keras", "keras"), ("tuning", "mlflow")]
)
def test_a_notebook_runs_shows_progress_and_learns(tmp_path, name, needs):
    if not find_spec(needs):
        pytest.skip(f"{needs} is not installed")
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    shown = "".join(o.get("text", "") for cell in notebook.cells for o in cell.get("outputs", []))
    assert re.search("rows/s|trial/s|s/trial", shown)
    assert accuracy_in(shown) > 0.9


def test_the_demo_learns(tmp_path):
    pytest.importorskip("torch")
    assert accuracy_in(run_script(tmp_path, (ROOT / "examples" / "digits.py").read_text())) > 0.93


def test_the_param_reference_is_up_to_date(tmp_path):
    generated = run_script(tmp_path, (ROOT / "scripts" / "param_reference.py").read_text())
    assert generated == (ROOT / "docs" / "params.md").read_text(), "Run `make docs`."
