"""Between a colwise and a rowwise layer any code gives the whole's result, and most for free."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional

from spark_dl_ml import Callback, ConfigError
from tests.faults import Diary
from tests.kits import torch_kit as kit
from tests.torch.strategies.spreading import TWO_AXES, assert_as_ddp, awkward_rows, demanding

pytestmark = [pytest.mark.heavy, pytest.mark.heavy]

PAIRS = {"pairs.*.up": "colwise", "pairs.*.gate": "colwise", "pairs.*.down": "rowwise"}


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient


def partly_zeroed(pair, x):
    hidden = pair.up(x)
    hidden[:, 2:5] = 0
    return hidden * 2


def used_twice(pair, x):
    hidden = pair.up(x).tanh()
    return hidden / (1 + hidden.square().sum(1, keepdim=True))


BY_VALUE = [
    lambda pair, x: pair.up(x),
    lambda pair, x: pair.up(x).relu_(),
    lambda pair, x: functional.gelu(pair.up(x)),
    lambda pair, x: functional.dropout(functional.leaky_relu(pair.up(x)), 0.3, pair.training),
    lambda pair, x: Cube.apply(pair.up(x).sigmoid()) * torch.arange(6),
]
GATHERING = [
    lambda pair, x: functional.silu(pair.gate(x)) * pair.up(x),
    lambda pair, x: pair.up(x).softmax(1),
    lambda pair, x: pair.up(x) * x[:, :1],
    lambda pair, x: pair.norm(pair.up(x)),
    lambda pair, x: pair.up(x) * pair.norm.weight,
    lambda pair, x: pair.up(x).view(-1, 2, 3).flip(1).flatten(1),
    lambda pair, x: pair.up(x).unsqueeze_(1).tanh()[:, 0],
    lambda pair, x: pair.up(x) * max(pair.gate(x).tolist()[0]),
    lambda pair, x: torch.native_dropout(pair.up(x), 0.3, pair.training)[0],
    lambda pair, x: x.new_ones(len(x), 6).mul_(pair.up(x)),
    partly_zeroed,
    used_twice,
]


class Pair(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 4)
        self.norm, self.between = nn.LayerNorm(6), between

    def forward(self, x):
        return x + 0.2 * self.down(self.between(self, x))


class Pairs(nn.Module):
    def __init__(self, betweens):
        super().__init__()
        self.pairs = nn.Sequential(*map(Pair, betweens))
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.last(self.pairs(self.first(x)))


class CountsExchanges(Callback):
    def __init__(self, path):
        self.path = path

    def onTrainEnd(self, state):
        with torch.profiler.profile() as forward:
            loss = state.model(torch.ones(5, 4)).sum()
            loss.item()
        with torch.profiler.profile() as backward:
            loss.backward()
        if state.rank == 0:
            names = [[event.name for event in each.events()] for each in (forward, backward)]
            self.path.write_text(json.dumps([[n for n in each if "gloo:" in n] for each in names]))


def test_a_pair_exchanges_data_once_in_each_direction(tmp_path):
    net = demanding(model=Pairs, modelParams={"betweens": BY_VALUE}, epochs=1)
    net.setParams(tensorParallel=PAIRS, callbacks=[CountsExchanges(tmp_path / "counts")])
    net.fit(awkward_rows())
    assert json.loads((tmp_path / "counts").read_text()) == [["gloo:all_reduce"] * 5] * 2


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
def test_any_code_between_them_gives_the_weights_of_one_worker(precision):
    betweens = BY_VALUE + GATHERING
    net = demanding(model=Pairs, modelParams={"betweens": betweens}, optimizer="sgd", epochs=2)
    net.setParams(precision=precision)
    split, alone = net.copy().setTensorParallel(PAIRS), net.setNumWorkers(1)
    rows = awkward_rows()
    assert_as_ddp(split.fit(rows), alone.fit(rows), 1e-4 if precision == "fp32" else 0.05)


@pytest.mark.filterwarnings("ignore:The checkpoint's epochs")
def test_a_checkpoint_of_two_axes_resumes_without_any(tmp_path):
    rows, diary = awkward_rows(), kit.after_epoch(Diary(tmp_path, at=3))
    with pytest.raises(RuntimeError, match="Gave up"):
        demanding(checkpointPath=tmp_path, maxRestarts=0, callbacks=[diary], **TWO_AXES).fit(rows)
    resumed = demanding(checkpointPath=tmp_path, callbacks=[diary]).fit(rows)
    assert Diary(tmp_path).read() == [1, 2, 3, 4]
    assert_as_ddp(resumed, demanding().fit(rows))


def test_parts_that_the_replicas_do_not_divide():
    net, rows = demanding(modelParams={"width": 10}, epochs=1), awkward_rows()
    split = net.copy().setParams(**TWO_AXES)
    if torch.__version__ >= "2.8":
        assert_as_ddp(split.fit(rows), net.fit(rows))
    else:
        with pytest.raises(ConfigError, match=r"Before torch 2\.8"):
            split.fit(rows)


def test_fsdp_over_one_replica_is_warned_of():
    with pytest.warns(UserWarning, match="strategy does nothing unless tensorParallelSize"):
        demanding(**TWO_AXES | {"numWorkers": 2}, epochs=1).fit(awkward_rows())
