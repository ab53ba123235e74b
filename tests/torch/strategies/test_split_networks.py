"""What must hold under each way to split the weights."""

import numpy as np
import pytest
import torch
from torch import nn

from spark_dl_ml import Callback, ConfigError
from tests.torch.strategies.spreading import SPLIT, Net, assert_as_ddp, awkward_rows, demanding

pytestmark = [pytest.mark.heavy, pytest.mark.heavy]

ROWS = awkward_rows()


def flipped(columns):
    x = np.asarray(columns["features"], np.float32)
    return x * np.random.default_rng().choice([-1, 1], (len(x), 1)).astype(np.float32)


@pytest.mark.parametrize(
    "spread",
    [
        pytest.param({"strategy": "pipeline"}, marks=pytest.mark.slow),
        {"tensorParallel": {"0": "colwise", "1": "rowwise"}},
    ],
    ids=str,
)
def test_a_replicas_ranks_share_what_preprocess_draws(spread):
    """Without biases, a row and its negative have the same loss."""

    def step(model, batch):
        return (model(batch[0])[:, 0] - batch[0][:, 0]).square().mean()

    network = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 1, bias=False))
    net = demanding(model=network, loss=None, trainStep=step, weightCol=None, metrics=[])
    found = net.copy().setParams(preprocess=flipped, stepsPerEpoch=2, **spread).fit(ROWS)
    assert_as_ddp(found, net.setStepsPerEpoch(2).fit(ROWS))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        self.first, self.encoder = nn.Linear(1, 4), nn.TransformerEncoder(layer, 2)
        self.last = nn.Linear(4, 3)

    def forward(self, x):
        padding = (torch.arange(4) == 3) & (x[:, :1] > 0)
        return self.last(self.encoder(self.first(x[..., None]), src_key_padding_mask=padding)[:, 0])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "spread",
    [
        {"strategy": "pipeline"},
        {"tensorParallel": {"*.*.*.linear1": "colwise", "*.*.*.linear2": "rowwise"}},
    ],
    ids=str,
)
def test_torchs_encoder_validates_on_padded_rows(spread):
    net = demanding(model=Encoder, optimizer="sgd", epochs=2)
    assert_as_ddp(net.copy().setParams(**spread).fit(ROWS), net.fit(ROWS))


class Stateful(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)
        self.seen = []

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


class Fills(Callback):
    def onEpochEnd(self, state):
        state.model.mean, state.model.seen = torch.ones(2), [7]


@pytest.mark.parametrize("strategy", ["fsdp", pytest.param("pipeline", marks=pytest.mark.slow)])
def test_new_buffers_and_extra_state_come_back(strategy):
    net = demanding(model=Stateful, strategy=strategy, callbacks=[Fills()], epochs=1)
    network = net.fit(ROWS).getModel()
    assert (network.mean.tolist(), network.seen) == ([1, 1], [7])


def test_a_split_layer_with_a_tied_bias_is_refused():
    network = Net()
    network.shift = network.blocks[0][0].bias
    with pytest.raises(ConfigError, match="which shares its weight or bias"):
        demanding(model=network, tensorParallel=SPLIT).fit(ROWS)
