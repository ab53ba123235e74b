"""Keras's own callbacks, on two workers."""

import csv

import keras
import numpy as np
import pytest
from keras import callbacks

from spark_dl_ml import HalvingSearch, KerasEstimator
from tests.dataframes import assert_same_weights, blobs
from tests.kits.keras_kit import LOSSES, mlp, weights
from tests.tables import table

pytestmark = [pytest.mark.keras, pytest.mark.any_backend]


def test_callbacks_act_as_in_plain_fit_and_write_once(tmp_path):
    x, y = blobs(90)
    held = np.arange(90) >= 60
    y[held] = (y[held] + 1) % 3  # The more is learnt, the worse these are predicted.

    def deciders():
        return [
            callbacks.ReduceLROnPlateau(factor=0.5, patience=1),
            callbacks.EarlyStopping("val_accuracy", patience=3, restore_best_weights=True),
        ]

    writers = [
        callbacks.CSVLogger(tmp_path / "log.csv", append=True),
        callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
    ]
    if on_tensorflow := keras.backend.backend() == "tensorflow":
        writers.append(callbacks.TensorBoard(tmp_path / "board"))
    network = mlp(4, 8, 3)
    network.compile(keras.optimizers.SGD(0.5), LOSSES["classes"], metrics=["accuracy"])
    model = KerasEstimator(
        model=network,
        metrics=["accuracy"],
        callbacks=deciders() + writers,
        validationIndicatorCol="held",
        epochs=30,
        numWorkers=2,
        verbose=0,
    ).fit(table(features=x, label=y, held=held))

    validation = {"validation_data": (x[held], y[held]), "callbacks": deciders(), "verbose": 0}
    plain = network.fit(x[~held], y[~held], 60, 30, **validation).history
    assert 3 < len(model.history) == len(plain["loss"]) < 30
    for name, expected in plain.items():
        assert [each[name] for each in model.history] == pytest.approx(expected, abs=1e-5)
    assert_same_weights(weights(model.getModel()), weights(network))

    with open(tmp_path / "log.csv") as log:
        assert [float(row["val_loss"]) for row in csv.DictReader(log)] == pytest.approx(
            plain["val_loss"], abs=1e-5
        )
    checkpoint = keras.saving.load_model(tmp_path / "2.keras")
    assert checkpoint.evaluate(x[held], y[held], verbose=0)[0] == pytest.approx(
        plain["val_loss"][1], abs=1e-5
    )
    assert len(list(tmp_path.glob("board/*/events*"))) == 2 * on_tensorflow  # Train and validation.


def test_one_rank_stops_all_within_an_epoch_and_may_predict_alone():
    x, y = blobs()

    class Stop(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if self.params["rank"] == 1 and batch == 2:
                assert self.model.predict(x, verbose=0).shape == (60, 3)
                self.model.stop_training = logs["loss"] > 0

    net = KerasEstimator(model=mlp(4, 3), loss=LOSSES["classes"], batchSize=10, verbose=0)
    model = net.setNumWorkers(2).setCallbacks([Stop()]).fit(table(features=x, label=y))
    assert [each["rows"] for each in model.history] == [30]


def test_a_search_ranks_by_the_weights_that_early_stopping_puts_back(df):
    stop = keras.callbacks.EarlyStopping(mode="max", patience=2, restore_best_weights=True)
    net = KerasEstimator(model=mlp(4, 3), loss=LOSSES["classes"], callbacks=[stop], verbose=0)
    found = HalvingSearch(estimator=net, estimatorParamMaps=[{}, {}], reductionFactor=2).fit(df)
    assert len(found.bestModel.history) == 3
    assert found.trials["val_loss"][0] == found.bestModel.history[0]["val_loss"]
