"""Mistakes are found early and named; a failed fit leaves nothing behind."""

import os
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from pyspark import TaskContext
from pyspark.ml.feature import StringIndexer, VectorSizeHint
from pyspark.sql.functions import udf

from spark_dl_ml import ConfigError, DataError, TrainingError
from tests.dataframes import blobs, wait_for
from tests.tables import table


@pytest.fixture
def sized(df):
    """With the feature width in its metadata, as VectorAssembler leaves it."""
    return VectorSizeHint(inputCol="features", size=4).transform(df)


@pytest.mark.usefixtures("no_staging")
@pytest.mark.parametrize(
    ("params", "error", "words"),
    [
        ({"numWorkers": 3}, ConfigError, "numWorkers is 3.*only 2"),
        ({"model": None}, ConfigError, "model is required"),
        ({"model": "net"}, ConfigError, "model must be.*str"),
        ({"model": lambda: 3}, ConfigError, "model must return.*int"),
        ({"model": lambda hidden: 0, "modelParams": {"hiden": 1}}, ConfigError, "'hidden'"),
        ({"modelParams": {"hidden": 1}}, ConfigError, "already built"),
        ({"featuresCol": "featurs"}, DataError, "featuresCol.*'featurs'.*'features'"),
        ({"featuresCol": "features", "featuresCols": ["label"]}, ConfigError, "Both"),
        ({"weightCol": "features"}, DataError, "weightCol takes one number"),
        ({"predictionCol": "LABEL"}, DataError, "'LABEL' already exists"),
        ({"inputShapes": [[2, 3]]}, DataError, r"4 values.*\[2, 3\]"),
        ({"inputShapes": [[4], [4]]}, ConfigError, "inputShapes has 2"),
        ({"loss": "msee"}, ConfigError, "'msee'.*'mse'"),
        ({"loss": ["mse", "mse"]}, ConfigError, "2 entries.*1 labels"),
        ({"loss": "mse"}, DataError, r"'label' has shape \[1\].*\[3\]"),
        ({"lossWeights": [1, 2]}, ConfigError, "lossWeights has 2"),
        ({"optimizer": "adamm"}, ConfigError, "'adamm'.*'adam"),
        ({"optimizerParams": {"weight_decai": 1}}, ConfigError, "weight_decai"),
        ({"lrScheduler": "cosin"}, ConfigError, "'cosine'"),
        ({"lrSchedulerParams": {"a": 1}}, ConfigError, "lrScheduler is not"),
        ({"metrics": ["acuracy"]}, ConfigError, "'accuracy'"),
        ({"callbacks": [print]}, ConfigError, "callbacks takes"),
        ({"earlyStoppingPatience": 2}, ConfigError, "no rows are held out"),
        ({"earlyStoppingPatience": 2, "earlyStoppingMetric": "los"}, ConfigError, "'loss'"),
        ({"validationFraction": 0.1, "validationIndicatorCol": "label"}, ConfigError, "Both"),
        ({"storePath": "/dev/null/store"}, ConfigError, "Cannot write to storePath"),
    ],
)
def test_what_the_driver_can_know_fails_before_staging(sized, estimator, params, error, words):
    with pytest.raises(error, match=words):
        estimator(**params).fit(sized)


@pytest.mark.usefixtures("no_staging")
def test_a_first_layer_of_the_wrong_width_fails_before_staging(sized, kit, estimator):
    with pytest.raises((ConfigError, DataError), match="(?s)'features'.*4.*9"):
        estimator(model=kit.mlp(9, 3)).fit(sized)


@pytest.mark.usefixtures("no_staging")
def test_cuda_without_a_gpu_fails_before_staging(df, estimator, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ConfigError, match="no GPU"):
        estimator(device="cuda").fit(df)


@pytest.mark.usefixtures("no_staging")
def test_a_loss_that_captures_the_session_is_named(spark, df, estimator):
    with pytest.raises(ConfigError, match="^loss cannot be sent.*SparkSession.*Drop"):
        estimator(lambda left, right: (left - right) * len(spark.version)).fit(df)


@pytest.mark.slow_on_keras
@pytest.mark.parametrize(
    ("columns", "params", "words"),
    [
        ({"label": ["a", "b", "c"]}, {}, "'label', of type string.*StringIndexer"),
        ({"label": [1, 2, 3]}, {}, "from 1 to 3.*3 outputs.*from 0"),
        ({"label": [0, 1, -1]}, {}, "from -1 to 1"),
        ({"label": [0.0, 1.5, 2.0]}, {}, "1.5.*whole number"),
        ({"w": [1, -2, 1]}, {"weightCol": "w"}, "'w' holds -2.*negative"),
        ({"w": [0, 0, 0]}, {"weightCol": "w"}, "0 in every row"),
        ({"v": [False] * 3}, {"validationIndicatorCol": "v"}, "holds out no rows"),
        ({"v": [True] * 3}, {"validationIndicatorCol": "v"}, "nothing to train on"),
        ({"label": [0.0, None, 1.0]}, {}, "'label' holds a null.*handleInvalid"),
    ],
)
def test_bad_values_get_a_remedy(estimator, tmp_path, columns, params, words):
    x, y = blobs(3)
    with pytest.raises(DataError, match=words):
        estimator(storePath=tmp_path, **params).fit(table(**{"features": x, "label": y} | columns))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow_on_keras
def test_binary_labels_outside_0_to_1_are_refused(kit, estimator):
    with pytest.raises(DataError, match="from -1 to 1.*0 to 1"):
        estimator("binary", model=kit.mlp(1, 1)).fit(table(features=[1, 2], label=[-1, 1]))


@pytest.mark.slow_on_keras
@pytest.mark.any_spark
def test_an_error_on_rank_1_reaches_the_driver_and_the_next_fit_works(df, kit, estimator, tmp_path):
    def explode(rank, epoch, rate):
        if rank == 1:
            raise ZeroDivisionError("from rank one")

    net = estimator(numWorkers=2, epochs=3, storePath=tmp_path)
    with pytest.raises(TrainingError, match="Rank 1.*from rank one") as caught:
        net.fit(df, {net.callbacks: [kit.after_epoch(explode)]})
    assert caught.value.rank == 1
    assert "in explode" in caught.value.traceback
    assert len(net.fit(df).history) == 3
    assert not list(tmp_path.iterdir())


def wait_until_gone(pid_files):
    processes = [psutil.Process(pid) for pid in map(int, pid_files) if psutil.pid_exists(pid)]
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline and any(map(psutil.pid_exists, map(int, pid_files))):
        time.sleep(0.2)
    return [process for process in processes if process.is_running()]


@pytest.mark.heavy
@pytest.mark.slow_on_keras
@pytest.mark.parametrize(
    "fault",
    [
        "ctrl_c",
        pytest.param("ctrl_c_in_a_script", marks=pytest.mark.slow),
        pytest.param("peer_is_stuck", marks=pytest.mark.slow),
        "crash",
    ],
)
def test_no_rank_and_no_file_outlives_a_fit(spark, df, kit, estimator, tmp_path, fault):
    driver, pids, store = os.getpid(), tmp_path / "pids", tmp_path / "store"
    pids.mkdir()

    def misbehave(rank, epoch, rate):
        (pids / f"{rank}").write_text(str(os.getpid()))
        while rank == 1 and not (pids / "0").exists():
            time.sleep(0.05)
        if rank == 1 and fault == "peer_is_stuck":
            raise KeyError("boom")
        if rank == 1:
            os.kill(*((driver, signal.SIGINT) if "ctrl_c" in fault else (os.getpid(), 9)))
        time.sleep(500)

    net = estimator(numWorkers=2, storePath=store, maxRestarts=0)
    net.setCallbacks([kit.after_epoch(misbehave)])
    handler = signal.getsignal(signal.SIGINT)
    if fault == "ctrl_c":  # A notebook's handler, which unlike PySpark's own cancels nothing.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt if "ctrl_c" in fault else TrainingError):
            net.fit(df)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not list(store.iterdir())
    sleepers = ["0"] if fault == "peer_is_stuck" else ["0", "1"]
    assert wait_until_gone([(pids / rank).read_text() for rank in sleepers]) == []
    assert not spark.sparkContext.getJobTags()


@pytest.mark.slow_on_keras
def test_a_module_that_workers_lack_is_named(df, kit, estimator, tmp_path, monkeypatch):
    (tmp_path / "only_on_driver.py").write_text("def action(**_):\n    return False\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "only_on_driver", raising=False)
    import only_on_driver

    with pytest.raises(ConfigError, match="'only_on_driver'.*addPyFile") as caught:
        estimator(callbacks=[kit.after_epoch(only_on_driver.action)]).fit(df)
    assert len(str(caught.value)) < 400


@pytest.mark.heavy
@pytest.mark.slow_on_keras
@pytest.mark.any_spark
def test_a_retried_staging_task_adds_no_rows_and_rows_are_read_once(
    spark, kit, estimator, tmp_path
):
    def fail_late_the_first_time(batches):
        task = TaskContext.get()
        (tmp_path / f"{task.partitionId()}-{task.attemptNumber()}-{task.stageId()}").touch()
        yield from batches
        if (task.partitionId(), task.attemptNumber()) == (0, 0):
            time.sleep(1)  # The rows so far have been written by then.
            raise OSError("flaky")

    df = spark.range(0, 50_000, 1, 2).selectExpr("id / 5e4 features", "1.0D label")
    flaky = df.mapInArrow(fail_late_the_first_time, df.schema)
    model = estimator("mse", model=kit.mlp(1, 1), batchSize=25_000).fit(flaky)
    assert model.history[0]["rows"] == 50_000
    assert sorted(path.name[:3] for path in tmp_path.iterdir()) == ["0-0", "0-1", "1-0"]


def test_a_fit_leaves_settings_and_random_state_alone(spark, df, kit, estimator):
    df = StringIndexer(inputCol="label", outputCol="index").fit(df).transform(df)
    net = estimator(model=lambda: kit.mlp(4, 3, seed=None), labelCol="index")
    settings, state = spark.sql("SET").collect(), np.random.get_state()[1].copy()
    net.fit(df)
    assert spark.sql("SET").collect() == settings
    np.testing.assert_array_equal(np.random.get_state()[1], state)


@pytest.mark.heavy
@pytest.mark.one_framework
@pytest.mark.any_spark
def test_cancelling_the_job_group_during_staging_gives_a_short_error(spark, estimator, tmp_path):
    def stall(number, started=tmp_path / "started"):
        started.touch()
        time.sleep(600)

    def cancel():
        wait_for((tmp_path / "started").exists)
        spark.sparkContext.cancelJobGroup("mine")

    df = spark.range(1).select(udf(stall, "array<float>")("id").alias("features"), "id")
    spark.sparkContext.setJobGroup("mine", "")
    threading.Thread(target=cancel).start()
    try:
        with pytest.raises(TrainingError, match="^The Spark job was cancelled.$"):
            estimator(labelCol="id").fit(df)
    finally:
        spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)
