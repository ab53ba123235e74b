"""On `local-cluster`, whose executors are processes of their own, under several settings."""

import json
import os

import pytest
from pyspark import TaskContext

import spark_dl_ml
from spark_dl_ml import ConfigError, run
from spark_dl_ml._cluster import jobs, versions
from spark_dl_ml._cluster.rank_task import task_resources
from tests.deployed.sessions import session
from tests.frames import assert_same_weights, blobs, values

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


def visible():
    return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]


class TestTwoExecutors:
    @pytest.fixture(scope="class")
    def spark(self):
        encrypted = {"spark.io.encryption.enabled": "true"}
        with session(SMALL | encrypted | {"spark.master": "local-cluster[2,1,1024]"}) as spark:
            yield spark

    @pytest.mark.slow_on_keras
    def test_a_fit_works_and_warns_that_it_is_not_encrypted(self, check_fit):
        with pytest.warns(UserWarning, match="spark.io.encryption.enabled.*without encryption"):
            check_fit()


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
        with with_gpus(tmp_path_factory.mktemp("gpus"), halves) as spark:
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


class TestDynamicAllocation:
    @pytest.fixture(scope="class")
    def spark(self):
        dynamic = {"spark.dynamicAllocation.enabled": "true"}
        with session(SMALL | dynamic | {"spark.master": "local-cluster[1,1,1024]"}) as spark:
            yield spark

    @pytest.mark.one_framework
    def test_one_worker_trains_and_several_are_refused_early(self, df, estimator, monkeypatch):
        assert estimator().fit(df).history[0]["rows"] == 60
        monkeypatch.setattr(jobs, "run", lambda *_, **__: pytest.fail("A job ran."))
        with pytest.raises(ConfigError, match="numWorkers is 2.*spark.dynamicAllocation.enabled"):
            estimator(numWorkers=2).fit(df)

    @pytest.mark.one_framework
    def test_another_version_on_the_executors_is_named(self, df, kit, estimator, monkeypatch):
        monkeypatch.setattr(versions, "installed", lambda names: dict.fromkeys(names, "1.0"))
        with pytest.warns(UserWarning, match=rf"driver has {kit.NAME} 1\.0, but an executor has"):
            estimator().fit(df)
        monkeypatch.setattr(versions, "__version__", "0.0.1")
        with pytest.raises(
            ConfigError, match=f"spark_dl_ml 0.0.1, .* has {spark_dl_ml.__version__}"
        ) as refusal:
            estimator().fit(df)
        assert "Traceback" in str(refusal.value.__cause__)  # Spark's own report stays in reach.

    @pytest.mark.one_framework
    @pytest.mark.parametrize("package", ["torch", "spark_dl_ml"])
    def test_a_package_that_executors_lack_is_named(self, spark, df, estimator, tmp_path, package):
        (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules[{package!r}] = None\n")
        environment = spark.sparkContext.environment
        environment["PYTHONPATH"] = str(tmp_path)
        try:
            with pytest.raises(ConfigError, match=f"cannot import {package}. Install"):
                estimator().fit(df)
        finally:
            del environment["PYTHONPATH"]
