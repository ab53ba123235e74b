"""Which processes touch a GPU under Spark, and how they end."""

import json
import os
import socket
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from pyspark import SparkFiles
from torch import distributed, nn

from spark_dl_ml import ConfigError, TorchEstimator, TorchModel, TrainingError
from spark_dl_ml._cluster import jobs
from spark_dl_ml._torch.training.group import connect
from spark_dl_ml._worker import gpus
from spark_dl_ml._worker.processes import run_in_a_fresh_process
from spark_dl_ml._worker.rank import Rank, Resources
from tests.dataframes import frame, values, wait_for
from tests.kits.torch_kit import after_epoch, before_step, mlp, recommender

pytestmark = pytest.mark.gpu


def estimator(**params):
    usual = {"model": mlp(4, 8, 3), "loss": "cross_entropy", "epochs": 1, "verbose": 0}
    return TorchEstimator(**usual | {"device": "cuda"} | params)


@dataclass
class Witness:
    """Notes what each process that calls it sees."""

    folder: Path

    def __call__(self, *_, **__):
        seen = {
            "gpu": os.environ.get(gpus.VISIBLE),
            "context": torch.cuda.is_initialized(),
            "backend": distributed.get_backend() if distributed.is_initialized() else None,
        }
        (self.folder / str(os.getpid())).write_text(json.dumps(seen))

    def read(self):
        """By process id, since the last call."""
        seen = {int(file.name): json.loads(file.read_text()) for file in self.folder.iterdir()}
        for pid in seen:
            (self.folder / str(pid)).unlink()
        return seen


@pytest.fixture
def witness(tmp_path):
    return Witness(tmp_path)


@pytest.fixture(autouse=True)
def sparks_workers_open_no_context(spark):
    yield
    assert not any(jobs.run(spark.range(0, 4, 1, 4), lambda _: torch.cuda.is_initialized()))


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.gpu(count=2)
def test_two_ranks_take_a_gpu_each_and_an_error_ends_both_at_once(df, witness):
    def fail(rank, steps):
        witness()
        if (rank, steps) == (1, 2):
            raise KeyError("boom")

    # Were the error to wait for the other rank, this test would hang.
    net = estimator(numWorkers=2, batchSize=8, timeout=3600, callbacks=[before_step(fail)])
    with pytest.raises(TrainingError, match="Rank 1 failed. KeyError: 'boom'") as caught:
        net.fit(df)
    assert "in fail" in caught.value.traceback
    seen = witness.read()
    assert len({each["gpu"] for each in seen.values()}) == 2
    assert all("nccl" in each["backend"] for each in seen.values())
    wait_for(lambda: all(map(has_ended, seen)))


def test_a_second_fit_is_warm_and_a_device_side_assert_ends_the_process(spark, witness):
    def rows(bad):  # It is late, so that the driver's trial batch does not meet it.
        return frame(spark, [40], user=[1] * 40, item=[0] * 39 + [bad], a=[0.0] * 40, b=[0.0] * 40)

    net = estimator(model=recommender(), loss="mse", callbacks=[before_step(witness)])
    net.setParams(featuresCols=["user", "item", ["a", "b"]], labelCol="a")
    net.fit(rows(4))
    (first,) = witness.read()
    with pytest.raises(TrainingError, match="device-side assert.*id is beyond an embedding"):
        net.fit(rows(5))
    assert list(witness.read()) == [first]  # It was not tried again.
    assert has_ended(first)
    assert net.fit(rows(4)).history[0]["rows"] == 40


def test_a_fit_frees_the_memory_that_it_took(df, tmp_path):
    def note(**_):
        with (tmp_path / "held").open("a") as file:
            print(os.getpid(), torch.cuda.memory_allocated(), file=file)

    for width in (8, 2048, 8):
        estimator(model=mlp(4, width, width, 3), callbacks=[after_epoch(note)]).fit(df)
    pids, (before, large, after) = np.loadtxt(tmp_path / "held").T
    assert len(set(pids)) == 1
    assert after - before < (large - before) / 100


def test_a_fit_and_a_transform_on_the_cpu_touch_no_gpu(df, witness):
    model = estimator(device="cpu", callbacks=[after_epoch(witness)]).fit(df)
    assert list(witness.read().values()) == [{"gpu": "", "context": False, "backend": None}]
    assert len(model.setDevice("cpu").transform(df).collect()) == 60


def test_a_file_that_was_added_to_spark_is_found(spark, tmp_path):
    (tmp_path / "offset.txt").write_text("7")
    spark.sparkContext.addFile(str(tmp_path / "offset.txt"))

    class Reading(nn.Linear):
        def forward(self, x):
            return 0 * super().forward(x) + float(Path(SparkFiles.get("offset.txt")).read_text())

    rows = spark.range(0, 4, 1, 1).selectExpr("id features", "0.0d label")
    model = estimator(model=Reading(1, 1), loss="mse").fit(rows)
    assert model.history[0]["loss"] == 49
    assert (values(model.transform(rows), "prediction") == 7).all()


class Watched(nn.Embedding):
    """Notes when it runs on a GPU, and when it is freed there."""

    def forward(self, ids):
        if ids.is_cuda:
            self.witness()
            self.has_scored = True
        return super().forward(ids)

    def __del__(self):
        if hasattr(self, "has_scored"):
            (self.witness.folder.parent / f"freed-{os.getpid()}").touch()


def test_scoring_tasks_share_a_process_for_each_gpu_until_it_breaks(spark, tmp_path):
    network = Watched(64, 1)
    (folder := tmp_path / "seen").mkdir()
    network.witness = Witness(folder)
    model = TorchModel(model=network, featuresCol="id", inputShapes=[[]], inputTypes=["int64"])
    model.setDevice("cuda")

    def score():
        scored = values(model.transform(spark.range(0, 64, 1, 8)), "prediction")
        np.testing.assert_allclose(scored, network.weight.detach(), atol=1e-6)
        return network.witness.read()

    seen = score()
    assert len({each["gpu"] for each in seen.values()}) == len(seen) == min(8, len(gpus.visible()))
    wait_for(lambda: all((tmp_path / f"freed-{pid}").exists() for pid in seen))
    assert score() == seen

    with pytest.raises(Exception, match="device-side assert.*id is beyond an embedding"):
        model.transform(spark.range(0, 65, 1, 1)).collect()
    assert all(map(has_ended, network.witness.read()))
    assert len(model.transform(spark.range(0, 64, 1, 1)).collect()) == 64


def test_split_weights_are_refused_on_a_shared_gpu(df, stagings, monkeypatch):
    monkeypatch.setenv(gpus.VISIBLE, gpus.visible()[0])
    for params in ({"strategy": "fsdp"}, {"tensorParallel": {"0": "colwise"}}):
        with pytest.raises(ConfigError, match="need a GPU for each worker"):
            estimator(numWorkers=2, **params).fit(df)
    assert not stagings


def sum_through_nccl(rank):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        rank = replace(rank, addresses=(listener.getsockname(),), listener=listener)
        with connect(rank, 0) as group:
            ones = torch.ones(3, device=group.device)
            group.start_sum(ones)()
            return distributed.get_backend(), ones.tolist(), group.stopwatch.read()


@pytest.mark.gpu(real=True)
def test_even_a_single_gpu_sums_through_nccl():
    resources = Resources(cores=1, gpu_address=None, local=True)
    rank = Rank(index=0, world=1, resources=resources, timeout=60, secret="test", send=print)
    rank = replace(rank, slot=gpus.Slot(gpus.visible()[0]), own_gpus=True)
    backend, total, seconds = run_in_a_fresh_process(sum_through_nccl, rank)
    assert ("nccl" in backend, total, seconds >= 0) == (True, [1, 1, 1], True)
