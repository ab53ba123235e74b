import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pyspark.ml.tuning import ParamGridBuilder

import spark_dl_ml
from spark_dl_ml import ConfigError, TorchEstimator
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import HasParams, Identity
from spark_dl_ml._ml.params.groups import EpochParams
from tests.dataframes import run_script


def test_defaults_are_the_contracts(kit):
    net = kit.Estimator()
    assert (net.getEpochs(), net.getBatchSize(), net.getSeed(), net.getShuffle()) == (
        10,
        256,
        0,
        True,
    )
    assert (net.getTask(), net.getDevice(), net.getHandleInvalid()) == ("auto", "auto", "error")
    assert (net.getNumWorkers(), net.getVerbose(), net.getThreshold()) == (1, 1, 0.5)
    assert (net.getMetrics(), net.getModelParams(), net.getLearningRate()) == ([], {}, None)
    assert kit.Model().getTask() == "raw"


def test_every_param_has_accessors_a_keyword_and_a_doc(kit):
    for stage in (kit.Estimator(), kit.Model()):
        names = {param.name for param in stage.params}
        arguments = {"model", "customObjects"} if kit.NAME == "keras" else {"model"}
        assert names | arguments == set(inspect.signature(type(stage)).parameters)
        for name in names:
            title = name[0].upper() + name[1:]
            assert getattr(stage, f"set{title}")(getattr(stage, f"get{title}")()) is stage
            assert f"{name}: {stage.getParam(name).doc}" in stage.explainParams()


def test_the_generated_files_are_up_to_date():
    script = Path(__file__).parents[3] / "scripts" / "generate_from_params.py"
    stale = subprocess.check_output([sys.executable, script, "--check"], text=True)
    assert stale == "", "Run `make params`."


def test_editors_know_every_param_of_a_stage():
    public = (getattr(spark_dl_ml, name) for name in spark_dl_ml.__all__)
    for stage in (c for c in public if isinstance(c, type) and issubclass(c, HasParams)):
        stubbed = (c for c in stage.__mro__[:-1] if c.__bases__[0].__module__ == stubs.__name__)
        known = next(stubbed, HasParams)._declared_params()
        assert known.keys() == stage._declared_params().keys(), f"{stage} needs its stub as a base."


def test_a_stage_borrows_params_with_its_own_defaults():
    class Tuner(HasParams):
        seed = EpochParams.seed
        epochs = EpochParams.epochs.with_default(3)

    tuner = Tuner(seed=5)
    assert (tuner.getSeed(), tuner.getEpochs(), TorchEstimator().getEpochs()) == (5, 3, 10)
    assert str(inspect.signature(Tuner)) == "(*, seed=0, epochs=3)"
    with pytest.raises(ConfigError, match="epochs cannot be 0"):
        tuner.setEpochs(0)


def test_checkpoints_always_record_the_params_that_released_ones_do():
    def recorded(how):
        declared = TorchEstimator._declared_params()
        return {name for name, param in declared.items() if how in param.identity}

    both = {"loss", "optimizerParams", "lrScheduler", "lrSchedulerParams", "metrics", "preprocess"}
    assert recorded(Identity.CONTENT) == both | {"shuffle", "greaterIsBetter", "callbacks"}
    assert recorded(Identity.NAME) == both | {
        *("modelParams", "lossWeights", "optimizer", "learningRate", "batchSize", "seed"),
        *("precision", "maxGradNorm", "validationFraction"),
        *("earlyStoppingMetric", "earlyStoppingPatience"),
    }


def test_a_model_has_only_what_scoring_needs(df, estimator):
    model = estimator(threshold=0.7, epochs=2).fit(df)
    assert (model.getThreshold(), model.getDevice(), model.getTask()) == (
        0.7,
        "auto",
        "classification",
    )
    assert not any(map(model.hasParam, ["model", "epochs", "loss", "weightCol", "storePath"]))


def test_a_copy_is_independent_and_none_restores_the_default(kit):
    net = kit.Estimator(epochs=3)
    other = net.copy({net.batchSize: 8}).setEpochs(None)
    assert (net.getEpochs(), net.getBatchSize(), other.getEpochs(), other.getBatchSize()) == (
        3,
        256,
        10,
        8,
    )


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"batch_size": 8}, "no Param 'batch_size'.*'batchSize'"),
        ({"epochs": 0}, "epochs cannot be 0.*at least 1"),
        ({"epochs": 1.5}, "whole number"),
        ({"learningRate": float("nan")}, "learningRate cannot be nan"),
        ({"validationFraction": 1}, "below 1"),
        ({"task": "clasification"}, "'classification'"),
        ({"inputShapes": [[-1, 28]]}, "no batch axis"),
        ({"inputShapes": [28, 28]}, r"\[\[1, 28, 28\]\]"),
        ({"featuresCols": "a"}, "Expected a list"),
        ({"memoryLimit": "lots"}, "'2g'"),
        ({"memoryLimit": 4}, "at least '1k'.*counts bytes"),
        ({"seed": 2**70}, "seed cannot be.*at most"),
        ({"maxSteps": 5}, "no Param 'maxSteps'. Choose from.*'epochs'"),
        ({"average_precision": 5}, "'average_precision'. Choose from"),
        ({"lr": 0.1}, "Did you mean 'learningRate'"),
    ],
)
def test_a_bad_keyword_is_refused_and_changes_nothing(kit, params, words):
    net = kit.Estimator()
    with pytest.raises(ConfigError, match=words):
        net.setParams(numWorkers=5, **params)
    assert net.getNumWorkers() == 1


def test_a_grid_of_numpy_values_is_json(kit):
    net = kit.Estimator()
    grid = (
        ParamGridBuilder()
        .addGrid(net.epochs, np.arange(1, 3))
        .addGrid(net.learningRate, np.float32([0.5]))
    )
    assert json.dumps([list(point.values()) for point in grid.build()]) == "[[1, 0.5], [2, 0.5]]"


@pytest.mark.one_framework
def test_progress_shows_epoch_loss_rate_and_time_left(df, estimator, capsys, monkeypatch):
    estimator(epochs=2, verbose=0).fit(df)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    history = estimator(epochs=2, verbose=2).fit(df).history
    shown = capsys.readouterr().err
    assert "epoch 1/2  50%" in shown
    assert f"epoch 1: loss {history[0]['loss']:.4g}" in shown
    last = shown.split("\r")[-1]
    assert all(word in last for word in ("epoch 2/2 100%", "00:00 left", "loss", "rows/s"))


@pytest.mark.one_framework
@pytest.mark.parametrize(("seconds", "epochs"), [(3600, [3]), (0, [1, 2, 3])])
def test_progress_in_a_log_is_a_plain_line_now_and_then(
    rows, estimator, capsys, monkeypatch, seconds, epochs
):
    monkeypatch.setattr("spark_dl_ml._cluster.progress._LINE_SECONDS", seconds)
    estimator(epochs=3, verbose=1).fit(rows)
    lines = capsys.readouterr().err.removesuffix("\n").split("\n")
    assert all(re.fullmatch(r"epoch \d/3 +\d+%[ -~]*", line) for line in lines)
    assert sorted({int(line[6]) for line in lines}) == epochs
    assert re.fullmatch(r"epoch 3/3 100%, 00:00 left, loss [\d.]+, [\d,]+ rows/s", lines[-1])


def test_importing_loads_no_framework_and_workers_need_no_pyspark(kit, tmp_path):
    code = f"""
        import sys
        import spark_dl_ml._predict.predictor, spark_dl_ml._train.rank_main
        assert "pyspark" not in sys.modules
        from spark_dl_ml import *
        assert not {{"torch", "tensorflow", "keras"}} & set(sys.modules)
        print({kit.Estimator.__name__}().getEpochs())
    """
    assert run_script(tmp_path, code) == "10\n"
