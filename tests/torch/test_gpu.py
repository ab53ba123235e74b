"""What only a GPU can show, beside `contract/test_gpu.py`."""

import socket

import pytest
import torch
from torch import distributed, nn

from spark_dl_ml import TorchEstimator
from spark_dl_ml._cluster import jobs
from spark_dl_ml._cluster.rank import Rank, Resources
from spark_dl_ml._torch.group import connect
from tests.frames import blobs, frame
from tests.kits.torch_kit import mlp

pytestmark = pytest.mark.gpu


class Own(nn.Linear):
    pass


@pytest.fixture
def df(spark):
    x, y = blobs(400)
    return frame(spark, features=x, label=y)


@pytest.mark.usefixtures("gpu_fast_paths")
def test_auto_captures_stock_networks_and_hints_once_for_others(df, capsys):
    net = TorchEstimator(loss="cross_entropy", epochs=2, batchSize=4, device="cuda")
    assert net.setModel(mlp(4, 8, 3)).fit(df).history[-1]["compile"] == "cuda_graph"
    assert net.setModel(Own(4, 3)).fit(df).history[-1]["compile"] == "off"
    assert capsys.readouterr().err.count("The GPU mostly waits for Python") == 1


@pytest.mark.usefixtures("gpu_fast_paths")
def test_a_fit_frees_the_memory_that_it_took(spark, df):
    def held():
        tasks = jobs.run(spark.range(0, 8, 1, 8), lambda _: torch.cuda.memory_allocated())
        return max(tasks)

    before = held()
    TorchEstimator(model=mlp(4, 4096, 3), loss="cross_entropy", batchSize=8, device="cuda").fit(df)
    assert held() <= before


def test_a_group_of_one_rank_sums_through_nccl():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        rank = Rank(
            index=0,
            world=1,
            resources=Resources(cores=1, gpu_address=None, local=True),
            turn=0,
            timeout=60,
            secret="test",
            send=print,
            addresses=(listener.getsockname(),),
            listener=listener,
        )
        with connect(rank, "cuda") as group:
            assert "nccl" in distributed.get_backend()
            ones = torch.ones(3, device=group.device)
            group.start_sum(ones)()
            assert ones.tolist() == [1, 1, 1]
            assert group.stopwatch.read() >= 0
