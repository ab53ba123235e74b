"""A program as it was written for Horovod, against what its conventions give in `model.fit`."""

import numpy as np
import pytest

import spark_dl_ml.horovod as hvd
from tests.dataframes import assert_same_weights, blobs, frame, values
from tests.tables import table

pytestmark = pytest.mark.keras

keras = pytest.importorskip("keras")
kit = pytest.importorskip("tests.kits.keras_kit")

X, Y = blobs(28)
USUAL = {"feature_cols": ["features"], "label_cols": ["y"], "validation": "val", "verbose": 0}


@pytest.fixture(scope="module")
def rows(spark):
    return frame(spark, features=X, y=np.eye(3)[Y.astype(int)], w=Y + 1, val=np.arange(28) >= 24)


def test_its_conventions_hold(rows, tmp_path):
    def halved(label, output):
        return keras.losses.categorical_crossentropy(label, output) / 2

    estimator = hvd.KerasEstimator(
        num_proc=2,
        store=hvd.Store.create(str(tmp_path)),
        model=kit.mlp(4, 8, 3, last="softmax"),
        optimizer=keras.optimizers.SGD(0.25),
        loss="halved",
        custom_objects={"halved": halved},
        metrics=["accuracy"],
        sample_weight_col="w",
        batch_size=6,
        epochs=2,
        shuffle=False,
        use_gpu=False,
        **USUAL,
    )
    estimator.save(str(tmp_path / "estimator"))
    fitted = hvd.KerasEstimator.load(str(tmp_path / "estimator")).fit(rows)
    fitted.setOutputCols(["chances"]).save(str(tmp_path / "model"))
    model = hvd.KerasModel.load(str(tmp_path / "model"))

    plain, one_hot = kit.mlp(4, 8, 3, last="softmax"), np.eye(3)[Y.astype(int)]
    plain.compile(keras.optimizers.SGD(0.5), halved, metrics=["accuracy"])
    train, held_out = ([each[part] for each in (X, one_hot, Y + 1)] for part in np.s_[:24, 24:])
    options = {"sample_weight": train[2], "validation_data": held_out, "shuffle": False}
    expected = plain.fit(*train[:2], 12, 2, verbose=0, **options).history
    assert_same_weights(kit.weights(model.getModel()), kit.weights(plain))
    assert float(model.getModel().optimizer.learning_rate) == 0.25
    assert model.getHistory() == {k: pytest.approx(v, abs=1e-5) for k, v in expected.items()}
    wrapped = hvd.KerasModel(model=plain, feature_columns=["features"], label_columns=["y"])
    for each, column in ((model, "chances"), (wrapped, "y__output")):
        found = values(each.transform(rows), column)
        np.testing.assert_allclose(found, kit.predict(plain, X), atol=1e-5)


@pytest.mark.parametrize(
    ("mode", "kept"), [pytest.param("auto", 3, marks=pytest.mark.slow), ("max", 1)]
)
def test_the_checkpoint_callback_chooses_the_epoch(mode, kept):
    rows = table(features=X, y=np.eye(3)[Y.astype(int)], val=np.arange(28) >= 24)

    def fit(**params):
        network = kit.mlp(4, 3, last="softmax")
        given = {"model": network, "optimizer": "sgd", "loss": "categorical_crossentropy"}
        return hvd.KerasEstimator(num_proc=1, **given, **USUAL, **params).fit(rows).getModel()

    best = fit(epochs=3, checkpoint_callback=hvd.BestModelCheckpoint("loss", mode=mode))
    assert_same_weights(kit.weights(best), kit.weights(fit(epochs=kept)), 0)
