"""`trainStep` and `loss="model"` on several workers, against the same step in plain torch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from spark_dl_ml import (
    Callback,
    ConfigError,
    DataError,
    TorchEstimator,
    TorchModel,
    TrainingError,
    gather,
)
from tests.dataframes import assert_same_weights, blobs, frame, softmax, values
from tests.faults import Diary, assert_same_fit
from tests.kits import torch_kit as kit
from tests.tables import table

X, Y = blobs(41)
W = np.linspace(0, 2, 41)
ROWS = table(features=X, label=Y, w=W)
UNLABELLED = table(features=X)
# The last step has one row, so one of two ranks has none.
SGD = {"optimizer": "sgd", "learningRate": 0.1, "epochs": 2, "batchSize": 10, "shuffle": False}
SGD |= {"numWorkers": 2, "verbose": 0, "device": "cpu"}
TENSORS = torch.tensor(X), torch.tensor(Y).long(), torch.tensor(W).float()


def plainly(network, step, *columns, batch=10, epochs=2):
    network = copy.deepcopy(network)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for rows in torch.arange(len(columns[0])).split(batch) * epochs:
        optimizer.zero_grad()
        step(network, *(each[rows] for each in columns)).backward()
        optimizer.step()
    return network


def assert_same_network(model, network, tolerance=1e-5):
    assert_same_weights(kit.weights(model.getModel()), kit.weights(network), tolerance)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = kit.mlp(4, 8, 2), kit.mlp(2, 8, 4)

    def forward(self, x):
        return self.decoder(self.encoder(x))


def reconstruct(model, x):
    return functional.mse_loss(model(x), x)


@pytest.mark.heavy
def test_an_autoencoder_validates_and_its_codes_go_into_kmeans(spark, tmp_path):
    from pyspark.ml import Pipeline
    from pyspark.ml.clustering import KMeans

    held, network = np.arange(41) >= 31, Autoencoder()
    rows = frame(spark, features=X, held=held)
    net = TorchEstimator(model=network, trainStep=reconstruct, validationIndicatorCol="held", **SGD)
    net.fit(rows).setParams(outputLayer="encoder", predictionCol="code").save(tmp_path / "model")
    model = TorchModel.load(tmp_path / "model")
    clustered = Pipeline(stages=[model, KMeans(k=3, featuresCol="code")]).fit(rows).transform(rows)

    plain = plainly(network, reconstruct, TENSORS[0][:31])
    assert_same_network(model, plain)
    assert model.history[-1]["val_loss"] == pytest.approx(
        reconstruct(plain, TENSORS[0][31:]).item()
    )
    np.testing.assert_allclose(values(clustered, "code"), kit.predict(plain.encoder, X), atol=1e-5)
    assert set(values(clustered, "prediction")) == {0, 1, 2}


def by_row(model, x, y):
    return functional.cross_entropy(model(x), y, reduction="none")


def weighted_mean(model, x, y, w):
    return (by_row(model, x, y) * w).sum() / w.sum()


def weighted_sum(model, x, y, w):
    return (by_row(model, x, y) * w).mean()


def by_class(model, x, y):
    return functional.cross_entropy(model(x), y, torch.tensor([1.0, 5.0, 0.2]))


def counted(model, batch):
    """Only the rows of class 1 count, and some micro-batches have none."""
    x, y = batch
    count = (y == 1).sum()
    return {"loss": (by_row(model, x, y) * (y == 1)).sum() / count, "count": count}


@pytest.mark.parametrize(
    ("step", "plain", "params"),
    [
        (lambda m, b: by_row(m, *b).mean(), lambda m, x, y, _: by_row(m, x, y).mean(), {}),
        (lambda m, b: by_row(m, *b), lambda m, x, y, _: by_row(m, x, y).mean(), {}),
        (counted, lambda m, x, y, _: counted(m, (x, y))["loss"], {"accumulationSteps": 3}),
        (counted, lambda m, x, y, _: counted(m, (x, y))["loss"], {"strategy": "zero1"}),
        (lambda m, b: by_row(m, *b[:2]), weighted_mean, {"weightCol": "w"}),
        (lambda m, b: by_row(m, *b[:2]) * b[2], weighted_mean, {"weightCol": "w"}),
        (
            lambda m, b: weighted_mean(m, *b),
            weighted_mean,
            {"weightCol": "w", "accumulationSteps": 5},
        ),
        (lambda m, b: weighted_sum(m, *b), weighted_sum, {"weightCol": "w"}),
        (lambda m, b: by_row(m, *b[:2]), weighted_mean, {"weightCol": "w", "strategy": "fsdp"}),
        (
            lambda m, b: by_row(m, *b[:2]) * b[2] / b[2].mean(),
            weighted_mean,
            {"weightCol": "w", "accumulationSteps": 5},
        ),
        (
            lambda m, b: by_row(m, *b[:2]).squeeze(),
            weighted_mean,
            {"weightCol": "w", "accumulationSteps": 5},
        ),
        (lambda m, b: by_class(m, *b), lambda m, x, y, _: by_class(m, x, y), {}),
    ],
    ids=[
        "mean",
        "rows",
        "count",
        "zero1",
        "weighed_by_us",
        "weighed_once",
        "over_weights",
        "over_rows",
        "fsdp",
        "rows_over_weights",
        "squeezed",
        "cross_entropy",
    ],
)
def test_every_form_of_result_gives_the_gradient_of_the_whole_batch(step, plain, params):
    model = TorchEstimator(model=kit.mlp(4, 8, 3), trainStep=step, **SGD | params).fit(ROWS)
    assert_same_network(model, plainly(kit.mlp(4, 8, 3), plain, *TENSORS))


def with_figures(model, batch):
    x, y = batch
    logits = model(x)
    return {
        "loss": functional.cross_entropy(logits, y),
        "hits": (logits.argmax(1) == y).float().mean(),
        "size": len(x),
    }


def test_figures_and_metrics_cover_all_rows_and_survive_a_restart(conf, tmp_path):
    conf["spark.dlml.checkpointSeconds"], diary = "0", Diary(tmp_path)
    rows = table(features=X, label=Y, held=np.arange(41) % 3 == 0)
    net = TorchEstimator(model=kit.mlp(4, 8, 3, dropout=0.3), trainStep=with_figures, **SGD)
    net.setParams(task="classification", metrics=["accuracy"], validationIndicatorCol="held")
    net.setParams(earlyStoppingPatience=5, earlyStoppingMetric="val_hits", greaterIsBetter=True)
    whole = net.setCallbacks([kit.before_step(diary)]).fit(rows)
    for record in whole.history:
        assert record["hits"] == pytest.approx(record["accuracy"])
        assert record["val_hits"] == pytest.approx(record["val_accuracy"])
    expected = softmax(kit.predict(whole.getModel(), X))
    np.testing.assert_allclose(values(whole.transform(rows), "probability"), expected, atol=1e-5)
    diary.at = 5
    with pytest.warns(UserWarning, match="restarts"):
        assert_same_fit(kit, net.fit(rows), whole)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items = nn.Embedding(7, 3), nn.Embedding(50, 3)
        self.sharpness = nn.Parameter(torch.ones(1))


def in_batch(model, batch):
    users, items = model.users(batch[0][:, 0]), gather(model.items(batch[1][:, 0]))
    return functional.cross_entropy(model.sharpness * users @ items.T, torch.arange(len(users)))


def both_gathered(model, batch):
    users, items = gather(model.users(batch[0][:, 0])), gather(model.items(batch[1][:, 0]))
    return functional.cross_entropy(model.sharpness * users @ items.T, torch.arange(len(users)))


@pytest.mark.parametrize(
    ("step", "workers"), [(in_batch, 2), pytest.param(both_gathered, 3, marks=pytest.mark.slow)]
)
def test_in_batch_negatives_come_from_all_workers_and_a_tower_scores_alone(step, workers):
    user, item = np.arange(42) % 7, np.arange(42)[::-1].copy()
    rows = table(user=np.tile(user, 2), item=np.tile(item, 2), held=np.arange(84) >= 42)
    net = TorchEstimator(model=TwoTowers, trainStep=step, featuresCols=["user", "item"], **SGD)
    model = net.setParams(numWorkers=workers, validationIndicatorCol="held").fit(rows)

    pairs = torch.tensor(user)[:, None], torch.tensor(item)[:, None]
    plain = plainly(TwoTowers(), lambda model, *batch: step(model, batch), *pairs)
    assert_same_network(model, plain)
    losses = [
        len(u) * step(plain, (u, i)).item()
        for u, i in zip(*(p.split(10) for p in pairs), strict=True)
    ]
    assert model.history[-1]["val_loss"] == pytest.approx(sum(losses) / 42, abs=1e-5)
    with pytest.raises(ConfigError, match="predictStep or outputLayer"):
        model.transform(rows)
    items = model.setParams(featuresCols=["item"], outputLayer="items").transform(
        table(item=[3, 1])
    )
    np.testing.assert_allclose(
        values(items, "prediction"), plain.items.weight.detach()[[3, 1]], atol=1e-5
    )


def test_a_loss_of_output_and_label_may_gather_too():
    def spread(output, label):
        return ((output - gather(output).mean(0)) * label).square().mean()

    rows = table(features=X, label=X[:, :3])
    model = TorchEstimator(model=kit.mlp(4, 3), loss=spread, **SGD).fit(rows)
    plain = plainly(kit.mlp(4, 3), lambda m, x: spread(m(x), x[:, :3]), TENSORS[0])
    assert_same_network(model, plain)


def test_rows_that_weigh_nothing_still_get_the_gradients_of_other_workers_rows():
    def step(model, batch):
        codes, weight = model(batch[0]) / 4, batch[1]  # Larger ones make the steps diverge.
        scores, own = codes @ gather(2 * codes + 1).T, torch.arange(len(codes))
        return (
            functional.cross_entropy(scores, own, reduction="none") * weight
        ).sum() / weight.sum()

    weights = (np.arange(40) % 10 == 0) * 1.0
    net = TorchEstimator(model=kit.mlp(4, 3), trainStep=step, weightCol="w", **SGD)
    columns = TENSORS[0][:40], torch.tensor(weights).float()
    plain = plainly(kit.mlp(4, 3), lambda model, *batch: step(model, batch), *columns)
    assert_same_network(net.fit(table(features=X[:40], w=weights)), plain)


def test_a_last_step_that_leaves_nan_is_an_error():
    net = TorchEstimator(model=kit.mlp(4, 3), trainStep=lambda m, x: (0 * m(x)).sqrt().mean())
    with pytest.raises(TrainingError, match="'0.weight' has become NaN"):
        net.setParams(epochs=1, batchSize=41, verbose=0).fit(UNLABELLED)


def test_figures_are_means_over_rows_whatever_those_weigh():
    def step(model, batch):
        return {"loss": by_row(model, *batch[:2]), "label": batch[1].float().mean()}

    model = TorchEstimator(model=kit.mlp(4, 3), trainStep=step, weightCol="w", **SGD).fit(ROWS)
    assert model.history[0]["label"] == pytest.approx(Y.mean())


class Bigrams(nn.Embedding):
    def forward(self, tokens, labels):
        scores, targets = super().forward(tokens)[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return self.compare(scores, targets)


@pytest.mark.parametrize(
    "compare",
    [
        nn.CrossEntropyLoss(ignore_index=0),
        nn.CrossEntropyLoss(torch.tensor([0.05, 1, 1, 1, 2])),
        lambda scores, y: functional.cross_entropy(scores, y.masked_fill(y == 0, -100)) / 2,
    ],
    ids=["ignored", "weighted", "masked"],
)
def test_tokens_are_counted_as_the_models_cross_entropy_counts_them(compare):
    random, network = np.random.default_rng(0), Bigrams(5, 5)
    tokens = random.integers(1, 5, (20, 8)) * (np.arange(8) < random.integers(2, 9, (20, 1)))
    network.compare = compare
    net = TorchEstimator(model=network, loss="model", accumulationSteps=2, **SGD)
    plain = plainly(network, lambda model, x: model(x, x), torch.tensor(tokens))
    assert_same_network(net.fit(table(features=tokens, label=tokens)), plain)


class WithLoss(nn.Linear):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return (
            logits
            if labels is None
            else (functional.cross_entropy(logits, labels, ignore_index=2), logits)
        )


def test_a_network_that_returns_its_loss_has_its_own_ignored_label_counted():
    network, rows = WithLoss(4, 3), table(features=X[:40], label=Y[:40])
    net = TorchEstimator(model=network, loss="model", accumulationSteps=5, **SGD)
    model = net.setParams(task="classification", metrics=["accuracy"]).fit(rows)
    assert 0 < model.history[-1]["accuracy"] < 1
    plain = plainly(network, lambda m, x, y: m(x, y)[0], *(each[:40] for each in TENSORS[:2]))
    assert_same_network(model, plain)


def test_a_step_gets_what_a_data_loader_would_give():
    def expecting(outline):
        def step(model, batch):
            def shape(each):
                return tuple(each.shape[1:])

            found = {k: shape(v) for k, v in batch.items()} if isinstance(batch, dict) else None
            found = found or (
                tuple(map(shape, batch)) if isinstance(batch, tuple) else shape(batch)
            )
            assert found == outline
            return model.weight.sum().expand(
                len(
                    batch
                    if torch.is_tensor(batch)
                    else batch[0]
                    if isinstance(batch, tuple)
                    else batch["x"]
                )
            )

        return step

    rows = table(features=X, label=Y, w=W, a=Y, b=Y)
    for params, outline in [
        ({"labelCol": ""}, (4,)),
        ({"weightCol": "w"}, ((4,), (), ())),
        (
            {"featuresCols": ["a", ["b", "features"]], "labelCols": ["label", "features"]},
            ((1,), (5,), (), (4,)),
        ),
        ({"featuresCols": ["a", "b"]}, ((2,), ())),
        (
            {"preprocess": lambda c: {"x": c["features"]}, "weightCol": "w"},
            {"x": (4,), "label": (), "w": ()},
        ),
    ]:
        TorchEstimator(
            model=nn.Linear(1, 1), trainStep=expecting(outline), epochs=1, verbose=0, **params
        ).fit(rows)


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"trainStep": lambda m, b: None}, "returned None.*must return the mean loss"),
        ({"trainStep": lambda m, b: 0.5}, "returned 0.5"),
        ({"trainStep": lambda m, b: m(b[0]).T}, r"For 5 rows.*float32 \[3, 5\]"),
        ({"trainStep": lambda m, b: {"cost": m(b[0]).sum()}}, "returned {'cost'.*'loss'"),
        (
            {"trainStep": lambda m, b: {"loss": m(b[0]).sum(), "all": b[0]}},
            r"'all': float32 \[5, 4\]",
        ),
        (
            {"trainStep": lambda m, b: {"loss": m(b[0]).sum(), "rows": 1}},
            "'rows', which history has",
        ),
        ({"trainStep": lambda m, b: m(b[0]).sum().detach()}, "no gradient"),
        ({"trainStep": reconstruct}, r"(?s)\(float32 \[5, 4\], float32 \[5\]\).*labelCol to ''"),
        ({"trainStep": lambda m, b: m(b[0]).sum(), "weightCol": "w"}, "weightCol.*do nothing"),
        (
            {"trainStep": lambda m, b: gather(m(b[0])).sum(), "accumulationSteps": 2},
            "gather.*accumulationSteps",
        ),
        ({"trainStep": counted, "loss": "mse"}, "Both loss and trainStep"),
        ({"trainStep": counted, "lossWeights": [2]}, "lossWeights"),
        (
            {"trainStep": lambda m, x: m(x).sum(), "labelCol": "", "metrics": ["mse"]},
            "metrics compare",
        ),
        ({"loss": "model", "labelCol": ""}, r"must return its mean loss.*float32 \[5, 3\]"),
        ({"loss": "mse", "labelCol": ""}, "the loss needs a label"),
        ({"trainStep": counted, "labelCol": "lable"}, "Did you mean 'label'"),
    ],
)
def test_a_wrong_step_is_refused_on_the_driver(no_staging, params, words):
    with pytest.raises((ConfigError, DataError), match=words):
        TorchEstimator(model=kit.mlp(4, 3), inputShapes=[[4]], **params).fit(ROWS)


def test_on_step_end_counts_steps_thaws_a_layer_and_stops_all_ranks():
    class Thaw(Callback):
        def onTrainBegin(self, state):
            state.model[0].requires_grad_(False)

        def onStepEnd(self, state):
            state.model[0].requires_grad_(state.step >= 2)
            if state.step == 7 and state.rank == 1:
                state.stop()

    net = TorchEstimator(model=kit.mlp(4, 8, 3), loss="cross_entropy", callbacks=[Thaw()], **SGD)
    model = net.setEpochs(5).fit(ROWS)
    assert [each["rows"] for each in model.history] == [41, 20]
    plain = kit.mlp(4, 8, 3)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for step, rows in enumerate((torch.arange(41).split(10) * 2)[:7]):
        plain[0].requires_grad_(step >= 2)
        optimizer.zero_grad()
        by_row(plain, TENSORS[0][rows], TENSORS[1][rows]).mean().backward()
        optimizer.step()
    assert_same_network(model, plain)


def test_a_frozen_weight_that_a_step_changes_is_in_the_checkpoint(tmp_path):
    def with_teacher(model, x):
        with torch.no_grad():
            model["teacher"].weight.data.lerp_(model["student"].weight, 0.1 * model.training)
        return functional.mse_loss(model["student"](x), model["teacher"](x))

    parts = {
        name: nn.Linear(4, 2).requires_grad_(name == "student") for name in ("student", "teacher")
    }
    net = TorchEstimator(
        model=nn.ModuleDict(parts), trainStep=with_teacher, **SGD | {"numWorkers": 1}
    )
    whole = net.fit(UNLABELLED)
    net.setParams(checkpointPath=tmp_path, epochs=1).fit(UNLABELLED)
    assert_same_fit(kit, net.setEpochs(2).fit(UNLABELLED), whole)
    with pytest.raises(ConfigError, match="another fit: its trainStep"):
        net.setTrainStep(lambda m, x: m["student"](x).sum()).fit(UNLABELLED)
