"""A loss module's own parameters train with the network's."""

import pytest
import torch
from torch import nn

from spark_dl_ml import ConfigError, TorchEstimator
from tests.dataframes import assert_same_weights, blobs
from tests.kits.torch_kit import mlp, weights
from tests.tables import table

X, Y = blobs(40)
ROWS = table(features=X, label=Y)


class Uncertain(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_variance, self.shift = nn.Parameter(torch.zeros(1)), mlp(1, 1, seed=1)

    def forward(self, output, label):
        return (self.shift(output) - label) ** 2 / self.log_variance.exp() + self.log_variance


def estimator(**params):
    usual = {"model": mlp(4, 5, 1), "loss": Uncertain(), "learningRate": 0.1, "shuffle": False}
    return TorchEstimator(**usual | {"epochs": 3, "batchSize": 20, "verbose": 0} | params)


def assert_as_in_plain_torch(model):
    network, loss = mlp(4, 5, 1), Uncertain()
    optimizer = torch.optim.Adam([*network.parameters(), *loss.parameters()], lr=0.1)
    for rows in [slice(20), slice(20, 40)] * 3:
        optimizer.zero_grad()
        x, y = (torch.tensor(each).float() for each in (X[rows], Y[rows, None]))
        loss(network(x), y).mean().backward()
        optimizer.step()
    assert model.getModel().state_dict().keys() == network.state_dict().keys()
    assert_same_weights(weights(model.getModel()), weights(network), 1e-4)


@pytest.mark.parametrize(
    "params",
    [{}, {"loss": Uncertain}, {"numWorkers": 2}, {"numWorkers": 2, "strategy": "zero1"}],
    ids=["instance", "class", "workers", "zero1"],
)
def test_they_train_as_in_plain_torch(params):
    net = estimator(**params)
    assert_as_in_plain_torch(net.fit(ROWS))
    assert not getattr(net.getLoss(), "log_variance", 0)


@pytest.mark.parametrize("lists_them", [True, False])
def test_an_optimizer_instance_may_list_them(lists_them):
    network, loss = mlp(4, 5, 1), Uncertain()
    optimizer = torch.optim.Adam([*network.parameters(), *[*loss.parameters()] * lists_them])
    assert_as_in_plain_torch(estimator(model=network, loss=loss, optimizer=optimizer).fit(ROWS))


def test_a_checkpoint_has_them(tmp_path):
    net = estimator(checkpointPath=str(tmp_path))
    net.setEpochs(1).fit(ROWS)
    assert_as_in_plain_torch(net.setEpochs(3).fit(ROWS))


def test_where_they_cannot_train_they_are_refused():
    with pytest.raises(ConfigError, match="loss module's parameters cannot be trained with"):
        estimator(strategy="fsdp", numWorkers=2).fit(ROWS)
    loss = Uncertain()
    with pytest.raises(ConfigError, match="holds parameters of model"):
        estimator(model=nn.Sequential(mlp(4, 1), loss.shift), loss=loss).fit(ROWS)
