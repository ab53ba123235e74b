"""Under FSDP, a network may send each worker's rows to other layers."""

import pytest
import torch
from torch import nn

from spark_dl_ml import ConfigError, TorchEstimator
from tests.dataframes import assert_same_weights, blobs
from tests.kits.torch_kit import mlp, weights
from tests.tables import table

X, Y = blobs(13)
# In each step the two workers' rows choose other experts, and in the last one worker has none.
X[:, 0] = [0, 0, 1, 1, 2, 2, 0, 0, 1, 1, 1, 1, 2]
ROWS = table([13], features=X, label=Y)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        route, output = x[:, 0].long(), torch.zeros_like(x[:, 1:])
        for index in route.unique().tolist():
            output[route == index] = self.experts[index](x[route == index, 1:])
        return torch.cat([x[:, :1], output], 1)


def in_blocks():
    return nn.Sequential(Mixture(), Mixture(), nn.Linear(4, 3))


def fit(model, **params):
    usual = {"optimizer": "adamw", "learningRate": 0.05, "batchSize": 4, "shuffle": False}
    net = TorchEstimator(model=model, loss="cross_entropy", epochs=2, verbose=0, **usual | params)
    return weights(net.fit(ROWS).getModel())


@pytest.mark.parametrize("model", [Mixture, pytest.param(in_blocks, marks=pytest.mark.slow)])
def test_experts_train_as_on_one_worker(model):
    if torch.__version__ < "2.13":
        with pytest.raises(ConfigError, match="needs torch 2"):
            fit(model, strategy="fsdp", numWorkers=2)
    else:
        assert_same_weights(fit(model, strategy="fsdp", numWorkers=2), fit(model), 1e-5)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP does not run on CPUs")
def test_workers_that_choose_different_blocks_are_stopped():
    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([mlp(4, 4), mlp(4, 4)])

        def forward(self, x):
            order = self.blocks[::-1] if x[0, 0] == 2 else self.blocks
            return nn.Sequential(*order)(x)

    with pytest.raises(ConfigError, match="have chosen different blocks"):
        fit(Skipping, strategy="fsdp", numWorkers=2)
