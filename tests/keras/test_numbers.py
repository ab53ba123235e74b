"""Ids, weights and labels that Keras by itself would misread or round."""

import keras
import numpy as np
import pytest
from keras import layers

from spark_dl_ml import ConfigError, DataError, KerasEstimator, TrainingError
from spark_dl_ml._keras.backend import backend
from tests.dataframes import blobs
from tests.kits.keras_kit import LOSSES, mlp, predict
from tests.tables import table

pytestmark = pytest.mark.keras
on_tensorflow = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="torch's lookup raises by itself"
)
X, Y = blobs()
WEIGHT = np.arange(60) % 4 * 1.5


def estimator(model, **params):
    return KerasEstimator(model=model, **{"epochs": 1, "verbose": 0, "device": "cpu"} | params)


def of_ids():
    ids = keras.Input((), dtype="int64")
    return keras.Sequential([ids, layers.Embedding(5, 2, name="items"), layers.Dense(1)])


@on_tensorflow
def test_an_id_beyond_an_embedding_fails_a_fit_under_xla():
    """XLA passes such an id in silence, as a GPU does."""
    network, ids = of_ids(), np.array([0, 1, 2, 3, 4] * 4 + [7, 1])
    network.compile("sgd", "mse", jit_compile=True)
    with pytest.raises((DataError, TrainingError), match="'items' has 5 rows.*needs 8"):
        estimator(network).fit(table(features=ids, label=np.ones(22)))


@on_tensorflow
def test_an_id_beyond_an_embedding_fails_scoring_where_the_lookup_is_silent(monkeypatch):
    import tensorflow as tf

    from spark_dl_ml._keras.framework import Keras

    monkeypatch.setattr(backend(), "callable", lambda f, **_: tf.function(f, jit_compile=True))
    network = of_ids()
    expected, score = predict(network, np.array([4, 0])), Keras().predictor(network, "fp32")
    for beyond in (5, -6):
        with pytest.raises(DataError, match="'items' has 5 rows.*needs 6"):
            score([np.array([1, beyond])])
    np.testing.assert_allclose(score([np.array([4, 0])])["0"], expected, atol=1e-6)


@pytest.mark.any_backend
def test_weights_in_half_precision_may_be_frozen_but_not_trained(rows):
    half = layers.Dense(8, dtype="bfloat16")
    network = keras.Sequential([keras.Input((4,)), half, layers.Dense(3)])
    with pytest.raises(ConfigError, match="kernel' is bfloat16.*mixed_bfloat16"):
        estimator(network, loss=LOSSES["classes"]).fit(rows)
    half.trainable = False
    assert estimator(network, loss=LOSSES["classes"]).fit(rows).history


@pytest.mark.any_backend
def test_labels_and_weights_are_not_rounded_to_the_outputs_type():
    zero = layers.Dense(1, kernel_initializer="zeros", dtype="mixed_bfloat16")
    network = keras.Sequential([keras.Input((4,)), zero])
    rows = table(features=X[:2], label=[1001.0, 257.0], weight=[1.0, 259.0])
    net = estimator(network, loss="mae", metrics=["mae"], weightCol="weight", learningRate=0)
    (record,) = net.fit(rows).history
    assert record["loss"] == pytest.approx((1001 + 257 * 259) / 2, rel=1e-6)
    assert record["mae"] == pytest.approx((1001 + 257 * 259) / 260, rel=1e-6)


@pytest.mark.any_backend
def test_metrics_are_weighted_by_the_column_and_not_by_class():
    metrics = pytest.importorskip("sklearn.metrics")
    network, label = mlp(4, 2), Y % 2
    names = ["accuracy", "f1", "auc", keras.metrics.SparseCategoricalAccuracy("own")]
    net = estimator(network, loss=LOSSES["classes"], metrics=names, learningRate=0, batchSize=25)
    net.setParams(weightCol="weight", classWeight={1: 9})
    (record,) = net.fit(table(features=X, label=label, weight=WEIGHT)).history
    margin = np.diff(predict(network, X))[:, 0]
    right = metrics.accuracy_score(label, margin > 0, sample_weight=WEIGHT)
    assert (record["accuracy"], record["own"]) == pytest.approx((right, right), abs=1e-5)
    f1 = metrics.f1_score(label, margin > 0, sample_weight=WEIGHT)
    assert record["f1"] == pytest.approx(f1, abs=1e-5)
    auc = metrics.roc_auc_score(label, margin, sample_weight=WEIGHT)
    assert record["auc"] == pytest.approx(auc, abs=5e-3)


@pytest.mark.slow
@pytest.mark.any_backend
def test_the_metrics_of_a_regression_are_weighted():
    metrics = pytest.importorskip("sklearn.metrics")
    network, label = mlp(4, 2), X[:, :2].copy()
    net = estimator(network, loss="mse", metrics=["mae", "rmse", "r2"], learningRate=0)
    rows = table(features=X, label=label, weight=WEIGHT)
    (record,) = net.setWeightCol("weight").fit(rows).history
    mae, mse, r2 = (
        each(label, predict(network, X), sample_weight=WEIGHT)
        for each in (metrics.mean_absolute_error, metrics.mean_squared_error, metrics.r2_score)
    )
    assert [record[name] for name in ("mae", "rmse", "r2")] == pytest.approx(
        [mae, mse**0.5, r2], rel=1e-4
    )


@pytest.mark.any_backend
def test_a_sigmoid_may_be_stretched_over_the_labels():
    last = [layers.Dense(1, "sigmoid"), layers.Rescaling(5)]
    network = keras.Sequential([keras.Input((4,)), *last])
    (record,) = (
        estimator(network, loss="mse", learningRate=0).fit(table(features=X, label=Y * 2.0)).history
    )
    assert record["loss"] == pytest.approx(
        np.mean((predict(network, X)[:, 0] - 2 * Y) ** 2), rel=1e-4
    )
