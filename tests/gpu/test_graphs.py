"""A replayed step is an eager step."""

import numpy as np
import pytest
import torch
from torch import nn

from spark_dl_ml import ConfigError, TorchEstimator
from spark_dl_ml._train.trainer import quality_metrics
from tests.dataframes import assert_same_weights, blobs
from tests.kits.torch_kit import Branching, mlp, weights
from tests.tables import table

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:numWorkers is 2")]

X, Y = blobs(125)
ROWS = table(features=X, label=Y, w=np.linspace(0.5, 2, 125))


def estimator(**params):
    usual = {"loss": "cross_entropy", "epochs": 2, "batchSize": 8, "verbose": 0}
    return TorchEstimator(device="cuda", **usual | params)


@pytest.mark.parametrize(
    "params",
    [
        {"lrScheduler": "cosine", "maxGradNorm": 0.5, "weightCol": "w", "learningRate": 0.01},
        pytest.param(
            {"lrScheduler": "one_cycle", "accumulationSteps": 2, "learningRate": 0.01},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"optimizer": "sgd", "optimizerParams": {"momentum": 0.9}, "learningRate": 0.01},
            marks=pytest.mark.slow,
        ),
        {"optimizer": "rmsprop", "validationFraction": 0.1},
        pytest.param(
            {"numWorkers": 2, "batchSize": 7, "weightCol": "w", "maxGradNorm": 0.5},
            marks=pytest.mark.slow,
        ),
        {"precision": "fp16", "maxGradNorm": 0.5},
    ],
    ids=["cosine", "one_cycle", "sgd", "eager_update", "two_ranks", "fp16"],
)
def test_a_graph_equals_eager_steps(params):
    # Before BatchNorm a bias has no gradient but rounding noise, which Adam would magnify.
    network = nn.Sequential(nn.BatchNorm1d(4), mlp(4, 8, 3, dropout=0.3))
    net = estimator(model=network, metrics=["accuracy", "auc"], **params)
    eager, graph = (net.fit(ROWS, {net.compile: mode}) for mode in ("off", "cuda_graph"))
    assert [each["compile"] for each in eager.history + graph.history] == [
        *["off"] * 2,
        *["cuda_graph"] * 2,
    ]
    assert_same_weights(weights(graph.getModel()), weights(eager.getModel()))
    for ours, theirs in zip(graph.history, eager.history, strict=True):
        assert quality_metrics(ours) == pytest.approx(quality_metrics(theirs), abs=1e-5)


def test_a_failed_capture_says_why():
    with pytest.raises(
        ConfigError, match=r"cannot be captured.*`if` on a tensor.*(capturing|synchroniz)"
    ):
        estimator(model=Branching(4, 3), compile="cuda_graph").fit(ROWS)
    assert len(estimator(model=mlp(4, 8, 3, dropout=0.5), compile="off").fit(ROWS).history) == 2


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(2, 3, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return 20 * self.lstm(x.view(-1, 2, 2))[0][:, -1]


def test_dropout_in_a_recurrent_layer_is_drawn_anew_at_each_step_and_epoch():
    """With equal rows and no learning, only dropout can tell two losses apart."""
    rows = table(features=np.ones((64, 4)), label=np.zeros(64))
    net = estimator(model=Recurrent(), learningRate=0, epochs=6, maxRestarts=0)
    eager, graph = (
        [each["loss"] for each in net.fit(rows, {net.compile: mode}).history]
        for mode in ("off", "cuda_graph")
    )
    assert len(set(graph)) == 6
    assert np.mean(graph) == pytest.approx(np.mean(eager), abs=4 * np.std(eager))


def test_auto_captures_stock_networks_and_hints_once_for_others(conf, capsys):
    conf["spark.dlml.gpuFastPaths"] = "true"
    net = estimator(batchSize=1, verbose=1)
    assert net.setModel(mlp(4, 8, 3)).fit(ROWS).history[-1]["compile"] == "cuda_graph"
    assert net.setModel(Branching(4, 3)).fit(ROWS).history[-1]["compile"] == "off"
    assert capsys.readouterr().err.count("The step runs eagerly") == 1
