"""Torch's networks, losses and metrics on a GPU, wherever they keep their tensors."""

import os
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F

from spark_dl_ml import TorchEstimator, TorchModel, TrainingError
from spark_dl_ml._predict.predictor import open_predictor
from spark_dl_ml._train.trainer import quality_metrics
from spark_dl_ml.models import MLP, Forecaster, NeuralCF, TabularNet, TextEmbedder
from tests.dataframes import assert_same_weights, blobs, values
from tests.kits.torch_kit import after_epoch, mlp, predict, weights
from tests.tables import HERE, NO_SPARK, table

pytestmark = pytest.mark.gpu

X, Y = blobs(64)
ROWS = table(features=X, label=Y, user=np.arange(64) % 7, item=np.arange(64) % 5)


def estimator(**params):
    usual = {"loss": "cross_entropy", "optimizer": "sgd", "learningRate": 0.1, "epochs": 2}
    return TorchEstimator(**usual | {"batchSize": 8, "verbose": 0} | params)


def assert_same_on_both(net, tolerance=1e-4, **on_gpu):
    expected = net.copy().setDevice("cpu").fit(ROWS).setDevice("cpu")
    found = net.copy().setParams(device="cuda", **on_gpu).fit(ROWS).setDevice("cuda")
    assert_same_weights(weights(found.getModel()), weights(expected.getModel()), tolerance)
    scores = (values(each.transform(ROWS), "rawPrediction") for each in (found, expected))
    np.testing.assert_allclose(*scores, atol=10 * tolerance)
    return found, expected


@pytest.mark.parametrize("compile", ["off", "cuda_graph"])
@pytest.mark.parametrize(
    ("model", "params", "columns"),
    [
        pytest.param(MLP, {"dropout": 0}, ["features"], marks=pytest.mark.slow),
        (TabularNet, {"dropout": 0, "categorical": ["user"]}, ["item", "user", "features"]),
        pytest.param(NeuralCF, {"dropout": 0}, ["user", "item"], marks=pytest.mark.slow),
        pytest.param(Forecaster, {"layers": 2}, ["features"], marks=pytest.mark.slow),
    ],
    ids=["MLP", "TabularNet", "NeuralCF", "Forecaster"],
)
def test_a_ready_made_network_trains_and_scores(model, params, columns, compile):
    net = estimator(model=model, modelParams=params, featuresCols=columns)
    found, _ = assert_same_on_both(net, 2e-3, compile=compile)  # cuDNN takes TensorFloat-32.
    assert found.history[-1]["compile"] == compile


@pytest.mark.slow
def test_texts_are_embedded():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    network = TextEmbedder(transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)))
    ids, mask = [[3, 4, 5], [6, 7, 0]], [[1, 1, 1], [1, 1, 0]]
    model = TorchModel(model=network, featuresCols=[["ids"], ["mask"]], device="cuda")
    scored = model.transform(table(ids=ids, mask=mask))
    np.testing.assert_allclose(values(scored, "prediction"), predict(network, ids, mask), atol=1e-4)


def test_a_network_without_weights_scores_on_the_gpu():
    class Where(nn.Module):
        def forward(self, x):
            return x * 0 + x.is_cuda

    scored = TorchModel(model=Where(), device="cuda").transform(ROWS)
    assert (values(scored, "prediction") == 1).all()


@pytest.mark.parametrize("made_on", ["cpu", "cuda"])
def test_tensors_in_attributes_closures_losses_and_metrics_follow_the_fit(made_on):
    """Those that were made on the driver's GPU load in a process that sees none."""
    shift = torch.arange(3.0, device=made_on)

    class Loose(nn.Linear):
        def forward(self, x):
            return super().forward(x * self.scale) + shift

    network = Loose(4, 3, device=made_on)
    network.scale = torch.tensor([1, 2, 3, 0.5], device=made_on)
    loss = nn.CrossEntropyLoss(torch.tensor([0.2, 1, 5], device=made_on))
    metric = torchmetrics.classification.MulticlassRecall(3).to(made_on)
    found, expected = assert_same_on_both(estimator(model=network, loss=loss, metrics=[metric]))
    assert quality_metrics(found.history[-1]) == pytest.approx(
        quality_metrics(expected.history[-1]), abs=1e-4
    )
    assert network.weight.device.type == loss.weight.device.type == made_on


def test_a_callback_steers_a_loss_through_the_state_that_they_share():
    state = {"scale": torch.ones(3), "offset": 0.0}

    def loss(output, label):
        return F.cross_entropy(output * state["scale"], label) + state["offset"]

    def steer(**_):
        state["scale"].zero_()
        state["offset"] = 5.0

    net = estimator(model=mlp(4, 3), loss=loss, callbacks=[after_epoch(steer)], device="cuda")
    assert net.fit(ROWS).history[1]["loss"] == pytest.approx(np.log(3) + 5)


CLASS_WEIGHTS = torch.tensor([0.2, 1, 5])


def weighted_in_a_module(output, label):
    return F.cross_entropy(output, label, CLASS_WEIGHTS)


def test_a_tensor_that_cannot_be_moved_is_named():
    """The workers import this function, and so make its tensor themselves."""
    with pytest.raises(TrainingError, match="(?s)x.device.*in weighted_in_a_module.*CLASS_W"):
        estimator(model=mlp(4, 3), loss=weighted_in_a_module, device="cuda").fit(ROWS)


def test_sparse_gradients_stay_on_the_gpu():
    torch.manual_seed(0)
    network = nn.Embedding(7, 3, sparse=True)
    assert_same_on_both(estimator(model=network, featuresCol="user", inputShapes=[[]]))


def test_tasks_share_a_network_that_has_left_the_cache(tmp_path, monkeypatch):
    """Nine networks are more than the cache holds."""

    class Counted(nn.Linear):
        def __setstate__(self, state):
            super().__setstate__(state)
            with (tmp_path / "loads").open("a") as file:
                file.write(".")

    scorings = []
    monkeypatch.setattr(NO_SPARK, "score", lambda _, scoring: scorings.append(scoring))
    for _ in range(9):
        TorchModel(model=Counted(4, 3), device="cuda").transform(ROWS)
    (tmp_path / "loads").write_text("")
    with ExitStack() as tasks:
        for scoring in scorings * 2:
            predict = tasks.enter_context(open_predictor(scoring, HERE, turn=0))
            list(predict(ROWS.select(scoring.columns)))
    assert len((tmp_path / "loads").read_text()) == 9


def test_outside_spark_a_model_uses_the_gpu_in_the_callers_process(monkeypatch):
    class Where(nn.Module):
        def forward(self, x):
            return x * 0 + os.getpid() * x.is_cuda

    monkeypatch.setattr(NO_SPARK, "score", lambda _, scoring: scoring)
    scoring = TorchModel(model=Where()).transform(ROWS)
    with open_predictor(scoring, None, turn=0) as predict:
        ((_, found),) = predict(ROWS.select(scoring.columns)[:1])
    assert set(found.flatten().to_pylist()) == {os.getpid()}
