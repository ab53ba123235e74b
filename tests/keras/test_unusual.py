"""Keras models and callbacks that a fit would otherwise misread, or pass over."""

import keras
import numpy as np
import pytest
from keras import callbacks, layers

from spark_dl_ml import ConfigError, KerasEstimator, KerasModel
from tests.dataframes import assert_same_weights, blobs, values
from tests.kits.keras_kit import LOSSES, mlp, share_right, train_plainly, weights
from tests.tables import table

pytestmark = pytest.mark.keras
X, Y = blobs()


def estimator(model, **params):
    return KerasEstimator(model=model, **{"epochs": 1, "verbose": 0, "device": "cpu"} | params)


@pytest.mark.any_backend
def test_a_softmax_before_a_loss_for_logits_is_taken_only_where_keras_undoes_it(rows):
    net = estimator(mlp(4, 3, last="softmax"), loss=LOSSES["classes"], optimizer="sgd")
    if keras.backend.backend() == "torch":
        with pytest.raises(ConfigError, match="takes logits"):
            net.fit(rows)
    else:
        expected = train_plainly(mlp(4, 3), X, Y, rate=0.5, epochs=1)
        assert_same_weights(weights(net.setLearningRate(0.5).fit(rows).getModel()), expected)


def test_a_builder_that_compiles_its_own_loss_is_told_of_the_classes(rows):
    def build(data_summary):
        network = mlp(4, data_summary["labels"][0]["outputs"], last="softmax")
        network.compile("adam", "sparse_categorical_crossentropy")
        return network

    model = estimator(build).fit(rows)
    assert (model.getModel().output_shape, model.getTask()) == ((None, 3), "classification")


def test_a_callback_must_watch_something_whose_direction_is_known(rows):
    net = estimator(mlp(4, 3), loss=LOSSES["classes"], metrics=[share_right()])
    with pytest.raises(ConfigError, match="EarlyStopping monitors 'hits'.*mode='max'"):
        net.setCallbacks([callbacks.EarlyStopping("hits")]).fit(rows)
    net.setMetrics([share_right("Accuracy_of_mine")])
    with pytest.raises(ConfigError, match="does not say whether greater is better"):
        net.setCallbacks([callbacks.EarlyStopping("accuracy_of_mine")]).fit(rows)
    with pytest.warns(UserWarning, match="ReduceLROnPlateau monitors 'val_loss', which this fit"):
        net.setCallbacks([callbacks.ReduceLROnPlateau()]).fit(rows)


class OwnLoss(keras.Model):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.dense = layers.Dense(1)

    def call(self, x):
        return self.dense(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return keras.ops.mean(y_pred**2)

    def compute_metrics(self, *_, **__):
        return {each.name: each.result() for each in self.metrics if each.name == "loss"}

    def predict_step(self, data):
        return -self(data)


def test_idle_params_are_warned_of_and_a_raw_output_is_that_of_predict_step(rows):
    with pytest.warns(UserWarning, match="does nothing") as said:
        model = estimator(OwnLoss(), loss="mse", metrics=["mae"]).fit(rows)
    messages = " ".join(str(each.message) for each in said)
    for words in ("loss does nothing", "metrics does nothing"):
        assert words in messages
    expected = model.getModel().predict(X, verbose=0)
    scorer = KerasModel(model=model.getModel())
    np.testing.assert_allclose(values(scorer.transform(rows), "prediction"), expected, atol=1e-5)


def test_shuffling_for_a_stateful_model_is_refused():
    network = keras.Sequential([keras.Input((2, 2), batch_size=4), layers.GRU(1, stateful=True)])
    with pytest.raises(ConfigError, match="stateful, but shuffle"):
        estimator(network, loss="mse", batchSize=4).fit(table(features=X[:8], label=np.ones(8)))


def test_a_schedule_that_is_built_leaves_learning_rate_without_effect(rows):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.25, decay_steps=1, decay_rate=1)
    net = estimator(mlp(4, 3), loss=LOSSES["classes"], learningRate=0.5, lrScheduler=schedule)
    with pytest.warns(UserWarning, match="learningRate does nothing, since lrScheduler"):
        assert net.fit(rows).history[0]["learning_rate"] == 0.25
