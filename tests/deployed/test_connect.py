"""Through a real Spark Connect server, in a process of its own."""

import getpass
import signal
import socket
import subprocess
import time

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.feature import StandardScaler
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel
from pyspark.sql import SparkSession

from spark_dl_ml import (
    ConfigError,
    HalvingSearch,
    HuggingFaceEstimator,
    HuggingFaceModel,
    Recommender,
    SeriesForecaster,
    TabularClassifier,
    TrainingError,
    run,
)
from spark_dl_ml._cluster import folders, paths
from tests.dataframes import assert_same_weights, frame, run_script, wait_for
from tests.deployed.sessions import QUIET
from tests.faults import Diary
from tests.ml import test_saving
from tests.tasks.customers import ENOUGH, customers


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = QUIET | {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
    }
    command = ["spark-submit", "--master", "local[2]"]
    command += [f"--conf={name}={value}" for name, value in settings.items()]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    folder = tmp_path_factory.mktemp("server")
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [*command, "spark-internal"], cwd=folder, stdout=log, stderr=log
        ) as server,
    ):
        try:
            wait_for(lambda: server.poll() or "server started" in (folder / "log").read_text())
            session = SparkSession.builder.remote(f"sc://127.0.0.1:{port}").getOrCreate()
            yield session
            session.stop()
        finally:
            server.terminate()


@pytest.mark.slow_on_keras
def test_fit_transform_save_and_load(check_fit, df, kit, tmp_path):
    model, path = check_fit(), str(tmp_path / "naive model [1]")
    kit.Model(model=kit.mlp(4, 3)).save(path)
    with pytest.raises(FileExistsError):
        model.save(path)
    model.write().overwrite().save(path)
    loaded = kit.Model.load(path)
    assert (loaded.uid, loaded.history) == (model.uid, model.history)
    assert loaded.transform(df).collect() == model.transform(df).collect()


@pytest.mark.one_framework
@pytest.mark.usefixtures("spark")
def test_an_old_save_stays_until_the_new_one_is_whole(kit, tmp_path, monkeypatch):
    def save(seed):
        kit.Model(model=kit.mlp(4, 3, seed=seed)).write().overwrite().save(path)

    def assert_holds(seed):
        found = kit.weights(kit.Model.load(path).getModel())
        assert_same_weights(found, kit.weights(kit.mlp(4, 3, seed=seed)), 0)
        assert len(list(path.rglob(f"{kit.WEIGHTS_FILE}/*.parquet"))) == 1

    def fail(*_):
        raise OSError("No space left")

    path = tmp_path / "naive model [1]"
    save(0)
    for seed in (1, 2):
        with monkeypatch.context() as patch:
            patch.setattr(folders._ThroughFrames, "_write_metadata", fail)
            with pytest.raises(OSError, match="No space left"):
                save(9)
        assert_holds(seed - 1)
        save(seed)
    assert_holds(2)


def test_hdfs_is_used_as_the_servers_user(spark):
    assert paths.locate(spark, "hdfs://127.0.0.1:1/x", {}).inherited["user"] == getpass.getuser()
    assert spark.sql("set hadoop.security.authentication").first()[1] == "simple"


@pytest.mark.slow_on_keras
def test_what_a_classic_session_saved_loads(spark, kit):
    test_saving.test_format_version_1_loads(spark, kit)


@pytest.mark.slow
@pytest.mark.one_framework
def test_what_it_saves_loads_in_a_classic_session(spark, kit, tmp_path, monkeypatch):
    network = kit.mlp(4, 100_000, 3)  # Several chunks.
    kit.Model(model=network).save(tmp_path / "model")
    monkeypatch.delenv("SPARK_CONNECT_MODE_ENABLED")
    code = """
        from pyspark.sql import SparkSession
        from spark_dl_ml import TorchModel

        SparkSession.builder.master("local[1]").getOrCreate()
        TorchModel.load("model").save("again")
    """
    run_script(tmp_path, code)
    monkeypatch.undo()
    loaded = kit.Model.load(tmp_path / "again").getModel()
    assert_same_weights(kit.weights(loaded), kit.weights(network), 0)


@pytest.mark.slow
def test_a_pipeline_is_cross_validated_saved_and_loaded(df, estimator, tmp_path):
    net = estimator(featuresCol="x", epochs=20)
    pipeline = Pipeline(stages=[StandardScaler(inputCol="features", outputCol="x"), net])
    pipeline.save(str(tmp_path / "pipeline"))
    best = CrossValidator(
        estimator=Pipeline.load(str(tmp_path / "pipeline")),
        estimatorParamMaps=[{net.learningRate: 0.0}, {net.learningRate: 0.1}],
        evaluator=MulticlassClassificationEvaluator(),
        numFolds=2,
        seed=0,
    ).fit(df)
    assert best.avgMetrics[1] > max(0.8, best.avgMetrics[0])
    best.save(str(tmp_path / "best"))
    loaded = CrossValidatorModel.load(str(tmp_path / "best"))
    assert isinstance(loaded.bestModel, PipelineModel)
    assert loaded.transform(df).collect() == best.transform(df).collect()


@pytest.mark.slow
@pytest.mark.one_framework
def test_trials_run_side_by_side(df, estimator):
    net = estimator(epochs=3, batchSize=8)
    maps = [{net.learningRate: 0.0}, {net.learningRate: 0.1}]
    found = HalvingSearch(estimator=net, estimatorParamMaps=maps).fit(df)
    assert list(found.trials["status"]) == ["dropped", "best"]


@pytest.mark.slow
def test_a_raw_table_on_two_workers(spark):
    rows = frame(spark, **customers())
    model = TabularClassifier(**ENOUGH, numWorkers=2).fit(rows)
    assert model.transform(rows).where("label = predictedLabel").count() > 385
    assert model.featureImportances(rows).feature[2] == "joined"


@pytest.mark.one_framework
def test_an_error_ends_a_peer_that_is_stuck(df, kit, estimator):
    stuck = kit.after_epoch(lambda rank, **_: {}["key"] if rank else time.sleep(600))
    with pytest.raises(TrainingError, match="Rank 1 failed. KeyError"):
        estimator(numWorkers=2, callbacks=[stuck]).fit(df)


@pytest.mark.slow
@pytest.mark.one_framework
def test_a_frozen_rank_is_replaced(check_fit, kit, tmp_path):
    diary = Diary(tmp_path, at=2, signal=signal.SIGSTOP)
    with pytest.warns(UserWarning, match="Training restarts"):
        check_fit(storePath=tmp_path, timeout=15, callbacks=[kit.after_epoch(diary)])
    assert diary.read() == [1, 2, 3]


@pytest.mark.usefixtures("spark")
def test_run_shows_the_output_at_the_end(capsys):
    assert run(lambda: print("hello") or 1, numWorkers=2, framework="tensorflow") == [1, 1]
    assert capsys.readouterr().out == "[rank 0] hello\n[rank 1] hello\n"


@pytest.mark.one_framework
def test_the_wait_for_slots_ends_at_the_timeout(df, estimator):
    with pytest.raises(ConfigError, match="numWorkers is 3.*in 3 seconds"):
        estimator(numWorkers=3, timeout=3).fit(df)


@pytest.mark.slow
def test_a_model_by_name_is_tuned_saved_and_loaded(spark, tmp_path):
    hub = pytest.importorskip("tests.tasks.hub")
    rows = spark.createDataFrame(
        zip(hub.TEXTS, [0.0, 1.0] * 4, strict=False), ["features", "label"]
    )
    tuner = HuggingFaceEstimator(model=hub.tiny_bert(tmp_path), validationFraction=0, epochs=1)
    (model := tuner.fit(rows)).save(str(tmp_path / "saved"))
    scored = HuggingFaceModel.load(str(tmp_path / "saved")).transform(rows).toPandas()
    expected = model.predict(scored[["features"]]).probability.tolist()
    np.testing.assert_allclose(scored.probability.tolist(), expected, atol=1e-6)


def test_a_recommender_is_fitted_saved_and_loaded(spark, tmp_path):
    clicks = spark.range(60).selectExpr("id div 3 user", "concat('i', id % 7) item", "id at")
    model = Recommender(timeCol="at", rank=4, epochs=1, verbose=0).fit(clicks)
    for _ in range(2):
        model.write().overwrite().save(str(tmp_path / "model"))
    loaded = type(model).load(str(tmp_path / "model"))
    found = sorted(loaded.recommendForUserSubset(clicks, 9).collect())
    assert {entry.item for entry in found[0].recommendations} == {"i3", "i4", "i5", "i6"}
    assert found == sorted(model.recommendForAllUsers(9).collect())
    assert loaded.recommendForAllItems(2).count() == 7
    assert loaded.transform(clicks).dropna().count() == 60


def test_a_forecaster_is_fitted_and_scores_a_backtest(spark):
    rows = spark.range(24).selectExpr("timestamp_seconds(id * 3600) time", "7d label", "id")
    stage = SeriesForecaster(horizon=2, epochs=1, stepsPerEpoch=2, quantilesCol="range", verbose=0)
    model = stage.fit(rows.where("id < 20"))
    assert sorted(row[:2] for row in model.forecast().collect()) == [
        row[:2] for row in rows.where("id in (20, 21)").collect()
    ]
    assert sorted(row.id for row in model.transform(rows).dropna().collect()) == [20, 21]
