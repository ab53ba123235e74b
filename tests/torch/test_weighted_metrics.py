"""Metrics under `weightCol`, against scikit-learn's."""

from functools import partial

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics
from torch import nn

from spark_dl_ml import ConfigError, TorchEstimator
from tests.dataframes import blobs, softmax
from tests.kits.torch_kit import mlp, predict
from tests.tables import table

X, Y = blobs(61)
X = X.round()  # Some rows get the same score.
RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.random(61) * 5 * (RANDOM.random(61) > 0.1)
CLASSIFYING = ["accuracy", "precision", "recall", "f1", "auc", "pr_auc"]


def measured(network, label, names, **params):
    usual = {"weightCol": "w", "learningRate": 0, "epochs": 1, "batchSize": 20, "verbose": 0}
    net = TorchEstimator(model=network, metrics=names, **usual | params)
    return net.fit(table(features=X, label=label, w=WEIGHT)).history[0]


def by_scikit_learn(truth, chosen, scores, average):
    def score(function, *arguments, **keywords):
        return function(truth, *arguments, sample_weight=WEIGHT, **keywords)

    counting = partial(score, average=average, zero_division=0)
    return {
        "precision": counting(metrics.precision_score, chosen),
        "recall": counting(metrics.recall_score, chosen),
        "f1": counting(metrics.f1_score, chosen),
        "auc": score(metrics.roc_auc_score, scores),
        "pr_auc": score(metrics.average_precision_score, scores),
    }


def assert_has(record, expected):
    assert {name: record[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("params", [{"numWorkers": 2}, {"classWeight": {0: 7.0, 2: 0.1}}], ids=str)
def test_classes(params):
    scores, one_hot = softmax(predict(mlp(4, 3), X)), np.eye(3)
    expected = by_scikit_learn(one_hot[Y.astype(int)], one_hot[scores.argmax(1)], scores, "macro")
    expected["accuracy"] = np.average(scores.argmax(1) == Y, weights=WEIGHT)
    assert_has(measured(mlp(4, 3), Y, CLASSIFYING, loss="cross_entropy", **params), expected)


@pytest.mark.parametrize(("outputs", "average"), [(1, "binary"), (3, "macro")])
def test_independent_outputs(outputs, average):
    truth = (RANDOM.random((61, outputs)) > 0.5).astype(float).squeeze()
    scores = predict(mlp(4, outputs), X).squeeze()
    expected = by_scikit_learn(truth, scores > 0, scores, average)
    expected["accuracy"] = np.average((scores > 0) == truth, 0, WEIGHT).mean()
    assert_has(measured(mlp(4, outputs), truth, CLASSIFYING, loss="bce_with_logits"), expected)


@pytest.mark.parametrize("outputs", [1, 2])
def test_regression(outputs):
    truth, found = X[:, :outputs].astype(float), predict(mlp(4, outputs), X)
    expected = {
        "mae": metrics.mean_absolute_error(truth, found, sample_weight=WEIGHT),
        "mse": metrics.mean_squared_error(truth, found, sample_weight=WEIGHT),
        "r2": metrics.r2_score(truth, found, sample_weight=WEIGHT),
    }
    expected["rmse"] = expected["mse"] ** 0.5
    assert_has(measured(mlp(4, outputs), truth, list(expected), loss="mse"), expected)


def test_r2_is_exact_for_a_label_with_a_huge_offset():
    network, truth = mlp(4, 1).double(), 1e9 + Y.astype(float)
    network[0].bias.data += 1e9
    found = network(torch.tensor(X).double()).detach()
    record = measured(network, truth, ["r2"], loss="mse", weightCol=None)
    assert_has(record, {"r2": metrics.r2_score(truth, found)})


def test_each_position_that_is_not_ignored_has_its_rows_weight():
    network, truth = nn.Sequential(mlp(4, 6), nn.Unflatten(1, (3, 2))), np.c_[Y, Y].astype(int)
    truth[::3, 1] = -100
    right, weights = predict(network, X).argmax(1) == truth, WEIGHT[:, None] * (truth >= 0)
    record = measured(network, truth, ["accuracy"], loss="cross_entropy")
    assert_has(record, {"accuracy": np.average(right, weights=weights)})


def test_class_weights_alone_leave_metrics_unweighted():
    params = {"loss": "cross_entropy", "weightCol": None, "classWeight": {0: 7.0}}
    expected = {"accuracy": (predict(mlp(4, 3), X).argmax(1) == Y).mean()}
    assert_has(measured(mlp(4, 3), Y, ["accuracy"], **params), expected)


def test_an_object_gets_the_weights_or_is_refused():
    class Bias(torchmetrics.MeanMetric):
        def update(self, output, label, sample_weight):
            super().update(output - label, sample_weight)

    expected = {"bias": np.average(predict(mlp(4, 1), X)[:, 0] - Y, weights=WEIGHT)}
    assert_has(measured(mlp(4, 1), Y, [Bias()], loss="mse"), expected)
    with pytest.raises(ConfigError, match="MeanAbsoluteError cannot weigh rows.*sample_weight"):
        measured(mlp(4, 1), Y, [torchmetrics.MeanAbsoluteError()], loss="mse")
