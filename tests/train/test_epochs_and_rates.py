"""`warmup`, `stepsPerEpoch`, `augment`, `classWeight` and going on from a fitted Model."""

import numpy as np
import pytest
from hypothesis import given, strategies
from sklearn.metrics import average_precision_score
from sklearn.utils.class_weight import compute_sample_weight

from spark_dl_ml import ConfigError, DataError
from spark_dl_ml._data.sharding import count_steps, step_sizes
from tests.dataframes import assert_same_weights, blobs, frame, softmax, values
from tests.faults import Diary, assert_same_fit
from tests.tables import table

X, Y = blobs(40)
ROWS = table(features=X, label=Y)
SGD = {"optimizer": "sgd", "learningRate": 0.1, "batchSize": 10, "shuffle": False}


def rates(model):
    return [each["learning_rate"] for each in model.history]


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"warmup": 2, "lrScheduler": "linear"}, [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ({"warmup": 0.5, "lrScheduler": "plateau"}, [0, 1 / 3, 2 / 3, 1, 1, 1]),
        pytest.param({"warmup": 4}, [0, 0.25, 0.5, 0.75, 1, 1], marks=pytest.mark.slow_on_keras),
        pytest.param(
            {"warmup": 3, "lrScheduler": "cosine"},
            [0, 1 / 3, 2 / 3, 1, 0.75, 0.25],
            marks=pytest.mark.slow_on_keras,
        ),
    ],
)
def test_the_rate_rises_and_then_follows_its_schedule(kit, estimator, params, expected):
    model = estimator(**SGD | params, epochs=6, stepsPerEpoch=1).fit(ROWS)
    assert rates(model) == pytest.approx(0.1 * np.array(expected), abs=1e-7)


@pytest.mark.slow_on_keras
def test_a_scheduler_is_told_the_steps_after_the_warm_up(kit, estimator):
    def schedule(optimizer, total_steps):
        return kit.constant_schedule(optimizer, total_steps / 100)

    model = estimator(**SGD, lrScheduler=schedule, warmup=3, epochs=2).fit(ROWS)
    assert rates(model)[-1] == pytest.approx(0.05)


@pytest.mark.parametrize("limit", [None, pytest.param("1k", marks=pytest.mark.slow_on_keras)])
def test_short_epochs_go_on_where_the_last_ended(kit, estimator, limit):
    net = estimator(batchSize=7, numWorkers=2 if kit.NAME == "torch" else 1, memoryLimit=limit)
    whole, short = net.setEpochs(2).fit(ROWS), net.setParams(epochs=3, stepsPerEpoch=4).fit(ROWS)
    assert_same_weights(kit.weights(short.getModel()), kit.weights(whole.getModel()), 0)
    assert [each["rows"] for each in short.history] == [28, 26, 26]


@given(*(strategies.integers(1, most) for most in (200, 30, 8)))
def test_a_loop_of_anothers_gets_every_row_and_no_empty_batch(rows, batch, world):
    rows, batch = max(rows, world), max(batch, world)
    sizes = np.array([list(step_sizes(rows, batch, rank, world, world)) for rank in range(world)])
    assert sizes.shape == (world, count_steps(rows, batch, world), 2)
    assert sizes[..., 0].min() > 0
    assert sizes[..., 0].sum(0).tolist() == sizes[0, :, 1].tolist()
    assert (sizes[0, :, 1].sum(), sizes.max() < batch + world) == (rows, True)


def test_augment_changes_training_rows_alone(kit, estimator):
    rows = table(features=X, label=Y, held=np.arange(40) >= 30)
    model = estimator(**SGD, augment=lambda x: -2 * x, validationIndicatorCol="held").fit(rows)
    plain = kit.train_plainly(kit.mlp(4, 8, 3), -2 * X[:30], Y[:30], rate=0.1, epochs=1, batch=10)
    assert_same_weights(kit.weights(model.getModel()), plain)
    expected = softmax(kit.predict(model.getModel(), X))
    np.testing.assert_allclose(values(model.transform(rows), "probability"), expected, atol=1e-5)
    held_out = -np.log(expected[np.arange(30, 40), Y[30:].astype(int)]).mean()
    assert model.history[0]["val_loss"] == pytest.approx(held_out, abs=1e-5)
    with pytest.raises(
        ConfigError, match=r"augment got float32 \[5, 4\], but returned float32 \[4\]"
    ):
        estimator(augment=lambda x: x[0]).fit(rows)


@pytest.mark.any_backend
def test_random_augmentation_and_a_warm_up_survive_a_restart_within_a_pass(
    conf, kit, estimator, tmp_path
):
    conf["spark.dlml.checkpointSeconds"], diary, noisy = "0", Diary(tmp_path), kit.noise()
    net = estimator(
        batchSize=6, epochs=3, stepsPerEpoch=4, warmup=8, lrScheduler="linear", learningRate=0.1
    )
    net.setParams(
        augment=lambda x: noisy(x) + np.random.normal(), callbacks=[kit.before_step(diary)]
    )
    whole = net.fit(ROWS)
    diary.at = 7
    with pytest.warns(UserWarning, match="restarts"):
        again = net.fit(ROWS)
    assert_same_fit(kit, again, whole)
    assert rates(again) == rates(whole)


def test_class_weights_are_those_of_scikit_learn_and_multiply_row_weights(kit, estimator):
    y, w, held = np.minimum(np.arange(40) % 5, 2.0), np.linspace(1, 2, 40), np.arange(40) >= 33
    rows = table(features=X, label=y, w=w, held=held)
    for classes, own, column in (("balanced", 1, None), ({0: 3, "2": 0.5}, w[:33], "w")):
        net = estimator(**SGD, classWeight=classes, weightCol=column, validationIndicatorCol="held")
        by_class = classes if classes == "balanced" else {0: 3, 1: 1, 2: 0.5}
        weight = own * compute_sample_weight(by_class, y[:33].astype(int))
        plain = kit.train_plainly(
            kit.mlp(4, 8, 3), X[:33], y[:33], rate=0.1, epochs=1, batch=10, weight=weight
        )
        assert_same_weights(kit.weights(net.fit(rows).getModel()), plain)


@pytest.mark.one_framework
def test_class_weights_that_fit_no_class_are_refused(kit, estimator):
    for params, words in [
        ({"classWeight": {3: 2}}, "classes are 0 to 2"),
        ({"classWeight": {"cat": 2}}, "'cat', which is no class"),
        (
            {"classWeight": "balanced", "loss": "mse", "model": kit.mlp(4, 1)},
            "task is 'regression'",
        ),
    ]:
        with pytest.raises(ConfigError, match=words):
            estimator(**params).fit(ROWS)


def test_pr_auc_is_the_average_precision(kit, estimator):
    y, held = (Y > 1) * 1.0, np.arange(40) % 4 > 0
    net = estimator(
        "binary", model=kit.mlp(4, 1), metrics=["pr_auc"], validationIndicatorCol="held"
    )
    model = net.setParams(learningRate=0.3, epochs=4).fit(table(features=X, label=y, held=held))
    expected = average_precision_score(y[held], kit.predict(model.getModel(), X[held]))
    assert model.history[-1]["val_pr_auc"] == pytest.approx(expected, abs=0.02)


@pytest.mark.slow_on_keras
def test_training_goes_on_from_a_fitted_model_with_its_preprocess(kit, estimator):
    first = estimator(**SGD, featuresCol="x", preprocess=lambda c: 2 * c["x"]).fit(
        table(x=X[:20], label=Y[:20])
    )
    second = estimator(**SGD, model=first).fit(table(x=X[20:], label=Y[20:]))
    plain = kit.train_plainly(kit.mlp(4, 8, 3), 2 * X, Y, rate=0.1, epochs=1, batch=10)
    assert_same_weights(kit.weights(second.getModel()), plain)
    assert second.getFeaturesCol() == "x"


@pytest.mark.one_framework
def test_a_fitted_model_is_saved_with_its_estimator_and_guards_its_classes(
    spark, kit, estimator, tmp_path
):
    def named(*names):
        rows = frame(spark, features=X, label=Y)
        return rows.withMetadata("label", {"ml_attr": {"type": "nominal", "vals": names}})

    first = estimator(classWeight={"b": 0}).fit(named("a", "b", "c"))
    estimator(model=first).save(tmp_path / "net")
    loaded = kit.Estimator.load(tmp_path / "net")
    assert_same_weights(kit.weights(loaded.getModel().getModel()), kit.weights(first.getModel()), 0)
    by_index = estimator(classWeight={1: 0}).fit(table(features=X, label=Y))
    assert first.history[0]["loss"] == pytest.approx(by_index.history[0]["loss"])
    with pytest.raises(DataError, match="StringIndexerModel"):
        loaded.fit(named("b", "a", "c"))
