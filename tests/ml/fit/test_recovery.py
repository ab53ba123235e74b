"""A fit that loses a worker, or its driver, ends as one that never did."""

import json
import os
import shutil
import signal
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import psutil
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.tuning import CrossValidator

from spark_dl_ml import ConfigError, DataError, TrainingError
from tests.dataframes import assert_same_weights, blobs, frame, wait_for
from tests.faults import Diary, assert_same_fit
from tests.tables import table

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def stateful(kit, estimator):
    """With every kind of state that a checkpoint must hold."""
    return estimator(
        model=kit.mlp(4, 8, 3, dropout=0.2, batch_norm=True),
        epochs=4,
        batchSize=8,
        learningRate=0.05,
        lrScheduler="cosine",
        metrics=["accuracy"],
        validationFraction=0.2,
        earlyStoppingPatience=5,
    )


@pytest.fixture
def after_every_step(spark):
    spark.conf.set("spark.dlml.checkpointSeconds", "0")
    yield
    spark.conf.unset("spark.dlml.checkpointSeconds")


@pytest.mark.slow_on_keras
@pytest.mark.any_backend
@pytest.mark.any_spark
@pytest.mark.usefixtures("after_every_step")
def test_a_killed_rank_costs_no_more_than_the_steps_since_the_checkpoint(
    df, kit, stateful, stagings, tmp_path
):
    diary = Diary(tmp_path)
    whole = stateful.setParams(numWorkers=2, callbacks=[kit.before_step(diary)]).fit(df)
    steps = len(diary.read())
    diary.at, diary.rank = steps * 5 // 8, 1
    with pytest.warns(UserWarning, match="restarts on 2 worker"):
        assert_same_fit(kit, stateful.fit(df), whole)
    assert (tmp_path / "victim").exists()
    assert len(diary.read()) <= steps + 2
    assert len(stagings) == 2  # One for each fit.


def test_a_lone_worker_restarts_from_the_last_epoch(rows, kit, stateful, tmp_path):
    # No epoch improves on the first, whose weights must outlast the restart.
    stateful.setParams(metrics=[kit.constant_metric()], earlyStoppingMetric="constant")
    stateful.setGreaterIsBetter(False)
    whole, diary = stateful.fit(rows), Diary(tmp_path, at=3)
    with pytest.warns(UserWarning, match="restarts on 1 worker"):
        assert_same_fit(kit, stateful.setCallbacks([kit.after_epoch(diary)]).fit(rows), whole)
    assert diary.read() == [1, 2, 3, 4]


@pytest.mark.heavy
@pytest.mark.one_framework
def test_a_frozen_rank_is_replaced_after_the_timeout(df, kit, stateful, tmp_path):
    whole, diary = stateful.fit(df), Diary(tmp_path, at=2, signal=signal.SIGSTOP)
    stateful.setParams(timeout=4, callbacks=[kit.after_epoch(diary)])
    with pytest.warns(UserWarning, match="Rank 0 was silent for 4 seconds"):
        assert_same_fit(kit, stateful.fit(df), whole)
    wait_for(lambda: not psutil.pid_exists(int((tmp_path / "victim").read_text())))


@pytest.mark.heavy
@pytest.mark.one_framework
@pytest.mark.filterwarnings("ignore:Training restarts")
@pytest.mark.parametrize(
    ("fault", "attempts", "words"),
    [(lambda: os._exit(1), 2, "crashed.*after 1 restarts"), (lambda: 1 / 0, 1, "ZeroDivision")],
)
def test_only_a_lost_worker_is_retried_and_only_so_often(
    df, kit, estimator, tmp_path, fault, attempts, words
):
    diary = Diary(tmp_path)
    callbacks = [kit.after_epoch(diary), kit.after_epoch(lambda **_: fault())]
    with pytest.raises(TrainingError, match=words):
        estimator(maxRestarts=1, callbacks=callbacks).fit(df)
    assert diary.read() == [1] * attempts


@pytest.mark.slow_on_keras
def test_a_new_fit_trains_further_and_falls_back_from_a_torn_checkpoint(
    rows, kit, stateful, tmp_path
):
    folder, diary = tmp_path / "check points", Diary(tmp_path)
    whole = stateful.setParams(lrScheduler=None, epochs=5).fit(rows)
    stateful.setParams(checkpointPath=folder, callbacks=[kit.after_epoch(diary)], epochs=3).fit(
        rows
    )
    assert diary.read() == [1, 2, 3]
    _, newest = sorted(folder.glob("*.checkpoint"))
    newest.write_bytes(newest.read_bytes()[:-100])
    with pytest.warns(UserWarning, match="epoch-3.*damaged"):
        assert_same_fit(kit, stateful.setEpochs(5).fit(rows), whole)
    assert diary.read() == [3, 4, 5]
    with pytest.warns(UserWarning, match="all 5 epochs already"):
        assert_same_fit(kit, stateful.fit(rows), whole)
    assert diary.read() == []


def test_a_schedule_is_laid_out_anew_for_more_epochs(rows, kit, estimator, tmp_path):
    def note(rate, **_):
        (tmp_path / "rate").write_text(str(rate))
        return True

    net = estimator(lrScheduler="cosine", learningRate=0.1, checkpointPath=tmp_path / "c")
    net.setEpochs(1).fit(rows)
    net.setParams(epochs=4, callbacks=[kit.after_epoch(note)], forceResume=True).fit(rows)
    assert float((tmp_path / "rate").read_text()) == pytest.approx(0.05)


@pytest.mark.slow_on_keras
def test_another_fits_checkpoint_is_refused_and_kept(rows, kit, estimator, tmp_path):
    usual = {"checkpointPath": tmp_path, "epochs": 2, "validationFraction": 0.2}
    usual["model"] = kit.mlp(4, 8, 3, dropout=0.5)
    estimator(**usual).fit(rows)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    x, y = blobs()
    order = np.argsort(y)
    by_label = table(features=x[order], label=y[order])
    x[7, 2] += 1e-3
    for params, given, words in [
        ({"model": kit.mlp(4, 9, 3)}, rows, "another fit: its network"),
        ({"model": kit.mlp(4, 8, 3, dropout=0.1)}, rows, "its network"),
        ({"learningRate": 0.5}, rows, "its learningRate is None, and this one's is 0.5"),
        ({}, table(features=x, label=y), "its data is 60 rows"),
        ({"model": kit.mlp(4, 8, 3, dropout=0.5, seed=5)}, rows, "other starting weights"),
        ({}, by_label, "validationFraction would now hold out"),
        ({"epochs": 1}, rows, "epochs is 1.*after 2 epochs"),
    ]:
        with pytest.raises(ConfigError, match=words):
            estimator(**usual | params).fit(given)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


@pytest.mark.heavy
@pytest.mark.one_framework
def test_points_of_a_grid_and_folds_have_checkpoints_of_their_own(df, kit, estimator, tmp_path):
    diary, folder = Diary(tmp_path), tmp_path / "checkpoints"
    net = estimator(checkpointPath=folder, callbacks=[kit.after_epoch(diary)])
    search = CrossValidator(
        estimator=Pipeline(stages=[net]),
        estimatorParamMaps=[{net.epochs: 1}, {net.epochs: 2}],
        evaluator=MulticlassClassificationEvaluator(),
        numFolds=2,
        seed=0,
    )
    first = search.fit(df)
    assert diary.read()[:6] == [1, 1, 2] * 2
    assert len(list(folder.glob("trial-*"))) == 5
    assert search.fit(df).avgMetrics == first.avgMetrics
    assert diary.read() == []
    net.fit(df, [{}, {}])
    assert diary.read() == [1, 1]


@pytest.mark.any_backend
@pytest.mark.any_spark
def test_checkpoint_format_version_1_is_continued(spark, kit, tmp_path):
    """The fixture is never made again: it stands for the checkpoints that users hold."""
    x, y = blobs(12)
    folder = shutil.copytree(FIXTURES / f"{kit.NAME}_checkpoint_v1", tmp_path / "checkpoints")
    net = kit.Estimator(model=kit.mlp(4, 3, seed=9), loss=kit.LOSSES["classes"], optimizer="adam")
    net.setParams(learningRate=0.1, epochs=3, checkpointPath=folder, device="cpu", verbose=0)
    rows = frame(spark, features=x.round(2), label=y)
    expected = json.loads((FIXTURES / f"{kit.NAME}_checkpoint_v1.json").read_text())
    assert_same_weights(kit.weights(net.fit(rows).getModel()), expected)
    for file in folder.glob("*.checkpoint"):
        assert b"spark_dl_ml" not in file.read_bytes()
        file.write_bytes(file.read_bytes().replace(b'"formatVersion": 2', b'"formatVersion": 3'))
    with pytest.raises(DataError, match="format version 3.*Upgrade"):
        net.fit(rows)


@pytest.mark.one_framework
def test_checkpoint_format_version_2_is_continued(spark, kit, tmp_path):
    """The fixture has one epoch, and leaves out the frozen layer."""
    x, y = blobs(12)
    folder = shutil.copytree(FIXTURES / "torch_checkpoint_v2", tmp_path / "checkpoints")
    net = kit.Estimator(
        model=kit.mlp(4, 5, 3), loss="cross_entropy", learningRateFactors={"0.*": 0}
    )
    net.setParams(learningRate=0.1, warmup=2, batchSize=5, stepsPerEpoch=2, device="cpu", verbose=0)
    rows = frame(spark, features=x.round(2), label=y)
    whole = net.setEpochs(3).fit(rows)
    # Other versions than those that wrote it change the fingerprints of torch's code.
    versions = sys.version_info[:2], import_module("torch").__version__.partition("+")[0]
    net.setParams(checkpointPath=folder, forceResume=versions != ((3, 11), "2.13.0"))
    resumed = net.fit(rows)
    assert_same_weights(kit.weights(resumed.getModel()), kit.weights(whole.getModel()))
    assert resumed.history[0] == json.loads((FIXTURES / "torch_checkpoint_v2.json").read_text())
