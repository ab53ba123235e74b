"""Networks that come in bfloat16 or float16."""

import copy
import importlib

import numpy as np
import pytest
import torch
from torch import nn

from spark_dl_ml import Callback, ConfigError, TorchEstimator
from spark_dl_ml._torch.training.framework import TorchTraining
from tests.dataframes import assert_same_weights, blobs, values
from tests.kits.torch_kit import mlp, predict, weights
from tests.tables import table

X, Y = blobs(40)
ROWS = table(features=X, label=Y)
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def estimator(network, **params):
    usual = {"loss": "cross_entropy", "learningRate": 2e-5, "batchSize": 20, "shuffle": False}
    return TorchEstimator(model=network, **usual | {"epochs": 2, "verbose": 0} | params)


def trained_in_float32(network):
    network = copy.deepcopy(network).float()
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-5)
    for rows in [slice(20), slice(20, 40)] * 2:
        optimizer.zero_grad()
        output = network(torch.tensor(X[rows]).float())
        nn.functional.cross_entropy(output, torch.tensor(Y[rows]).long()).backward()
        optimizer.step()
    return network


class Adapted(nn.Module):
    """A frozen layer in half precision, with an adapter in float32, as peft makes them."""

    def __init__(self, dtype, outputs):
        super().__init__()
        self.base, self.adapter = mlp(4, outputs).to(dtype).requires_grad_(False), mlp(4, outputs)

    def forward(self, x):
        return self.base(x) + self.adapter(x.float()).to(x.dtype)


@pytest.mark.parametrize(
    ("dtype", "params"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {}),
        (torch.bfloat16, {"numWorkers": 2}),
        pytest.param(torch.float16, {"numWorkers": 2, "strategy": "fsdp"}, marks=pytest.mark.slow),
        pytest.param(
            torch.bfloat16, {"numWorkers": 2, "strategy": "pipeline"}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_a_network_in_half_precision_trains_and_scores_in_float32(dtype, params):
    network = mlp(4, 8, 8, 3).to(dtype)
    network[0].requires_grad_(False)
    model, expected = estimator(network, **params).fit(ROWS), trained_in_float32(network)
    assert_same_weights(weights(model.getModel()), weights(expected), 1e-6)
    scores = values(model.transform(ROWS), "rawPrediction")
    np.testing.assert_allclose(scores, predict(expected, X), atol=1e-5)
    assert {each.dtype for each in network.parameters()} == {dtype}


def test_precision_still_computes_in_half():
    network = mlp(4, 8, 3).bfloat16()
    found = weights(estimator(network, precision="bf16").fit(ROWS).getModel())
    assert_same_weights(found, weights(trained_in_float32(network)), 4e-5)
    assert all((new != old).all() for new, old in zip(found, weights(network.float()), strict=True))


@pytest.mark.parametrize(
    ("dtype", "params"),
    [
        (torch.bfloat16, {"precision": "bf16"}),
        (torch.float16, {"precision": "fp16"}),
        pytest.param(torch.bfloat16, {"numWorkers": 2, "strategy": "fsdp"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_frozen_weights_stay_in_half_beside_adapters_in_float32(dtype, params):
    network = Adapted(dtype, 3)
    model = estimator(network, **params).fit(ROWS)
    trained = model.getModel()
    assert (trained.base[0].weight.dtype, trained.adapter[0].weight.dtype) == (dtype, torch.float32)
    assert (trained.adapter[0].weight != network.adapter[0].weight).all()
    expected = trained(torch.tensor(X).to(dtype)).detach().float()
    np.testing.assert_allclose(values(model.transform(ROWS), "rawPrediction"), expected, atol=0.02)


def by_row(model, batch):
    return (model(batch[0])[:, 0] - batch[1]).abs()


@HALVES
@pytest.mark.parametrize("objective", [{"loss": "l1"}, {"loss": None, "trainStep": by_row}])
def test_labels_and_weights_are_not_rounded(dtype, objective):
    network, label, weight = Adapted(dtype, 1), np.array([4099.0, 257]), np.array([4097.0, 259])
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    net = estimator(network, weightCol="w", metrics=["mae"], learningRate=0, **objective)
    record = net.fit(table(features=X[:2], label=label, w=weight)).history[0]
    expected = np.average(label, weights=weight)
    assert (record["loss"], record["mae"]) == pytest.approx((expected, expected), rel=1e-6)


def test_a_step_may_compare_an_output_in_half_with_its_label():
    def step(model, batch):
        return nn.functional.mse_loss(model(batch[0])[:, 0], batch[1])

    network = Adapted(torch.bfloat16, 1)
    model = estimator(network, loss=None, trainStep=step).fit(table(features=X, label=Y + 0.5))
    assert (model.getModel().adapter[0].weight != network.adapter[0].weight).all()


def test_a_callback_cannot_thaw_a_weight_in_half():
    class Thaw(Callback):
        def onEpochEnd(self, state):
            state.model.requires_grad_(True)

    with pytest.raises(ConfigError, match="thawed 'base.0.weight', which is in half precision"):
        estimator(Adapted(torch.bfloat16, 3), callbacks=[Thaw()]).fit(ROWS)


@HALVES
def test_a_checkpoint_that_was_trained_in_half_resumes(dtype, tmp_path, monkeypatch):
    class AllowingHalf(Callback):
        def onTrainBegin(self, state):
            step = importlib.import_module("spark_dl_ml._torch.training.step")
            step.trained_in_half = lambda _: []

    network = mlp(4, 8, 3, batch_norm=True).to(dtype)
    network[0].requires_grad_(False)
    net = estimator(network, optimizerParams={"eps": 1e-2}, learningRate=0.05)
    net.setParams(checkpointPath=str(tmp_path), callbacks=[AllowingHalf()])
    with monkeypatch.context() as as_released:
        as_released.setattr(TorchTraining, "widen", lambda *_: None)
        first = net.fit(ROWS)
    assert first.getModel()[-1].weight.dtype == dtype
    model = net.setEpochs(4).fit(ROWS)
    losses = [each["loss"] for each in model.history]
    assert losses[:2] == [each["loss"] for each in first.history]
    assert losses[3] < losses[2] < losses[1]
    assert model.getModel()[-1].weight.dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_a_language_model_in_bfloat16_trains_as_in_plain_torch(lora):
    pytest.importorskip("transformers")
    peft = pytest.importorskip("peft")
    from tests.language_models import bert, plainly

    network = bert("MaskedLM", vocab_size=20).bfloat16()
    if lora:
        network = peft.get_peft_model(network, peft.LoraConfig(r=2))
    ids = np.random.default_rng(0).integers(1, 20, (20, 6))
    batch = dict.fromkeys(("input_ids", "labels"), torch.tensor(ids))
    expected, _ = plainly(network if lora else copy.deepcopy(network).float(), [batch], rate=1e-3)
    net = estimator(network, loss="model", optimizer="sgd", learningRate=1e-3)
    net.setParams(featuresCol="input_ids", labelCol="labels")
    trained = net.fit(table(input_ids=ids, labels=ids)).getModel()
    torch.testing.assert_close(trained.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)
