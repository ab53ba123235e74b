"""Torch networks that are captured, keep state, or bring code that a fit does not call."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics.classification import MulticlassF1Score

from spark_dl_ml import ConfigError, DataError, TorchEstimator, TorchModel
from spark_dl_ml.models import NeuralCF, TabularNet
from tests.dataframes import assert_same_weights, blobs, values
from tests.kits.torch_kit import linear_then, mlp, predict, train_plainly, weights
from tests.tables import table

X, Y = blobs()
EXAMPLE = (torch.ones(4, 4),)
ANY_ROWS = ({0: torch.export.Dim("rows")},)


def estimator(model, **params):
    usual = {"loss": "cross_entropy", "optimizer": "sgd", "learningRate": 0.1, "shuffle": False}
    return TorchEstimator(
        model=model, **usual | {"epochs": 2, "batchSize": 20, "verbose": 0} | params
    )


CAPTURES = {
    "script": torch.jit.script,
    "trace": lambda network: torch.jit.trace(network, EXAMPLE),
    "scripted layer": lambda network: nn.Sequential(torch.jit.script(network[0]), *network[1:]),
    "export": lambda network: torch.export.export(network, EXAMPLE, dynamic_shapes=ANY_ROWS),
    "exported layer": lambda network: nn.Sequential(CAPTURES["export"](network).module()),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")


@pytest.mark.heavy
@pytest.mark.parametrize("capture", CAPTURES)
def test_a_captured_network_trains_and_scores_as_the_plain_one(rows, capture):
    model = estimator(CAPTURES[capture](mlp(4, 8, 3)), numWorkers=2).fit(rows)
    expected = train_plainly(mlp(4, 8, 3), X, Y, rate=0.1, epochs=2, batch=20)
    assert_same_weights(weights(model.getModel()), expected)
    plain = mlp(4, 8, 3, last="softmax")
    scored = TorchModel(model=CAPTURES[capture](plain), task="classification").transform(rows)
    np.testing.assert_allclose(values(scored, "probability"), predict(plain, X), atol=1e-6)


@pytest.mark.any_spark
def test_captured_networks_are_saved_and_loaded(df, tmp_path):
    plain = mlp(4, 8, 3)
    for name, captured in [
        ("script", torch.jit.script(plain)),
        ("fixed", torch.export.export(plain, EXAMPLE)),
    ]:
        TorchModel(model=captured).save(tmp_path / name)
        assert b"spark_dl_ml" not in (tmp_path / name / "code.pkl").read_bytes()
        scored = TorchModel.load(tmp_path / name).transform(df.limit(7))
        np.testing.assert_allclose(values(scored, "prediction"), predict(plain, X[:7]), atol=1e-6)


class Remembering(nn.Module):
    def __init__(self, reuses):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.reuses, self.hidden = nn.LSTM(4, 3, batch_first=True), reuses, None

    def forward(self, x):
        earlier = self.hidden and self.reuses and tuple(each.detach() for each in self.hidden)
        output, self.hidden = self.lstm(x[:, None], earlier or None)
        return output[:, 0]


@pytest.mark.parametrize("reuses", [False, True])
def test_a_hidden_state_is_copied_and_no_trial_batch_changes_it(rows, reuses):
    network, twin = Remembering(reuses), Remembering(reuses)
    network(torch.ones(20, 4))
    with torch.no_grad():
        twin(torch.ones(20, 4))
    expected = train_plainly(twin, X, Y, rate=0.1, epochs=2, batch=20)
    assert_same_weights(weights(estimator(network).fit(rows).getModel()), expected)


def test_a_named_tuple_in_training_alone_trains_its_first_entry(rows):
    class Inception(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.aux = mlp(4, 3), mlp(4, 3)

        def forward(self, x):
            both = namedtuple("Both", "logits aux_logits")(self.main(x), self.aux(x))
            return both if self.training else both.logits

    with pytest.warns(
        UserWarning, match="'aux_logits' reaches no loss and no column, so aux.0.weight"
    ):
        model = estimator(Inception()).fit(rows)
    expected = train_plainly(mlp(4, 3), X, Y, rate=0.1, epochs=2, batch=20)
    assert_same_weights(weights(model.getModel().main), expected)


@pytest.mark.parametrize("ending", [lambda _, x: x, lambda ops, x: ops.softmax(x, 1)])
def test_nll_takes_only_log_probabilities(rows, ending):
    with pytest.raises(ConfigError, match="takes log-probabilities.*'cross_entropy'"):
        estimator(linear_then(4, 3, ending), loss="nll").fit(rows)


def test_nll_takes_no_soft_labels():
    network = linear_then(4, 3, lambda ops, x: ops.log(ops.softmax(x, 1) + 1e-8))
    with pytest.raises(DataError, match="holds 0.25, but loss 'nll' takes one class"):
        estimator(network, loss="nll").fit(
            table(features=X, label=np.tile([0.25, 0.25, 0.5], (60, 1)))
        )


def test_a_network_without_forward_is_told_so(rows):
    with pytest.raises(ConfigError, match='^Module .ModuleList. is missing the required "forward"'):
        estimator(nn.ModuleList([nn.Linear(4, 3)])).fit(rows)


@pytest.mark.slow
def test_a_lightning_module_is_warned_of(rows):
    class Lit(pytest.importorskip("lightning").LightningModule):
        forward = training_step = configure_optimizers = None

        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 3)

    Lit.forward = Lit.training_step = Lit.configure_optimizers = lambda self, x: self.layer(x)
    with pytest.warns(
        UserWarning, match="Lit defines configure_optimizers, training_step, which fit"
    ):
        estimator(Lit()).fit(rows)


def test_methods_for_another_loop_are_warned_of(rows):
    network = type("Own", (nn.Linear,), {"training_step": print, "predict_step": print})(4, 3)
    with pytest.warns(UserWarning, match="Own defines predict_step, training_step, which fit"):
        estimator(network).fit(rows)
    with pytest.warns(UserWarning, match="Own defines predict_step, which transform"):
        TorchModel(model=network)


def test_what_a_loss_cannot_train_is_refused(rows):
    network = mlp(4, 1)
    for model, loss, words in [
        (network, lambda o, y: (o - y).abs() + network[0].weight.norm(), "depends on 1 parameter"),
        (network, lambda o, y: (o.detach() - y).abs(), "no gradient for any weight"),
        (linear_then(4, 1, lambda _, x: (x, x.sum())), "l1", "output '1' reaches no loss. A"),
    ]:
        with pytest.raises(ConfigError, match=words):
            estimator(model, loss=loss).fit(rows)


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({}, "learningRate"),
        ({"learningRate": None, "optimizerParams": {"momentum": 0.1}}, "'momentum'"),
    ],
)
def test_a_setting_that_every_group_overrides_is_refused(rows, params, words):
    network = mlp(4, 8, 3)
    groups = [{"params": network[i].parameters(), "lr": 0.2, "momentum": 0.5} for i in (0, 2)]
    with pytest.raises(ConfigError, match=f"{words}.* would do nothing, since each of"):
        estimator(network, optimizer=torch.optim.SGD(groups), **params).fit(rows)


@pytest.mark.parametrize("metric", ["f1", MulticlassF1Score(20_000)], ids=["name", "object"])
def test_f1_counts_for_each_class_and_not_for_each_pair(metric, monkeypatch):
    from sklearn.metrics import f1_score

    def bincount(values, minlength, count=torch.bincount):
        assert minlength <= 20_000
        return count(values, minlength=minlength)

    monkeypatch.setattr(torch, "bincount", bincount)
    network = mlp(4, 20_000)
    labels = np.where(Y > 0, predict(network, X).argmax(1), 7)
    net = estimator(network, metrics=[metric], learningRate=0, epochs=1)
    (record,) = net.fit(table(features=X, label=labels)).history
    expected = f1_score(labels, predict(network, X).argmax(1), average="macro")
    assert record["f1" if isinstance(metric, str) else "multiclass_f1_score"] == pytest.approx(
        expected
    )


def test_an_id_that_training_never_saw_has_an_embedding_of_zeros():
    rows = table(id=np.resize([0, 1, 3], 60), label=Y)
    net = estimator(TabularNet, modelParams={"categorical": ["id"]}, featuresCol="id")
    (layer,) = net.setOptimizer("adamw").fit(rows).getModel().embeddings
    assert layer.weight.any(1).tolist() == [True, True, False, True, False]


def test_sparse_ids_are_warned_of():
    rows = table(user=[0, 1, 200_000], item=[0, 1, 2], label=[0.5, 1.0, 2.0])
    net = estimator(NeuralCF, modelParams={"embeddingSize": 1}, loss="mse")
    with pytest.warns(UserWarning, match="Feature 0 has ids up to 200,000.*StringIndexer"):
        net.setFeaturesCols(["user", "item"]).fit(rows)
