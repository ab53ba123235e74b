import pytest

from tests.dataframes import run_script
from tests.pages import ROOT, accuracy_in


@pytest.mark.spark
@pytest.mark.gpu
@pytest.mark.slow
def test_the_demos_cross_validated_pipeline_learns_on_gpus(tmp_path):
    shown = run_script(tmp_path, (ROOT / "examples" / "digits.py").read_text(), "cuda")
    assert accuracy_in(shown) > 0.93
