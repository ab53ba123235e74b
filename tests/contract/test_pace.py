"""Half precision, running out of memory, and where an epoch's time goes."""

import time

import numpy as np
import pytest

from spark_dl_ml import ConfigError, TrainingError
from tests.frames import assert_same_weights, blobs, values

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "workers"), [("bf16", 1), ("fp16", 2)])
def test_half_precision_is_close_to_full(df, kit, estimator, precision, workers, device):
    x, y = blobs()
    network = kit.mlp(4, 8, 3)
    params = {"optimizer": "sgd", "learningRate": 0.2, "epochs": 3, "maxGradNorm": 0.5}
    net = estimator(model=network, precision=precision, numWorkers=workers, device=device, **params)
    model = net.fit(df)
    trained = kit.weights(model.getModel())
    plain = kit.train_plainly(network, x, y, rate=0.2, epochs=3, clip=0.5)
    assert {each.dtype.name for each in trained} == {"float32"}
    assert_same_weights(trained, plain, 5e-3)
    assert abs(trained[0] - plain[0]).max() > 1e-6

    assert model.setDevice(device).getPrecision() == "fp32"
    exact = kit.predict(model.getModel(), x)
    errors = [
        abs(values(model.setPrecision(each).transform(df), "rawPrediction") - exact).max()
        for each in (precision, "fp32")
    ]
    assert errors[1] < errors[0] / 3
    assert 1e-5 < errors[0] < 0.05


def test_half_precision_is_refused_for_doubles(df, kit, estimator):
    with pytest.raises(ConfigError, match="precision is 'bf16'.*float64"):
        estimator(model=kit.in_float64(), precision="bf16").fit(df)
    with pytest.raises(ConfigError, match="precision is 'bf16'.*float64"):
        kit.Model(model=kit.in_float64(), precision="bf16").transform(df)


def test_scoring_halves_a_batch_that_does_not_fit(df, kit):
    network = kit.with_memory_for(rows=6)
    scored = kit.Model(model=network, inferenceBatchSize=50).transform(df)
    expected = np.vstack([kit.predict(network, row[None]) for row in blobs()[0]])
    np.testing.assert_allclose(values(scored, "prediction"), expected, atol=1e-6)


def test_training_says_how_to_need_less_memory(df, kit, estimator):
    net = estimator(model=kit.with_memory_for(rows=6), batchSize=30)
    with pytest.raises(TrainingError, match="out of memory.*batchSize.*accumulationSteps"):
        net.fit(df)
    assert net.setAccumulationSteps(5).fit(df).history[0]["rows"] == 60


def test_history_splits_an_epoch(df, estimator):
    def slowly(columns):
        time.sleep(0.1)
        return columns["features"]

    alone, pair = (estimator(preprocess=slowly, numWorkers=n).fit(df).history[0] for n in (1, 2))
    for record in (alone, pair):
        parts = [record[f"{each}_seconds"] for each in ("data", "compute", "communication")]
        assert sum(parts) == pytest.approx(record["seconds"])
        assert record["data_seconds"] >= 0.1
        assert record["compile"] == "off"
    assert alone["communication_seconds"] == 0 < pair["communication_seconds"]
