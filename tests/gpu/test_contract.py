"""A GPU gives the CPU's result, in each framework. With a single GPU, two ranks share it."""

import numpy as np
import pytest

from spark_dl_ml._train.trainer import quality_metrics
from spark_dl_ml.preprocess import PadSequences
from tests.dataframes import assert_same_weights, blobs, softmax, values
from tests.faults import Diary
from tests.tables import table

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:numWorkers is 2")]

X, Y = blobs(61)
W, HELD = np.linspace(0.5, 2, 61), np.arange(61) % 4 == 0
ROWS = table(features=X, label=Y, w=W, held=HELD)

# TensorFlow multiplies in TensorFloat-32, which has ten bits.
TOLERANCE = 2e-3


def doubled(columns):
    return 2 * columns["features"]


@pytest.mark.parametrize(
    ("fast", "params"),
    [
        (False, {}),
        pytest.param(False, {"preprocess": doubled}, marks=pytest.mark.slow_on_keras),
        (True, {}),
        pytest.param(True, {"memoryLimit": "1k"}, marks=pytest.mark.slow_on_keras),
        pytest.param(True, {"numWorkers": 2}, marks=pytest.mark.slow_on_keras),
        pytest.param(False, {"numWorkers": 2}, marks=pytest.mark.slow),
    ],
    ids=["plain", "preprocess", "resident", "streamed", "resident_on_two_ranks", "two_ranks"],
)
def test_fit_validation_and_transform_equal_plain_training(conf, kit, estimator, fast, params):
    conf["spark.dlml.gpuFastPaths"] = str(fast)
    net = estimator(device="cuda", optimizer="sgd", learningRate=0.2, epochs=2, **params)
    net.setParams(batchSize=8, shuffle=False, weightCol="w", maxGradNorm=0.5)
    model = net.setParams(validationIndicatorCol="held", metrics=["accuracy", "auc"]).fit(ROWS)

    x, network = 2 * X if "preprocess" in params else X, model.getModel()
    steps = {"rate": 0.2, "epochs": 2, "batch": 8, "weight": W[~HELD], "clip": 0.5}
    plain = kit.train_plainly(kit.mlp(4, 8, 3), x[~HELD], Y[~HELD], **steps)
    assert_same_weights(kit.weights(network), plain, TOLERANCE)

    expected, last = softmax(kit.predict(network, x)), model.history[-1]
    losses = -np.log(expected[np.arange(61), Y.astype(int)])
    held_out = kit.mean_of_weighted(losses[HELD], W[HELD])
    assert last["val_loss"] == pytest.approx(held_out, abs=TOLERANCE)
    accuracy = np.average((expected.argmax(1) == Y)[HELD], weights=W[HELD])
    assert last["val_accuracy"] == pytest.approx(accuracy)
    scored = model.setParams(device="cuda", inferenceBatchSize=7).transform(ROWS)
    np.testing.assert_allclose(values(scored, "probability"), expected, atol=TOLERANCE)


def test_a_checkpoint_moves_between_a_gpu_and_a_cpu(kit, estimator, tmp_path):
    net = estimator(batchSize=8, learningRate=0.05, validationIndicatorCol="held", epochs=4)
    net.setParams(metrics=["f1"], earlyStoppingPatience=9)
    whole, diary = net.fit(ROWS), Diary(tmp_path)
    net.setParams(checkpointPath=tmp_path / "checkpoints", callbacks=[kit.after_epoch(diary)])
    for epochs, device in enumerate(["cuda", "cuda", "cpu", "cuda"], start=1):
        model = net.setParams(epochs=epochs, device=device).fit(ROWS)
    assert diary.read() == [1, 2, 3, 4]
    assert_same_weights(kit.weights(model.getModel()), kit.weights(whole.getModel()), TOLERANCE)
    for ours, theirs in zip(model.history, whole.history, strict=True):
        assert quality_metrics(ours) == pytest.approx(quality_metrics(theirs), abs=TOLERANCE)


@pytest.mark.slow_on_keras
def test_a_killed_rank_goes_on_within_its_epoch(conf, kit, estimator, tmp_path):
    conf["spark.dlml.checkpointSeconds"], diary = "0", Diary(tmp_path)
    network = kit.mlp(4, 8, 3, dropout=0.3)
    net = estimator(model=network, device="cuda", epochs=2, batchSize=8, metrics=["accuracy"])
    whole = net.setParams(learningRate=0.05, callbacks=[kit.before_step(diary)]).fit(ROWS)
    steps, diary.at = len(diary.read()), 12
    with pytest.warns(UserWarning, match="restarts on 1 worker"):
        model = net.fit(ROWS)
    assert len(diary.read()) <= steps + 2
    assert_same_weights(kit.weights(model.getModel()), kit.weights(whole.getModel()))
    assert quality_metrics(model.history[1]) == pytest.approx(
        quality_metrics(whole.history[1]), abs=1e-5
    )


@pytest.mark.slow_on_keras
def test_class_weights_in_a_closure_reach_the_gpu(kit, estimator):
    net = estimator(kit.class_weighted([0.2, 1, 5]), optimizer="sgd", learningRate=0.2, epochs=3)
    net.setParams(task="classification")
    on_cpu, on_gpu = (net.fit(ROWS, {net.device: device}) for device in ("cpu", "cuda"))
    assert_same_weights(kit.weights(on_gpu.getModel()), kit.weights(on_cpu.getModel()), TOLERANCE)
    unweighted = kit.train_plainly(kit.mlp(4, 8, 3), X, Y, rate=0.2, epochs=3)
    assert abs(kit.weights(on_gpu.getModel())[-1] - unweighted[-1]).max() > 0.02


@pytest.mark.slow_on_keras
def test_ids_and_sequences_reach_the_gpu(kit, estimator):
    tokens = [[1, 2, 3], [0], [4], [4, 4, 4, 4, 1]]
    rows = table(features=tokens, label=[0.0, 1, 2, 3])
    net = estimator("mse", model=kit.bag(), preprocess=PadSequences(), epochs=3, learningRate=0.1)
    on_cpu, on_gpu = (
        values(net.fit(rows, {net.device: device}).setDevice(device).transform(rows), "prediction")
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(on_gpu, on_cpu, atol=TOLERANCE)
