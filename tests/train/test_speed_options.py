"""Half precision, running out of memory, and where an epoch's time goes."""

import time

import numpy as np
import pytest

from spark_dl_ml import ConfigError, TrainingError
from tests.dataframes import assert_same_weights, blobs, values, wait_for


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("precision", "workers", "device"),
    [
        ("bf16", 1, "cpu"),
        pytest.param("fp16", 2, "cpu", marks=pytest.mark.slow_on_keras),
        pytest.param("bf16", 1, "cuda", marks=pytest.mark.gpu),
        pytest.param("fp16", 2, "cuda", marks=[pytest.mark.gpu, pytest.mark.slow]),
    ],
)
def test_half_precision_is_close_to_full(rows, kit, estimator, precision, workers, device):
    x, y = blobs()
    network = kit.mlp(4, 8, 3)
    params = {"optimizer": "sgd", "learningRate": 0.2, "epochs": 3, "maxGradNorm": 0.5}
    net = estimator(model=network, precision=precision, numWorkers=workers, device=device, **params)
    model = net.fit(rows)
    trained = kit.weights(model.getModel())
    plain = kit.train_plainly(network, x, y, rate=0.2, epochs=3, clip=0.5)
    assert {each.dtype.name for each in trained} == {"float32"}
    assert_same_weights(trained, plain, 5e-3)
    assert abs(trained[0] - plain[0]).max() > 1e-6

    assert model.setDevice(device).getPrecision() == "fp32"
    exact = kit.predict(model.getModel(), x)
    errors = [
        abs(values(model.setPrecision(each).transform(rows), "rawPrediction") - exact).max()
        for each in (precision, "fp32")
    ]
    assert errors[1] < errors[0] / 3
    assert 1e-5 < errors[0] < 0.05


def test_half_precision_is_refused_for_doubles(rows, kit, estimator):
    with pytest.raises(ConfigError, match="precision is 'bf16'.*float64"):
        estimator(model=kit.in_float64(), precision="bf16").fit(rows)
    with pytest.raises(ConfigError, match="precision is 'bf16'.*float64"):
        kit.Model(model=kit.in_float64(), precision="bf16").transform(rows)


@pytest.mark.any_backend
def test_scoring_halves_a_batch_that_does_not_fit(rows, kit):
    network = kit.with_memory_for(rows=6)
    scored = kit.Model(model=network, inferenceBatchSize=50).transform(rows)
    expected = np.vstack([kit.predict(network, row[None]) for row in blobs()[0]])
    np.testing.assert_allclose(values(scored, "prediction"), expected, atol=1e-6)


@pytest.mark.any_backend
def test_training_says_how_to_need_less_memory(rows, kit, estimator):
    net = estimator(model=kit.with_memory_for(rows=6), batchSize=30)
    with pytest.raises(TrainingError, match="out of memory.*batchSize.*accumulationSteps"):
        net.fit(rows)
    assert net.setAccumulationSteps(5).fit(rows).history[0]["rows"] == 60


@pytest.mark.slow_on_keras
@pytest.mark.heavy
def test_history_splits_an_epoch(rows, kit, estimator, tmp_path):
    """Each kind of delay is in its own entry. Time that was counted twice would leave one short."""

    def slow_data(columns):
        time.sleep(0.2)
        return columns["features"]

    def slow_step(rank, steps):
        if rank == 0:
            time.sleep(0.3)
            (tmp_path / str(steps)).touch()
        else:  # Rank 0 waits for this one's gradient meanwhile.
            wait_for((tmp_path / str(steps)).exists)
            time.sleep(1)

    net = estimator(preprocess=slow_data, callbacks=[kit.before_step(slow_step)], epochs=2)
    pair, alone = (net.fit(rows, {net.numWorkers: n}).history[1] for n in (2, 1))
    for record in (alone, pair):
        assert record["data_seconds"] >= 0.1
        assert record["compute_seconds"] >= 0.3
        assert record["compile"] == "off"
    assert alone["communication_seconds"] == 0
    assert pair["communication_seconds"] >= 0.4
