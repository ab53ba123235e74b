"""Every Param of every stage has an effect, or is named in an error or a warning.

A Param that has no row in `changes.py` fails here.
"""

import re
import warnings
from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest

import spark_dl_ml as dl
import spark_dl_ml.horovod as hvd
from spark_dl_ml._ml.estimator import NetworkEstimator
from spark_dl_ml._train.fingerprints import Fingerprint
from spark_dl_ml._train.framework import load_training
from spark_dl_ml._train.trainer import quality_metrics
from spark_dl_ml.horovod._params import IgnoredParam
from tests.dataframes import frame
from tests.ml.params import changes
from tests.ml.params.changes import COLUMNS
from tests.tables import table

# For these, Keras has code of its own.
QUICK_ON_KERAS = {"optimizerParams", "learningRate", "maxGradNorm", "lossWeights"}
OF_SPARK = ["coresPerWorker", "dataBackend"]


def names(*stages):
    return sorted({param.name for stage in stages for param in stage().params})


def added_by(model):
    return model.transform(table(**COLUMNS)).rows.drop_columns(list(COLUMNS)).to_pydict()


def seen_of_fit(kit, model):
    """The weights, and the history by entry, without its timings."""
    keys = ["epoch", "rows", *quality_metrics(model.history[0])]
    history = {key: [each.get(key) for each in model.history] for key in keys}
    return history | {"weights": [each.tolist() for each in kit.weights(model.getModel())]}


def check(name, rows, result_of):
    """`result_of(params)` is what a user sees of a stage that has them."""
    assert rows[name]
    for change in rows[name]:
        changed, named = change.beside | {name: change.value}, rf"\b{name}\b"
        if isinstance(change, changes.Refused):
            with pytest.raises((dl.ConfigError, dl.DataError, dl.TrainingError), match=named):
                result_of(changed)
        elif isinstance(change, changes.Warned):
            with pytest.warns(UserWarning, match=named):
                result_of(changed)
        else:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                before, result = result_of(change.beside), result_of(changed)
            assert result != before, change
            for key, right in change.gives().items():
                np.testing.assert_allclose(result[key], right, atol=1e-5, err_msg=str(change))
            assert not [each for each in caught if re.match(f"{name} does", str(each.message))]


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="module")
def wide(spark):
    return frame(spark, [30, 30], **COLUMNS).cache()


@pytest.fixture
def fit_and_score(kit, estimator, capsys):
    def result_of(params, rows=None):
        model = estimator(**{"epochs": 2, "batchSize": 30} | params).fit(rows or table(**COLUMNS))
        lines = capsys.readouterr().err.count("\n")
        return seen_of_fit(kit, model) | added_by(model) | {"lines": lines}

    return result_of


@pytest.mark.slow_on_keras
def test_the_result_is_the_same_without_a_change(fit_and_score):
    assert fit_and_score({}) == fit_and_score({})


@pytest.mark.one_framework
@pytest.mark.skipif(find_spec("petastorm") is not None, reason="test_petastorm.py has its effect")
@pytest.mark.parametrize("name", OF_SPARK)
def test_what_depends_on_spark(kit, name, fit_and_score, wide, tmp_path):
    check(name, changes.of_estimators(kit, tmp_path), partial(fit_and_score, rows=wide))


SHARED = sorted(set(names(dl.TorchEstimator)) & set(names(dl.KerasEstimator)))


@pytest.mark.filterwarnings("ignore:Training restarts")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow_on_keras] * (n not in QUICK_ON_KERAS))
        for n in SHARED
        if n not in OF_SPARK
    ],
)
def test_estimators(kit, name, fit_and_score, tmp_path, monkeypatch):
    def logged(params):
        mlflow = pytest.importorskip("mlflow")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/db")
        experiment = mlflow.create_experiment(str(params), str(tmp_path))
        with mlflow.start_run(experiment_id=experiment) as run:
            fit_and_score(params)
        return bool(mlflow.get_run(run.info.run_id).data.metrics)

    result_of = logged if name == "logToMlflow" else fit_and_score
    check(name, changes.of_estimators(kit, tmp_path), result_of)


@pytest.mark.one_framework
@pytest.mark.parametrize("name", sorted(set(names(dl.TorchEstimator)) - set(SHARED)))
def test_what_only_the_torch_estimator_has(kit, name, fit_and_score):
    check(name, changes.of_torch_estimators(kit), fit_and_score)


@pytest.mark.keras
@pytest.mark.parametrize("name", sorted(set(names(dl.KerasEstimator)) - set(SHARED)))
def test_what_only_the_keras_estimator_has(name):
    kit = pytest.importorskip("tests.kits.keras_kit")

    def losses(params):
        net = dl.KerasEstimator(model=kit.mlp(4, 3), epochs=1, verbose=0, **params)
        return net.fit(table(**COLUMNS)).history[0]["loss"]

    check(name, changes.of_keras_estimators(kit), losses)


@pytest.mark.heavy
@pytest.mark.one_framework
@pytest.mark.imports("spark_dl_ml._torch.lightning.framework")
def test_the_lightning_estimator(kit):
    def result_of(params):
        usual = {"model": modules.Classifier(), "epochs": 2, "batchSize": 30, "verbose": 0}
        model = dl.LightningEstimator(**usual | params).fit(table(**COLUMNS))
        return seen_of_fit(kit, model)

    modules = pytest.importorskip("tests.torch.lightning.modules")
    rows = changes.of_lightning_estimators()
    assert set(names(dl.LightningEstimator)) <= {*rows, *SHARED}
    for name in rows:
        check(name, rows, result_of)


@pytest.mark.heavy
@pytest.mark.imports("peft")
def test_the_text_generator():
    def texts(params):
        frame = pd.DataFrame({"features": lm.TEXTS, "other": lm.TEXTS[::-1], "holes": None})
        return writer.copy().setParams(**params).predict(frame).to_dict()

    lm, rows = pytest.importorskip("tests.language_models"), changes.of_text_generators()
    writer = dl.TextGenerator(model=lm.with_lora(), tokenizer=lm.GPT2, maxNewTokens=2)
    for name in rows:
        check(name, rows, texts)
    # The first two change no text, and tests/tasks has those that name a model.
    others = {"inferenceBatchSize", "precision", "model", "revision", "trustRemoteCode"}
    assert set(names(dl.TextGenerator)) - set(rows) == others
    scorer = writer.setParams(inferenceBatchSize=3, precision="bf16")._scorer(None)
    assert (scorer.getPredictStep().keywords["most_rows"], scorer.getPrecision()) == (3, "bf16")


# labelCol has its effect beside labelIndexCol.
@pytest.mark.parametrize("name", sorted(set(names(dl.TorchModel, dl.KerasModel)) - {"labelCol"}))
def test_models(kit, name):
    def scores(params):
        return added_by(kit.Model(**{"model": kit.mlp(4, 3)} | params))

    check(name, changes.of_models(kit), scores)


@pytest.mark.one_framework
@pytest.mark.parametrize("name", names(dl.EnsembleModel))
def test_ensembles(kit, name):
    def scores(params):
        own = {
            each: params.pop(each)
            for each in ("model", "task", "featuresCol", "inputShapes")
            if each in params
        }
        member = kit.Model(**{"model": kit.mlp(4, 3)} | own)
        return added_by(dl.EnsembleModel(models=[member] * 2, **params))

    check(name, changes.of_ensembles(kit), lambda params: scores(dict(params)))


@pytest.mark.slow
@pytest.mark.one_framework
def test_searches(estimator, wide):
    net, seen = estimator(epochs=3, validationIndicatorCol="odd"), {}
    grid = [{net.learningRate: rate} for rate in (0.001, 0.01, 0.1)]

    def trials(params):
        if str(params) not in seen:
            search = dl.HalvingSearch(**{"estimator": net, "estimatorParamMaps": grid} | params)
            seen[str(params)] = search.fit(wide).trials.to_json()
        return seen[str(params)]

    for name in names(dl.HalvingSearch, dl.HalvingSearchModel):
        check(name, changes.of_searches(net, grid), trials)


class _Translated(Exception):
    pass


def test_horovods_estimators_pass_each_on_to_ours(kit, wide, tmp_path, monkeypatch):
    def stop(ours, _):
        raise _Translated(ours.setPredictionCol(None))

    def translated(params):
        network = kit.mlp(4, 1)
        usual = {"model": network, "optimizer": kit.sgd(0.5), "loss": kit.class_weighted([2.0])}
        usual |= {"feature_cols": ["features"], "label_cols": ["label"], "num_proc": 1}
        with pytest.raises(_Translated) as caught:
            stage(**usual | {"run_id": "run"} | params).fit(wide)
        ours, framework = caught.value.args[0], load_training(kit.NAME)
        values = {param.name: value for param, value in ours.extractParamMap().items()}
        return Fingerprint.of([values, ours._config_fields], framework.settings_of)

    monkeypatch.setattr(NetworkEstimator, "_fit_source", stop)
    stage = {"torch": hvd.TorchEstimator, "keras": hvd.KerasEstimator}[kit.NAME]
    assert translated({}) == translated({})
    rows = changes.of_horovod_estimators(kit, tmp_path)
    for param in stage().params:
        if isinstance(param, IgnoredParam):
            rows[param.name] = [changes.Warned("another")]
        check(param.name, rows, translated)


@pytest.mark.slow_on_keras
@pytest.mark.heavy
def test_horovods_models(kit, wide):
    def scores(params):
        usual = {"feature_columns": ["features"], "label_columns": ["label"]}
        usual |= {"input_shapes": [[-1, 4]]} if kit.NAME == "torch" else {}
        scored = stage(**usual | {"model": kit.mlp(4, 1)} | params).transform(wide)
        return scored.columns, scored.drop(*wide.columns).collect()

    stage = {"torch": hvd.TorchModel, "keras": hvd.KerasModel}[kit.NAME]
    records = {"history", "run_id", "loss", "optimizer", "loss_constructors", "custom_objects"}
    for name in set(names(stage)) - records:
        check(name, changes.of_horovod_models(kit), scores)
