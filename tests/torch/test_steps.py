"""A step on two workers is the step that plain torch takes in one process."""

import copy

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from spark_dl_ml import Callback, ConfigError, HalvingSearch, TorchEstimator
from spark_dl_ml._torch.training.group import Group
from tests.dataframes import assert_same_weights, blobs, frame, softmax, values
from tests.kits.torch_kit import mlp, predict, two_heads, weights
from tests.tables import table

X, Y = blobs(31)


def fit(rows, network, loss, **params):
    usual = {"numWorkers": 2, "epochs": 3, "optimizer": "sgd", "learningRate": 0.1}
    return TorchEstimator(model=network, loss=loss, verbose=0, device="cpu", **usual | params).fit(
        rows
    )


def plain(network, loss, x, y, make=None, batch=None, clip=None):
    network = copy.deepcopy(network)
    optimizer = make(network) if make else torch.optim.SGD(network.parameters(), lr=0.1)
    for _ in range(3):
        for rows in torch.arange(len(x)).split(batch or len(x)):
            optimizer.zero_grad()
            loss(network(torch.as_tensor(x)[rows]), torch.as_tensor(y)[rows]).backward()
            if clip:
                nn.utils.clip_grad_norm_(network.parameters(), clip)
            optimizer.step()
    return weights(network)


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(weight=torch.tensor([0.2, 1, 5]), label_smoothing=0.1),
        nn.CrossEntropyLoss(ignore_index=1),
        nn.NLLLoss(reduction="sum", weight=torch.tensor([0.01, 0.02, 0.03])),
        nn.MultiMarginLoss(),
        lambda output, label: F.cross_entropy(output, label) * 2,
    ],
    ids=["class_weights", "ignore_index", "sum", "other_stock_loss", "function"],
)
def test_classification_losses(loss):
    network = nn.Sequential(mlp(4, 3), *[nn.LogSoftmax(1)] * isinstance(loss, nn.NLLLoss))
    model = fit(table(features=X, label=Y), network, loss, accumulationSteps=2)
    assert_same_weights(weights(model.getModel()), plain(network, loss, X, Y.astype(np.int64)))


@pytest.mark.parametrize(
    ("loss", "function"),
    [
        ("l1", F.l1_loss),
        ("huber", F.huber_loss),
        (F.mse_loss, F.mse_loss),
        (lambda output, label: (output - label) ** 2, F.mse_loss),
    ],
)
def test_regression_losses(loss, function):
    model = fit(table(features=X, label=Y), mlp(4, 1), loss, numWorkers=1)
    expected = plain(mlp(4, 1), function, X, np.float32(Y[:, None]))
    assert_same_weights(weights(model.getModel()), expected)


def test_two_labels_each_have_their_own_denominator():
    label = np.where(np.arange(31) < 9, -100, Y)
    rows = table(features=X, kind=label, size=X[:, 0])
    params = {"labelCols": ["kind", "size"], "lossWeights": [2, 0.5]}
    model = fit(rows, two_heads(), ["cross_entropy", "mse"], **params)

    def loss(outputs, y):
        entropy = F.cross_entropy(outputs[0], y[:, 0].long())
        return 2 * entropy + 0.5 * F.mse_loss(outputs[1][:, 0], y[:, 1])

    expected = plain(two_heads(), loss, X, np.float32(np.c_[label, X[:, 0]]))
    assert_same_weights(weights(model.getModel()), expected)


def test_a_label_for_each_position():
    network = nn.Sequential(mlp(4, 6), nn.Unflatten(1, (3, 2)))
    labels = np.c_[Y, np.where(Y == 0, -100, 2 - Y)].astype(np.int64)
    model = fit(table(features=X, label=labels), network, "cross_entropy", metrics=["accuracy"])
    assert model.getTask() == "raw"
    assert_same_weights(weights(model.getModel()), plain(network, F.cross_entropy, X, labels))


def test_log_probabilities_are_not_softmaxed_again():
    rows = table(features=X, label=Y)
    model = fit(rows, nn.Sequential(mlp(4, 3), nn.LogSoftmax(1)), "nll", numWorkers=1)
    expected = np.exp(predict(model.getModel(), X))
    np.testing.assert_allclose(values(model.transform(rows), "probability"), expected, atol=1e-6)


def test_a_batch_mean_is_refused_beside_weights():
    with pytest.raises(ConfigError, match="weightCol needs a loss for each row"):
        fit(table(features=X, label=Y), mlp(4, 1), lambda o, y: (o - y).mean(), weightCol="label")


class Awkward(nn.Module):
    """Frozen, tied and never used parameters, and a branch that few rows take."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.first, self.second, self.rare, self.never = (nn.Linear(4, 4) for _ in range(4))
        self.second.weight = self.first.weight

    def forward(self, x):
        output = self.second(self.first(self.frozen(x)).tanh())
        rare = x[:, 0] > 3.5
        return output + self.rare(x) * rare[:, None] if rare.any() else output


def test_frozen_tied_and_unused_parameters():
    assert 0 < (X[:, 0] > 3.5).sum() < 5
    params = {"optimizer": "adamw", "optimizerParams": {"weight_decay": 0.5}, "learningRate": 0.01}
    rows = table(features=X, label=Y)
    trained = fit(rows, Awkward(), "cross_entropy", batchSize=4, shuffle=False, **params).getModel()

    def adamw(network):
        return torch.optim.AdamW(network.parameters(), lr=0.01, weight_decay=0.5)

    expected = plain(Awkward(), F.cross_entropy, X, Y.astype(np.int64), adamw, batch=4)
    assert_same_weights(weights(trained), expected)
    assert trained.second.weight is trained.first.weight
    assert not trained.frozen.weight.requires_grad


@pytest.mark.parametrize(
    ("optimizer", "clip"), [("SparseAdam", None), ("SGD", 0.1), ("Adam", None)]
)
def test_sparse_embeddings(optimizer, clip):
    def embedding(sparse):
        torch.manual_seed(0)
        return nn.Embedding(20, 3, sparse=sparse)

    ids = np.arange(31) % 13
    params = {"batchSize": 6, "shuffle": False, "inputShapes": [[]], "maxGradNorm": clip}
    rows = table(features=ids, label=Y)
    model = fit(rows, embedding(True), "cross_entropy", optimizer=optimizer, **params)

    def make(network):
        return getattr(torch.optim, optimizer)(network.parameters(), lr=0.1)

    reference = embedding(optimizer == "SparseAdam")
    expected = plain(reference, F.cross_entropy, ids, Y.astype(np.int64), make, 6, clip)
    assert_same_weights(weights(model.getModel()), expected)


def test_an_optimizer_instance_keeps_its_groups_through_saving(spark, tmp_path):
    def make(network):
        groups = [{"params": network[0].parameters(), "lr": 0.5}, {"params": [network[2].bias]}]
        return torch.optim.SGD(groups, lr=0.05, momentum=0.9)

    network = mlp(4, 5, 3)
    optimizer = make(network)
    net = TorchEstimator(
        model=network, loss=nn.CrossEntropyLoss, optimizer=optimizer, epochs=3, verbose=0
    )
    net.save(tmp_path / "net")
    expected = plain(network, F.cross_entropy, X, Y.astype(np.int64), make)
    for each in (net, TorchEstimator.load(tmp_path / "net")):
        assert_same_weights(
            weights(each.fit(frame(spark, features=X, label=Y)).getModel()), expected
        )
    assert not optimizer.state


def test_a_scheduler_function_is_stepped_after_each_step():
    params = {"lrScheduler": torch.optim.lr_scheduler.StepLR, "batchSize": 16, "shuffle": False}
    rows = table(features=X, label=Y)
    model = fit(
        rows, mlp(4, 3), "cross_entropy", lrSchedulerParams={"step_size": 1, "gamma": 0}, **params
    )
    one_step = fit(
        table(features=X[:16], label=Y[:16]), mlp(4, 3), "cross_entropy", epochs=1, numWorkers=1
    )
    assert_same_weights(weights(model.getModel()), weights(one_step.getModel()))


def test_metrics_with_every_kind_of_state_match_scikit_learn():
    x, y = blobs(41, classes=2)
    rows = table(features=x, label=y, held=np.arange(41) == 0)
    names = ["auc", "precision", "recall", torchmetrics.classification.BinaryAveragePrecision()]
    params = {"learningRate": 0, "epochs": 1, "batchSize": 9, "validationIndicatorCol": "held"}
    (record,) = fit(rows, mlp(4, 2, seed=3), "cross_entropy", metrics=names, **params).history
    p, y = softmax(predict(mlp(4, 2, seed=3), x))[1:, 1], y[1:]
    assert record["auc"] == pytest.approx(metrics.roc_auc_score(y, p))
    assert record["precision"] == pytest.approx(metrics.precision_score(y, p > 0.5))
    assert record["recall"] == pytest.approx(metrics.recall_score(y, p > 0.5))
    assert record["binary_average_precision"] == pytest.approx(
        metrics.average_precision_score(y, p)
    )

    names = ["rmse", "r2", "mse", torchmetrics.PearsonCorrCoef()]
    (record,) = fit(
        table(features=x[1:], label=y), mlp(4, 1), "mse", metrics=names, learningRate=0, epochs=1
    ).history
    output = predict(mlp(4, 1), x)[1:, 0]
    assert record["rmse"] ** 2 == pytest.approx(record["mse"]) == pytest.approx(record["loss"])
    assert record["r2"] == pytest.approx(metrics.r2_score(y, output), rel=1e-4)
    assert record["pearson_corr_coef"] == pytest.approx(np.corrcoef(y, output)[0, 1], rel=1e-4)


class Wide(nn.Module):
    """Large enough for several buckets. Its middle layer is used only for some batches."""

    def __init__(self, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 2600), nn.Linear(2600, 3)
        self.sometimes, self.shared = nn.Linear(2600, 2600), nn.Linear(2600, 2600)
        self.reentrant = reentrant

    def forward(self, x):
        hidden, far = self.first(x).tanh(), x[:, 0] > 4
        if far.any():
            hidden = torch.where(far[:, None], self.sometimes(hidden), hidden)
        for _ in range(2):
            hidden = checkpoint(self.shared, hidden, use_reentrant=self.reentrant).tanh()
        return self.last(hidden)


class CountEarlySums(Callback):
    """Notes in `history` how many sums the epoch started, and how many within a backward pass."""

    def onTrainBegin(self, state):
        self.early, self.plain = [], Group.start_sum

        def start_sum(group, tensor):
            self.early.append(torch._C._current_graph_task_id() != -1)
            return self.plain(group, tensor)

        Group.start_sum = start_sum

    def onTrainEnd(self, state):
        Group.start_sum = self.plain
        state.history[-1].update(sums=len(self.early), early=sum(self.early))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("make", "buckets", "overlaps"),
    [(lambda: mlp(4, 8, 3), 1, False), (Wide, 3, True), (lambda: Wide(True), 3, False)],
    ids=["small", "large", "reentrant"],
)
def test_large_gradients_are_summed_during_the_last_backward_pass(make, buckets, overlaps):
    rows, network = table(features=X, label=Y), make()
    params = {"batchSize": 15, "shuffle": False, "accumulationSteps": 2}
    model = fit(rows, network, "cross_entropy", callbacks=[CountEarlySums()], **params)
    expected = plain(network, F.cross_entropy, X, Y.astype(np.int64), batch=15)
    assert_same_weights(weights(model.getModel()), expected)
    assert model.history[-1]["sums"] == 3 * 3 * buckets
    assert bool(model.history[-1]["early"]) == overlaps


class WarmUp:
    def __init__(self, optimizer):
        self.group, self.steps = optimizer.param_groups[0], 0

    def step(self):
        self.steps += 1
        self.group["lr"] = 0.01 * self.steps


@pytest.mark.heavy
def test_a_scheduler_without_a_state_dict_goes_on_after_a_pause(spark):
    df = frame(spark, features=X, label=Y)
    net = TorchEstimator(model=mlp(4, 3), loss="cross_entropy", epochs=3, batchSize=8, verbose=0)
    net.setParams(lrScheduler=WarmUp, validationFraction=0.2)
    found = HalvingSearch(estimator=net, estimatorParamMaps=[{}, {}]).fit(df)
    assert_same_weights(weights(found.bestModel.getModel()), weights(net.fit(df).getModel()), 0)
