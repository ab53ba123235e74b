"""A replayed step is an eager step: on a GPU, and against a stand-in where there is none."""

import numpy as np
import pytest
import torch
from torch import nn

from spark_dl_ml import ConfigError, TorchEstimator
from spark_dl_ml._core.meter import figures
from spark_dl_ml._core.recipe import Recipe
from spark_dl_ml._torch.stock import is_stock
from tests.frames import assert_same_weights, blobs, frame
from tests.kits.torch_kit import mlp, weights
from tests.torch.recorded_graphs import RecordedGraphs


class AnyDevice(Recipe):
    def check_device(self, on_gpu):
        pass


@pytest.fixture(scope="module")
def df(spark):
    x, y = blobs(125)
    return frame(spark, features=x, label=y, w=np.linspace(0.5, 2, 125)).cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def estimator(request, monkeypatch):
    usual = {"loss": "cross_entropy", "epochs": 2, "batchSize": 8, "verbose": 0}
    if request.param == "cpu":
        monkeypatch.setattr("spark_dl_ml._ml.estimator.Recipe", AnyDevice)
        usual["callbacks"] = [RecordedGraphs()]
    return lambda **params: TorchEstimator(device=request.param, **usual | params)


@pytest.mark.parametrize(
    "params",
    [
        {"lrScheduler": "cosine", "maxGradNorm": 0.5, "weightCol": "w", "learningRate": 0.01},
        {"lrScheduler": "one_cycle", "accumulationSteps": 2, "learningRate": 0.01},
        {"optimizer": "sgd", "optimizerParams": {"momentum": 0.9}, "learningRate": 0.01},
        {"optimizer": "rmsprop", "validationFraction": 0.1},
        {"numWorkers": 2, "batchSize": 7, "weightCol": "w", "maxGradNorm": 0.5},
        {"precision": "fp16", "maxGradNorm": 0.5},
    ],
    ids=["cosine", "one_cycle", "sgd", "eager_update", "two_ranks", "fp16"],
)
def test_a_graph_equals_eager_steps(df, estimator, params):
    # Before BatchNorm a bias has no gradient but rounding noise, which Adam would magnify.
    network = nn.Sequential(nn.BatchNorm1d(4), mlp(4, 8, 3, dropout=0.3))
    net = estimator(model=network, metrics=["accuracy", "auc"], **params)
    eager, graph = (net.fit(df, {net.compile: mode}) for mode in ("off", "cuda_graph"))
    assert [each["compile"] for each in eager.history + graph.history] == [
        *["off"] * 2,
        *["cuda_graph"] * 2,
    ]
    assert_same_weights(weights(graph.getModel()), weights(eager.getModel()))
    for ours, theirs in zip(graph.history, eager.history, strict=True):
        assert figures(ours) == pytest.approx(figures(theirs), abs=1e-5)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_a_failed_capture_says_why(df, estimator):
    with pytest.raises(
        ConfigError, match=r"cannot be captured.*`if` on a tensor.*(capturing|synchroniz)"
    ):
        estimator(model=Branching(4, 3), compile="cuda_graph").fit(df)
    assert len(estimator(model=mlp(4, 8, 3, dropout=0.5), compile="off").fit(df).history) == 2


def test_a_graph_needs_a_gpu(df):
    with pytest.raises(ConfigError, match="'cuda_graph', but this fit runs on CPUs"):
        TorchEstimator(model=mlp(4, 3), loss="nll", compile="cuda_graph", device="cpu").fit(df)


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
    assert not any(is_stock(nn.Sequential(each)) for each in others)
    assert is_stock(mlp(4, 8, 3, batch_norm=True, dropout=0.1))
    assert is_stock(nn.TransformerEncoderLayer(4, 2))


def test_inductor_equals_eager_steps(df):
    net = TorchEstimator(model=mlp(4, 8, 3), loss="cross_entropy", epochs=2, verbose=0)
    eager, compiled = (net.fit(df, {net.compile: mode}) for mode in ("off", "inductor"))
    assert compiled.history[-1]["compile"] == "inductor"
    assert_same_weights(weights(compiled.getModel()), weights(eager.getModel()))
    assert type(compiled.getModel()) is torch.nn.Sequential
