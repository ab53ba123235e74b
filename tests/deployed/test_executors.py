"""On `local-cluster`, whose executors are processes of their own, under several settings."""

import json
import os
import signal
import socket
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from pyspark import TaskContext

import spark_dl_ml
from spark_dl_ml import ConfigError, run
from spark_dl_ml._cluster import executors, jobs, versions
from spark_dl_ml._cluster.executors import task_resources
from spark_dl_ml._ml.fit import fit
from tests.dataframes import assert_same_weights, blobs, values, wait_for
from tests.deployed.sessions import session
from tests.faults import Diary
from tests.pages import ROOT

SMALL = {"spark.executor.memory": "600m"}


def with_gpus(folder, settings):
    """One executor with four cores, and two GPUs that its discovery script makes up."""
    script = folder / "find-gpus"
    found = json.dumps({"name": "gpu", "addresses": ["5", "7"]})
    script.write_text(f"#!/bin/sh\necho '{found}'\n")
    script.chmod(0o700)
    return session(
        SMALL
        | {
            "spark.master": "local-cluster[1,4,1024]",
            "spark.executor.cores": "4",
            "spark.worker.resource.gpu.amount": "2",
            "spark.worker.resource.gpu.discoveryScript": str(script),
            "spark.executor.resource.gpu.amount": "2",
            "spark.executorEnv.CUDA_VISIBLE_DEVICES": "7,6,5",
        }
        | settings
    )


WITHOUT_THE_CHECKOUT = f"""
import sys
sys.path[:] = [each for each in sys.path if each != {str(ROOT)!r}]
sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in repr(each).lower()]
"""


@contextmanager
def starting_python_with(spark, folder, code):
    """Tasks get new Python workers, which run this first."""
    (folder / "sitecustomize.py").write_text(code)
    spark.sparkContext.environment["PYTHONPATH"] = str(folder)
    try:
        yield
    finally:
        del spark.sparkContext.environment["PYTHONPATH"]


def visible():
    return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]


class TestTwoExecutors:
    @pytest.fixture(scope="class")
    def spark(self):
        own = {
            "spark.master": "local-cluster[2,1,1024]",
            "spark.authenticate": "true",
            "spark.authenticate.secret": "of-this-test",
            "spark.network.crypto.enabled": "true",
            "spark.dlml.allowUnencrypted": "true",
            "spark.driver.maxResultSize": "8m",
        }
        with session(SMALL | own) as spark:
            yield spark

    @pytest.fixture
    def encrypted_only(self, spark):
        spark.conf.set("spark.dlml.allowUnencrypted", "false")
        yield
        spark.conf.set("spark.dlml.allowUnencrypted", "true")

    @pytest.mark.slow_on_keras
    def test_a_fit_works_where_it_may_do_without_encryption(self, check_fit):
        check_fit()

    @pytest.mark.one_framework
    @pytest.mark.usefixtures("encrypted_only")
    def test_under_encryption_one_worker_trains_and_opens_no_port(self, df, estimator, monkeypatch):
        refusal = "spark.network.crypto.enabled is set.*spark.dlml.allowUnencrypted"
        with pytest.raises(ConfigError, match=refusal):
            estimator(numWorkers=2).fit(df)
        with pytest.raises(ConfigError, match=refusal):
            run(os.getpid, numWorkers=2)
        monkeypatch.setattr(socket, "create_server", lambda *_: pytest.fail("A port was opened."))
        assert estimator().fit(df).history[0]["rows"] == 60

    @pytest.mark.one_framework
    def test_weights_come_back_though_spark_could_not_return_them(self, df, kit, estimator):
        sizes = 4, 2200, 2200, 3
        model = estimator(model=kit.mlp(*sizes), optimizer="sgd", learningRate=0.01).fit(df)
        plain = kit.train_plainly(kit.mlp(*sizes), *blobs(), rate=0.01, epochs=1)
        assert_same_weights(kit.weights(model.getModel()), plain)

    @pytest.mark.slow
    @pytest.mark.one_framework
    @pytest.mark.usefixtures("encrypted_only")
    def test_weights_with_no_way_back_are_refused_untrained(self, df, kit, estimator, tmp_path):
        diary = Diary(tmp_path)
        net = estimator(model=kit.mlp(4, 2200, 2200, 3), callbacks=[kit.after_epoch(diary)])
        with pytest.raises(ConfigError, match="Raise spark.driver.maxResultSize to 19m, or"):
            net.fit(df)
        assert not list(tmp_path.iterdir())

    @pytest.mark.one_framework
    def test_executors_that_lack_the_package_are_sent_it(self, spark, df, kit, estimator, tmp_path):
        def check_origin(columns):
            assert (".zip/" in spark_dl_ml.__file__) == bool(TaskContext.get())
            return np.asarray(columns["features"])

        with starting_python_with(spark, tmp_path, WITHOUT_THE_CHECKOUT):
            model = estimator(preprocess=check_origin).fit(df)
            assert len(values(model.transform(df), "prediction")) == 60

    @pytest.mark.slow
    def test_the_doctor_visits_both(self, spark, capsys):
        spark_dl_ml.doctor(numWorkers=2)
        report = capsys.readouterr().out
        assert "Executors: 2. Slots: 2." in report
        assert report.count("the others: yes; the driver: yes") == 2


@pytest.mark.slow
class TestSparksDefaultHeaps:
    @pytest.fixture(scope="class")
    def spark(self):
        with session({"spark.master": "local-cluster[2,1,1024]"}) as spark:
            yield spark

    @pytest.mark.one_framework
    def test_weights_as_large_as_berts_come_back(self, df, kit, estimator):
        sizes, (x, y) = (4, 10_500, 10_500, 3), blobs()
        net = estimator(model=kit.mlp(*sizes), optimizer="sgd", learningRate=0.01, numWorkers=2)
        model = net.setMaxRestarts(0).fit(df)
        plain = kit.train_plainly(kit.mlp(*sizes), x, y, rate=0.01, epochs=1)
        for ours, theirs in zip(kit.weights(model.getModel()), plain, strict=True):
            assert np.allclose(ours, theirs, rtol=0, atol=1e-5)

    @pytest.mark.one_framework
    def test_they_score(self, df, kit):
        network = kit.mlp(4, 10_500, 10_500, 3)
        scored = kit.Model(model=network, device="cpu").transform(df.coalesce(1))
        expected = kit.predict(network, blobs()[0])
        assert values(scored, "prediction") == pytest.approx(expected, abs=1e-5)

    @pytest.mark.usefixtures("spark")
    def test_a_function_returns_as_much(self):
        (returned,) = run(lambda: b"ab" * 220_000_000, framework="tensorflow")
        assert returned.count(b"ab") == 220_000_000


class TestWholeGpusOnlyForTraining:
    @pytest.fixture(scope="class")
    def spark(self, tmp_path_factory):
        with with_gpus(tmp_path_factory.mktemp("gpus"), {}) as spark:
            yield spark

    def test_each_rank_has_a_gpu_and_half_the_cores(self, spark):
        found = run(visible, numWorkers=2, framework="tensorflow")
        assert sorted(found) == [("5", "2"), ("7", "2")]
        on_cpus = run(visible, numWorkers=3, framework="tensorflow", device="cpu")
        assert on_cpus == [("", "1")] * 3
        with pytest.raises(ConfigError, match="numWorkers is 3.*only 2"):
            run(visible, numWorkers=3)

    @pytest.mark.one_framework
    def test_spark_reserves_the_cores_that_a_fit_takes(self, df, kit, estimator, monkeypatch):
        def what_spark_gave(job, read, rank):
            raise ConfigError(f"Got {rank.resources.cores, rank.resources.gpu_address}")

        monkeypatch.setattr(fit, "train_rank", what_spark_gave)
        net = estimator(numWorkers=2)
        for params in ({net.model: kit.mlp(4, 1024, 1024, 3)}, {net.coresPerWorker: 2}):
            with pytest.raises(ConfigError, match=r"Got \(2, None\)"):
                net.fit(df, params)
        with pytest.raises(ConfigError, match="with 3 cores each.*only 1 tasks"):
            net.fit(df, {net.coresPerWorker: 3})

    @pytest.mark.one_framework
    def test_staging_holds_no_gpu_and_training_does_and_warns_of_a_cpu_build(
        self, df, kit, estimator
    ):
        def etl(batches):
            assert not TaskContext.get().resources()
            yield from batches

        def training(**_):
            assert os.environ["CUDA_VISIBLE_DEVICES"] in ("5", "7")

        net = estimator(device="auto", numWorkers=2, callbacks=[kit.after_epoch(training)])
        rows = df.selectExpr("array(label, 1, 2, 3) features", "label")
        with pytest.warns(UserWarning, match="has a GPU, but.*runs on the CPU.*pip install torch"):
            assert net.fit(rows.mapInArrow(etl, rows.schema)).history[0]["rows"] == 60

    @pytest.mark.slow
    @pytest.mark.one_framework
    def test_two_replicas_of_a_split_network_train_as_one_process(self, df, kit, estimator):
        split = {"tensorParallel": {"0": "colwise", "2": "rowwise"}, "tensorParallelSize": 2}
        net = estimator(numWorkers=4, optimizer="sgd", learningRate=0.5, epochs=2, **split)
        model = net.setParams(batchSize=59, shuffle=False, maxGradNorm=0.3).fit(df)
        plain = kit.train_plainly(
            kit.mlp(4, 8, 3), *blobs(), rate=0.5, epochs=2, batch=59, clip=0.3
        )
        assert_same_weights(kit.weights(model.getModel()), plain)


class TestFractionsOfGpus:
    @pytest.fixture(scope="class")
    def spark(self, tmp_path_factory):
        halves = {"spark.task.resource.gpu.amount": "0.5"}
        # Spark then decrypts a broadcast for the worker, and gives it no file.
        disks = {"spark.io.encryption.enabled": "true", "spark.dlml.allowUnencrypted": "true"}
        with with_gpus(tmp_path_factory.mktemp("gpus"), halves | disks) as spark:
            yield spark

    @pytest.mark.one_framework
    def test_scoring_tasks_share_them_and_ranks_do_not(self, spark, kit):
        def which_gpu(columns):
            (gpu,) = task_resources(local=False).usable_gpus("auto")
            return columns["id"][:, None] * 0.0 + int(gpu)

        model = kit.Model(model=kit.scale(1), featuresCol="id", preprocess=which_gpu, device="cpu")
        scored = model.transform(spark.range(0, 4, 1, 4))
        assert sorted(values(scored, "prediction").ravel()) == [5, 5, 7, 7]
        assert sorted(run(visible, numWorkers=2, framework="tensorflow")) == [
            ("5", "2"),
            ("7", "2"),
        ]


@pytest.mark.slow
class TestHalvesOfCores:
    @pytest.fixture(scope="class")
    def spark(self):
        with session({"spark.master": "local[2]", "spark.task.cpus": "0.5"}) as spark:
            yield spark

    @pytest.mark.one_framework
    def test_four_tasks_have_two_cores(self, spark, df, estimator):
        assert executors.cores(spark) == 2
        (task,) = jobs.run(spark.range(0, 1, 1, 1), lambda _: task_resources(local=True))
        assert (task.cores, task.core_amount) == (1, 0.5)
        assert estimator(numWorkers=3).fit(df).history[0]["rows"] == 60
        with pytest.raises(ConfigError, match="with 1 cores each.*only 2 tasks"):
            estimator(numWorkers=3, coresPerWorker=1).fit(df)


def dynamically(settings):
    """No executor at first. Spark may ask for three of one core, but only two can start."""
    own = {"enabled": "true", "shuffleTracking.enabled": "true", "maxExecutors": "3"}
    own = {f"spark.dynamicAllocation.{name}": value for name, value in own.items()}
    small = SMALL | {"spark.master": "local-cluster[2,1,1024]", "spark.executor.cores": "1"}
    return session(small | own | settings)


def kill_the_executor():
    next(p for p in psutil.Process().parents() if p.name() == "java").send_signal(signal.SIGKILL)


@pytest.mark.slow
class TestSpeculation:
    @pytest.fixture(scope="class")
    def spark(self):
        eager = {"spark.speculation": "true", "spark.speculation.quantile": "0.1"}
        with dynamically(eager | {"spark.speculation.task.duration.threshold": "1s"}) as spark:
            yield spark

    @pytest.mark.one_framework
    @pytest.mark.parametrize("workers", [1, 2])
    def test_a_rank_that_dies_is_restarted_and_not_retried(
        self, df, kit, estimator, tmp_path, workers
    ):
        diary = Diary(tmp_path, at=2)
        net = estimator(numWorkers=workers, epochs=3, storePath=tmp_path / "store")
        with pytest.warns(UserWarning, match=f"Training restarts on {workers}"):
            net.fit(df, {net.callbacks: [kit.after_epoch(diary)]})
        assert diary.read() == [1, 2, 3]


@pytest.mark.slow
class TestNoRoomForAProfile:
    @pytest.fixture(scope="class")
    def spark(self):
        one = {"spark.master": "local-cluster[1,2,1024]", "spark.executor.cores": "2"}
        with dynamically(one | {"spark.dynamicAllocation.executorIdleTimeout": "2s"}) as spark:
            yield spark

    @pytest.mark.one_framework
    def test_a_worker_does_not_wait_for_ever_behind_its_cached_rows(self, df, estimator):
        net = estimator(coresPerWorker=2, timeout=45)
        with pytest.raises(ConfigError, match="After 45 seconds.*coresPerWorker.*Set storePath"):
            net.fit(df)


class TestDynamicAllocation:
    @pytest.fixture(scope="class")
    def spark(self):
        with dynamically({}) as spark:
            yield spark

    @pytest.mark.slow_on_keras
    def test_two_workers_train_from_zero_executors(self, spark, kit, check_fit):
        assert kit.NAME != "torch" or executors.count(spark) == 0
        check_fit()

    @pytest.mark.slow
    @pytest.mark.one_framework
    def test_fits_side_by_side_do_not_each_hold_half_of_the_slots(self, df, estimator):
        models = estimator(numWorkers=2).fit(df, [{}, {}, {}])
        assert [model.history[0]["rows"] for model in models] == [60] * 3

    @pytest.mark.one_framework
    def test_executors_that_cannot_come_are_named(self, df, estimator, monkeypatch):
        with pytest.raises(ConfigError, match="numWorkers is 3.*after 3 seconds.*only 2 tasks"):
            estimator(numWorkers=3, timeout=3).fit(df)
        monkeypatch.setattr(jobs, "run", lambda *_, **__: pytest.fail("A job ran."))
        with pytest.raises(ConfigError, match="numWorkers is 4.*maxExecutors allows only 3"):
            estimator(numWorkers=4).fit(df)

    @pytest.mark.one_framework
    def test_a_killed_executor_is_replaced(self, kit, check_fit, tmp_path):
        def kill_once(rank, epoch, **_):
            if (rank, epoch) == (1, 2) and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                kill_the_executor()
                wait_for(lambda: False)

        diary = Diary(tmp_path)
        callbacks = [kit.after_epoch(kill_once), kit.after_epoch(diary)]
        with pytest.warns(UserWarning, match="Training restarts on 2 worker"):
            check_fit(storePath=tmp_path / "store", callbacks=callbacks)
        assert diary.read() in ([1, 2, 3], [1, 2, 2, 3])

    @pytest.mark.one_framework
    def test_another_version_on_the_executors_is_named(
        self, df, kit, estimator, monkeypatch, caplog
    ):
        monkeypatch.setattr(versions, "installed", lambda names: dict.fromkeys(names, "1.0"))
        with caplog.at_level("INFO", "spark_dl_ml"):
            estimator().fit(df)
        assert f"driver has {kit.NAME} 1.0, and an executor has" in caplog.text
        monkeypatch.setattr(versions, "__version__", "0.0.1")
        with pytest.raises(
            ConfigError, match=f"spark_dl_ml 0.0.1, .* has {spark_dl_ml.__version__}"
        ) as refusal:
            estimator().fit(df)
        assert "Traceback" in str(refusal.value.__cause__)  # Spark's own report stays in reach.

    @pytest.mark.one_framework
    @pytest.mark.parametrize("package", ["torch", "spark_dl_ml"])
    def test_a_package_that_executors_lack_is_named(self, spark, df, estimator, tmp_path, package):
        with (
            starting_python_with(spark, tmp_path, f"import sys\nsys.modules[{package!r}] = None"),
            pytest.raises(ConfigError, match=f"cannot import {package}. Install"),
        ):
            estimator().fit(df)
