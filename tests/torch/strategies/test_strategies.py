"""Each way to spread a network gives the weights that plain data parallelism does."""

import numpy as np
import pytest
import torch
from torch import nn

from spark_dl_ml import ConfigError, TorchEstimator
from spark_dl_ml._torch.training import state
from spark_dl_ml._torch.training.strategies import activation_checkpointing
from tests.dataframes import assert_same_weights, blobs, softmax, values
from tests.faults import Diary, assert_same_fit
from tests.kits import torch_kit as kit
from tests.tables import table
from tests.torch.strategies.spreading import (
    SPLIT,
    TWO_AXES,
    Holds,
    assert_as_ddp,
    awkward_rows,
    demanding,
)

pytestmark = pytest.mark.filterwarnings("ignore:Training restarts")


@pytest.fixture(scope="module")
def rows():
    return awkward_rows()


@pytest.fixture(scope="module")
def ddp(rows):
    return demanding().fit(rows)


@pytest.mark.parametrize(
    ("params", "shares"),
    [
        ({"strategy": "zero1"}, (1, 0.5)),
        ({"strategy": "fsdp", "activationCheckpointing": True}, (0.5, 0.5)),
        ({"tensorParallel": SPLIT}, (0.6, 0.6)),
        pytest.param(
            {"tensorParallel": SPLIT, "activationCheckpointing": True},
            (0.6, 0.6),
            marks=pytest.mark.slow,
        ),
        pytest.param(TWO_AXES, (0.3, 0.3), marks=pytest.mark.slow),
        ({"activationCheckpointing": True}, (1, 1)),
    ],
    ids=["zero1", "fsdp", "tensor", "tensor-recomputed", "two-axes", "recomputed"],
)
def test_it_gives_ddps_weights_even_across_a_restart(rows, ddp, tmp_path, params, shares):
    diary = Diary(tmp_path, at=3)
    model = demanding(callbacks=[Holds(tmp_path), kit.after_epoch(diary)], **params).fit(rows)
    assert diary.read() == [1, 2, 3, 4]
    assert_as_ddp(model, ddp)

    network = model.getModel()
    trained = sum(p.numel() for p in network.parameters() if p.requires_grad)
    whole = sum(p.numel() for p in network.parameters()), trained
    for rank in (0, 1):
        assert np.load(tmp_path / f"{rank}.npy") / whole == pytest.approx(shares, abs=0.1)
    assert all(type(p) is nn.Parameter for p in network.parameters())
    assert not any("forward" in vars(each) or each._forward_hooks for each in network.modules())
    assert not network.blocks[0][2].weight.requires_grad
    expected = softmax(kit.predict(network, blobs(44)[0]))
    np.testing.assert_allclose(values(model.transform(rows), "probability"), expected, atol=1e-5)


@pytest.mark.parametrize(
    "params",
    [
        {"strategy": "fsdp"},
        {"strategy": "pipeline"},
        pytest.param(TWO_AXES, marks=pytest.mark.heavy),
    ],
    ids=["fsdp", "pipeline", "axes"],
)
def test_gradients_have_ddps_scale_which_adam_and_clipping_would_hide(rows, params):
    net = demanding(optimizer="sgd", maxGradNorm=None, epochs=1)
    assert_as_ddp(net.copy().setParams(**params).fit(rows), net.fit(rows))


@pytest.mark.heavy
def test_a_sharded_checkpoint_resumes_on_another_worker_count_and_strategy(rows, ddp, tmp_path):
    def fit(dies_in, **params):
        diary = Diary(tmp_path, at=dies_in)
        (tmp_path / "victim").unlink(missing_ok=True)
        net = demanding(checkpointPath=tmp_path, maxRestarts=0, forceResume=True, **params)
        return net.setCallbacks([kit.after_epoch(diary)]).fit(rows)

    with pytest.raises(RuntimeError, match="Gave up"):
        fit(2, strategy="fsdp")
    assert len(list(tmp_path.glob("epoch-1-*-of-2.checkpoint"))) == 2
    with pytest.raises(RuntimeError, match="Gave up"):
        fit(3, strategy="fsdp", cpuOffload=True, numWorkers=1)
    with pytest.raises(RuntimeError, match="Gave up"):
        fit(4, strategy="pipeline")
    assert_as_ddp(fit(None, strategy="zero1"), ddp)
    assert Diary(tmp_path).read() == [1, 2, 3, 4]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "params",
    [*({"strategy": each} for each in ("zero1", "fsdp", "pipeline")), {"tensorParallel": SPLIT}],
    ids=str,
)
def test_the_best_epochs_weights_outlast_a_restart(rows, tmp_path, params):
    # No epoch improves on the first, so its weights come back after the third.
    net = demanding(metrics=[kit.constant_metric()], earlyStoppingMetric="constant", **params)
    net.setParams(earlyStoppingPatience=2, callbacks=[kit.after_epoch(Diary(tmp_path, at=3))])
    model = net.setGreaterIsBetter(False).fit(rows)
    first = demanding(callbacks=[kit.after_epoch(lambda **_: True)]).fit(rows)
    assert (len(model.history), (tmp_path / "victim").exists()) == (3, True)
    assert_same_weights(kit.weights(model.getModel()), kit.weights(first.getModel()), 1e-4)


@pytest.mark.parametrize(
    ("kind", "error"),
    [pytest.param("fp16", 1e-3, marks=pytest.mark.slow), ("bf16", 1e-2), ("powersgd", 0.2)],
)
def test_compressed_gradients_are_close_and_restart_exactly(tmp_path, kind, error):
    x, y = blobs()
    rows = table(features=x, label=y)
    net = TorchEstimator(model=kit.mlp(4, 32, 32, 3), loss="cross_entropy", optimizer="sgd")
    net.setParams(learningRate=0.1, batchSize=10, epochs=4, numWorkers=2, maxGradNorm=1, verbose=0)
    exact, compressed = net.fit(rows), net.setGradientCompression(kind).fit(rows)
    pairs = zip(kit.weights(exact.getModel()), kit.weights(compressed.getModel()), strict=True)
    assert 1e-6 < max(np.abs(left - right).max() for left, right in pairs) < error
    assert compressed.history[-1]["loss"] == pytest.approx(exact.history[-1]["loss"], rel=0.1)
    if kind == "powersgd":
        net.setCallbacks([kit.after_epoch(Diary(tmp_path, at=4))])
        assert_same_fit(kit, net.fit(rows), compressed)


def test_recomputing_keeps_less_and_counts_a_batch_once():
    def step(network):
        saved = []
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            loss = network(torch.randn(500, 8)).square().sum()
        loss.backward()
        gradients = [each.grad.numpy() for each in network.parameters()]
        return sum(each.numel() for each in saved), kit.weights(network) + gradients

    plain, recomputed = (kit.mlp(*[8] * 10, batch_norm=True, dropout=0.5) for _ in range(2))
    activation_checkpointing.recompute(recomputed)
    (much, expected), (little, found) = step(plain), step(recomputed)
    assert little < much / 4
    assert_same_weights(found, expected, 0)


def test_pieces_of_any_cut_fill_any_other():
    whole = torch.arange(35.0).view(5, 7)
    target = {"offset": [0, 4], "values": torch.zeros(5, 3)}
    for start, stop in ((0, 2), (2, 2), (2, 5)):
        state.fill(target, {"offset": [start, 0], "values": whole[start:stop]})
    assert torch.equal(target["values"], whole[:, 4:])


def test_a_frozen_normalization_stays_as_it_is(rows):
    network = kit.mlp(4, 8, 3, batch_norm=True)
    network[:2].requires_grad_(False)
    net = TorchEstimator(model=network, loss="cross_entropy", numWorkers=2, verbose=0, device="cpu")
    assert_same_weights(kit.weights(net.fit(rows).getModel()[:2]), kit.weights(network[:2]), 0)


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"cpuOffload": True}, "needs strategy='fsdp'"),
        ({"tensorParallelSize": 2}, "tensorParallel is not"),
        ({"tensorParallel": SPLIT, "tensorParallelSize": 3}, "does not divide numWorkers, 2"),
        ({"tensorParallel": SPLIT, "strategy": "zero1"}, "cannot be combined with strategy"),
        ({"tensorParallel": SPLIT, "strategy": "pipeline"}, "with strategy 'pipeline'"),
        ({"strategy": "pipeline", "activationCheckpointing": True}, "with strategy 'pipeline'"),
        ({"strategy": "pipeline", "gradientCompression": "bf16"}, "with strategy 'pipeline'"),
        ({"strategy": "pipeline", "precision": "fp16"}, "with strategy 'pipeline'"),
        ({"strategy": "pipeline", "cpuOffload": True}, "needs strategy='fsdp'"),
        ({"tensorParallel": {"lsat": "colwise"}}, "Did you mean 'last'"),
        ({"tensorParallel": {"last": "colwise"}}, r"\[3, 6\], which 2 parts do not divide"),
        ({"tensorParallel": {"blocks.0": "colwise"}}, "is a Sequential"),
        ({"tensorParallel": {"last": "columns"}}, "'colwise'"),
        ({"strategy": "fsdp", "gradientCompression": "bf16"}, "gradientCompression cannot"),
        ({"strategy": "fsdp", "precision": "fp16"}, "Use 'bf16'"),
        ({"strategy": "fsdp", "optimizer": "adafactor", "lrScheduler": None}, "Use 'zero1'"),
        ({"strategy": "zero1", "compile": "inductor"}, "compile 'inductor' cannot"),
        ({"precision": "int8"}, "only for scoring"),
    ],
)
def test_what_cannot_work_is_refused_before_staging(rows, stagings, params, words):
    with pytest.raises(ConfigError, match=words):
        demanding(inputShapes=[[4]], **params).fit(rows)
    assert not stagings


@pytest.mark.gpu(real=True)
@pytest.mark.parametrize(
    "params",
    [
        {"strategy": "fsdp"},
        {"strategy": "fsdp", "cpuOffload": True},
        {"strategy": "fsdp", "tensorParallel": SPLIT},
        {"strategy": "pipeline"},
        {"tensorParallel": SPLIT},
    ],
    ids=str,
)
def test_a_split_network_on_all_gpus_gives_ddps_weights(rows, ddp, params):
    workers = min(torch.cuda.device_count(), 2)
    assert_as_ddp(demanding(device="cuda", numWorkers=workers, **params).fit(rows), ddp)
