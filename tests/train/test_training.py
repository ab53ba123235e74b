"""Training gives what one process would, whatever the workers and partitions."""

import numpy as np
import pytest
from pyspark.sql import functions as F
from sklearn.metrics import accuracy_score, f1_score, log_loss

from spark_dl_ml import TrainingError
from tests.dataframes import assert_same_weights, blobs, frame, softmax, values
from tests.tables import table


@pytest.mark.any_backend
@pytest.mark.any_spark
@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_weighted_clipped_full_batches_equal_plain_training(spark, kit, estimator, workers):
    x, y = blobs(101)
    weight = np.linspace(0, 3, 101)
    df = frame(spark, [100, 0, 1], features=x, label=y, w=weight)
    network = kit.mlp(4, 8, 3)
    before = [array.copy() for array in kit.weights(network)]
    model = estimator(
        model=network,
        optimizer="sgd",
        learningRate=0.5,
        epochs=5,
        weightCol="w",
        maxGradNorm=0.3,
        accumulationSteps=3,
        numWorkers=workers,
    ).fit(df)
    expected = kit.train_plainly(network, x, y, rate=0.5, epochs=5, weight=weight, clip=0.3)
    assert_same_weights(kit.weights(model.getModel()), expected)
    assert_same_weights(kit.weights(network), before, tolerance=0)
    assert [(each["epoch"], each["rows"]) for each in model.history] == [
        (e, 101) for e in range(1, 6)
    ]


@pytest.mark.parametrize(
    ("workers", "limit"), [pytest.param(1, "1k", marks=pytest.mark.slow_on_keras), (2, None)]
)
def test_unshuffled_minibatches_equal_plain_training(kit, estimator, workers, limit):
    x, y = blobs(43)  # The last batch has one row, so one of two ranks has none.
    rows = table([5, 0, 37, 1], features=x, label=y)
    params = {"optimizer": "sgd", "learningRate": 0.1, "epochs": 2, "batchSize": 7}
    model = estimator(shuffle=False, numWorkers=workers, memoryLimit=limit, **params).fit(rows)
    expected = kit.train_plainly(kit.mlp(4, 8, 3), x, y, rate=0.1, epochs=2, batch=7)
    assert_same_weights(kit.weights(model.getModel()), expected)


@pytest.mark.slow_on_keras
@pytest.mark.any_spark
def test_three_rows_after_a_union_and_coalesce_with_one_held_out(spark, kit, estimator):
    x, y = blobs(3)
    df = frame(spark, features=x, label=y, held=[False, False, True])
    df = df.where("held").union(df.where("not held")).union(df.limit(0)).coalesce(1)
    model = estimator(
        numWorkers=2, batchSize=1, validationIndicatorCol="held", metrics=["accuracy"]
    ).fit(df)
    probability = softmax(kit.predict(model.getModel(), x[2:]))[0]
    assert model.history[0]["rows"] == 2
    assert model.history[0]["val_loss"] == pytest.approx(-np.log(probability[2]), abs=1e-5)
    assert model.history[0]["val_accuracy"] == (probability.argmax() == 2)


def test_losses_and_metrics_cover_all_workers_rows(kit, estimator):
    x, y = blobs(91)
    held, weight = np.arange(91) % 4 == 0, np.linspace(1, 2, 91)
    rows = table(features=x, label=y, held=held, w=weight)
    (record,) = (
        estimator(
            learningRate=0.0,
            batchSize=17,
            numWorkers=2,
            validationIndicatorCol="held",
            weightCol="w",
            metrics=["accuracy", "f1"],
        )
        .fit(rows)
        .history
    )
    probability = softmax(kit.predict(kit.mlp(4, 8, 3), x).astype(float))
    losses, predicted = -np.log(probability[np.arange(91), y.astype(int)]), probability.argmax(1)
    assert losses.mean() == pytest.approx(log_loss(y, probability))
    for name, part in (("", ~held), ("val_", held)):
        assert record[f"{name}loss"] == pytest.approx(
            kit.mean_of_weighted(losses[part], weight[part]), abs=1e-5
        )
        accuracy = accuracy_score(y[part], predicted[part], sample_weight=weight[part])
        assert record[f"{name}accuracy"] == pytest.approx(accuracy)
        f1 = f1_score(y[part], predicted[part], average="macro", sample_weight=weight[part])
        assert record[f"{name}f1"] == pytest.approx(f1, abs=1e-5)


@pytest.mark.slow_on_keras
def test_a_label_is_aligned_with_a_column_of_outputs(kit, estimator):
    x = np.linspace(-1, 1, 50)
    params = {"optimizer": "sgd", "learningRate": 0.5, "epochs": 30, "metrics": ["mae"]}
    model = estimator("mse", model=kit.mlp(1, 1), **params).fit(table(features=x, label=3 * x))
    assert kit.weights(model.getModel())[0].item() == pytest.approx(3, abs=0.01)
    assert model.history[-1]["mae"] < 0.01


@pytest.mark.slow_on_keras
def test_weights_move_the_prediction(kit, estimator):
    rows = table(features=[1.0, 1.0], label=[0.0, 1.0], w=[9, 1])
    params = {"optimizer": "sgd", "learningRate": 0.04, "epochs": 60, "weightCol": "w"}
    model = estimator("mse", model=kit.mlp(1, 1), **params).fit(rows)
    np.testing.assert_allclose(values(model.transform(rows), "prediction"), 0.1, atol=1e-3)


@pytest.mark.slow_on_keras
def test_the_seed_decides_the_weights(rows, kit, estimator):
    def build():
        return kit.mlp(4, 8, 3, dropout=0.3, seed=None)

    def fit(seed):
        params = {"batchSize": 16, "validationFraction": 0.3, "numWorkers": 2, "epochs": 2}
        model = estimator(model=build, seed=seed, **params).fit(rows)
        assert 30 < model.history[0]["rows"] < 55
        return kit.weights(model.getModel())

    first = fit(1)
    assert_same_weights(fit(1), first, tolerance=0)
    assert not np.allclose(fit(2)[0], first[0], atol=0.01)


@pytest.mark.heavy
@pytest.mark.slow_on_keras
def test_rows_sorted_by_label_train_as_well_with_batch_norm(kit, estimator):
    x, y = blobs(2049, classes=2)  # The last batch has one row.
    order = np.argsort(y, kind="stable")
    x_test, y_test = blobs(2000, classes=2, seed=1)

    def accuracy(rows, limit):
        model = estimator(
            model=kit.mlp(4, 16, 2, batch_norm=True),
            numWorkers=2,
            batchSize=64,
            epochs=4,
            learningRate=0.01,
            memoryLimit=limit,
        ).fit(table(features=x[rows], label=y[rows]))
        return (kit.predict(model.getModel(), x_test).argmax(1) == y_test).mean()

    shuffled = accuracy(np.random.default_rng(0).permutation(2049), None)
    assert shuffled > 0.96
    assert accuracy(order, None) > shuffled - 0.01
    assert accuracy(order, "8k") > shuffled - 0.01


@pytest.mark.parametrize(
    ("metric", "best"),
    [
        ("val_loss", np.argmin),
        pytest.param("val_accuracy", np.argmax, marks=pytest.mark.slow_on_keras),
    ],
)
def test_early_stopping_returns_the_best_epoch(kit, estimator, metric, best):
    x, y = blobs(90)
    held = np.arange(90) >= 60
    y[held] = (y[held] + 1) % 3  # The more is learnt, the worse these are predicted.
    rows = table(features=x, label=y, held=held)
    net = estimator(
        epochs=40, learningRate=0.05, validationIndicatorCol="held", metrics=["accuracy"]
    )
    stopped = net.fit(rows, {net.earlyStoppingPatience: 3, net.earlyStoppingMetric: metric})
    best_epoch = best([record[metric] for record in stopped.history]) + 1
    assert len(stopped.history) == best_epoch + 3 < 40
    short = net.fit(rows, {net.epochs: best_epoch})
    assert_same_weights(kit.weights(stopped.getModel()), kit.weights(short.getModel()), 0)


@pytest.mark.slow_on_keras
def test_a_callback_on_one_rank_stops_all(rows, kit, estimator):
    stop = kit.after_epoch(lambda rank, epoch, rate: rank == 1 and epoch == 2)
    assert len(estimator(epochs=9, numWorkers=2, callbacks=[stop]).fit(rows).history) == 2


@pytest.mark.parametrize("scheduler", ["cosine", "one_cycle", "plateau"])
def test_schedulers_set_the_learning_rate(rows, kit, estimator, tmp_path, scheduler):
    def note(rank, epoch, rate):
        (tmp_path / str(epoch)).write_text(str(rate))

    estimator(
        epochs=4,
        batchSize=10,
        learningRate=0.01,
        lrScheduler=scheduler,
        lrSchedulerParams=kit.ALWAYS_ON_A_PLATEAU if scheduler == "plateau" else {},
        callbacks=[kit.after_epoch(note)],
    ).fit(rows)
    rates = [float((tmp_path / str(epoch)).read_text()) for epoch in range(1, 5)]
    if scheduler == "cosine":
        expected = [0.005 * (1 + np.cos(np.pi * epoch / 4)) for epoch in range(1, 5)]
        assert rates == pytest.approx(expected, abs=1e-6)
    elif scheduler == "one_cycle":
        assert rates[0] == pytest.approx(0.01, rel=0.1)
        assert rates == sorted(rates, reverse=True)
        assert rates[-1] < 2e-4
    else:
        assert rates[-1] == pytest.approx(rates[-2] / 2) == pytest.approx(rates[-3] / 4)


@pytest.mark.any_backend
def test_a_loss_that_stops_being_finite_names_the_epoch_and_step(kit, estimator):
    label = np.zeros(80)
    label[71] = 1e30  # Its square is too large for float32.
    rows = table(features=np.ones(80), label=label)
    with pytest.raises(TrainingError, match="epoch 1, step 36.*learningRate"):
        estimator("mse", model=kit.mlp(1, 1), batchSize=2, shuffle=False, numWorkers=2).fit(rows)


@pytest.mark.heavy
@pytest.mark.slow_on_keras
def test_a_fit_sees_the_table_as_it_is_now(spark, estimator, df, tmp_path):
    net = estimator()
    df.write.option("path", str(tmp_path / "t")).mode("overwrite").saveAsTable("growing")
    try:
        table = spark.table("growing")
        assert net.fit(table).history[0]["rows"] == 60
        df.where(F.col("label") == 0).write.insertInto("growing")
        assert net.fit(spark.table("growing")).history[0]["rows"] == 80
    finally:
        spark.sql("DROP TABLE growing")
