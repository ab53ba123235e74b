"""Scoring stands apart from training, also where a module is imported by name."""

import pytest

from tests.dataframes import run_script

TRAINING = ("._train", ".training", "._ml.fit", "._ml.estimator", "._torch.lightning")


@pytest.mark.heavy
@pytest.mark.any_backend
def test_a_model_scores_without_loading_a_module_of_training(kit, tmp_path):
    network = {
        "torch": "import torch; network = torch.nn.Linear(2, 3)",
        "keras": "import keras as k; network = k.Sequential([k.Input([2]), k.layers.Dense(3)])",
    }[kit.NAME]
    code = f"""
        import sys
        from spark_dl_ml import {kit.Model.__name__} as Model
        {network}
        print(len(Model(model=network, task="classification").predictProbability([1.0, 2.0])))
        print(*(name for name in sys.modules if name.startswith("spark_dl_ml.")))
    """
    classes, *modules = run_script(tmp_path, code).split()
    assert classes == "3"
    assert "spark_dl_ml._predict.runner" in modules
    assert [name for name in modules if any(part in name for part in TRAINING)] == []
