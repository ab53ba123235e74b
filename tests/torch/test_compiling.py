"""What `compile` does without a GPU. Graphs are replayed in `gpu/test_graphs.py`."""

import pytest
import torch
from torch import nn

from spark_dl_ml import ConfigError, TorchEstimator
from spark_dl_ml._torch.training.inspection import is_builtin
from tests.dataframes import assert_same_weights
from tests.kits.torch_kit import Branching, mlp, weights


def test_a_graph_needs_a_gpu(rows):
    with pytest.raises(ConfigError, match="'cuda_graph', but this fit runs on CPUs"):
        TorchEstimator(model=mlp(4, 3), loss="nll", compile="cuda_graph", device="cpu").fit(rows)


def test_only_networks_without_python_of_the_users_are_stock():
    hooked, patched, watched = mlp(4, 8, 3), mlp(4, 3), mlp(4, 3)
    hooked[1].register_forward_hook(lambda *_: None)
    patched.forward = lambda x: x
    watched[0].weight.register_hook(lambda gradient: gradient)
    others = [
        *(hooked, patched, watched, Branching(4, 3)),
        *(nn.Embedding(3, 2, sparse=True), nn.BatchNorm1d(2, momentum=None)),
        nn.TransformerEncoderLayer(4, 2, activation=lambda x: x),
    ]
    assert not any(is_builtin(nn.Sequential(each)) for each in others)
    assert is_builtin(mlp(4, 8, 3, batch_norm=True, dropout=0.1))
    assert is_builtin(nn.TransformerEncoderLayer(4, 2))


@pytest.mark.heavy
def test_inductor_equals_eager_steps(rows):
    net = TorchEstimator(model=mlp(4, 8, 3), loss="cross_entropy", epochs=2, verbose=0)
    eager, compiled = (net.fit(rows, {net.compile: mode}) for mode in ("off", "inductor"))
    assert compiled.history[-1]["compile"] == "inductor"
    assert_same_weights(weights(compiled.getModel()), weights(eager.getModel()))
    assert type(compiled.getModel()) is torch.nn.Sequential
