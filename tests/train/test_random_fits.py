"""Seeded random fits give what plain torch or Keras gives. RANDOM_FITS=500 draws more of them."""

import os
from functools import partial

import numpy as np
import pytest

from tests.dataframes import assert_same_weights, frame, softmax, values
from tests.tables import table

CASES = int(os.environ.get("RANDOM_FITS", 20))


def draw_labels(random, loss, rows, outputs):
    if loss == "classes":
        return random.integers(outputs, size=rows).astype(random.choice(["int64", "float64"]))
    if loss == "one_hot":
        return np.eye(outputs)[random.integers(outputs, size=rows)]
    if loss == "mse":
        return random.normal(size=(rows, outputs))
    return random.integers(2, size=(rows, outputs)).astype(float)


def expected_scores(loss, output):
    """The column to compare, and its values."""
    if loss == "mse":
        return "prediction", output[:, 0] if output.shape[1] == 1 else output
    if loss in ("classes", "one_hot"):
        return "probability", softmax(output)
    chances = 1 / (1 + np.exp(-output)) if loss == "binary" else output
    return "probability", np.hstack([1 - chances, chances]) if output.shape[1] == 1 else chances


def compare_with_plain(kit, estimator, seed, make_rows, most_workers):
    random = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[random.integers(len(choices))]

    def up_to(highest, lowest=1):
        return int(random.integers(lowest, highest + 1))

    loss, count, width = one_of(*kit.LOSSES), one_of(up_to(4), up_to(40), up_to(40)), up_to(6)
    outputs = up_to(4, 2 if loss in ("classes", "one_hot") else 1)
    hidden = [up_to(8) for _ in range(up_to(2, 0))]
    last = "sigmoid" if loss == "binary_probabilities" else None
    network = kit.mlp(width, *hidden, outputs, last=last, seed=seed)

    x = random.normal(size=(count, width)).astype(np.float32)
    y = draw_labels(random, loss, count, outputs)
    weight = one_of(None, random.uniform(0.1, 3, count), random.integers(3, size=count) * 1.0)
    held = one_of(0, 0.3) > random.random(count)
    held[0] = False
    columns = {"features": x, "label": y[:, 0] if y.shape[1:] == (1,) else y, "held": held}
    if weight is not None:
        weight[0], weight[held] = 1, 1
        columns["weight"] = weight
    partitions = random.multinomial(count, random.dirichlet(np.ones(up_to(5)))).tolist()
    rows = make_rows(partitions, **columns)

    plain = {"rate": one_of(0.01, 0.1), "epochs": up_to(3), "batch": up_to(count + 2)}
    plain |= {"clip": one_of(None, 0.2), "momentum": one_of(0.0, 0.8), "loss": loss}
    model = estimator(
        loss,
        model=network,
        optimizer=kit.sgd(plain["momentum"]),
        learningRate=plain["rate"],
        epochs=plain["epochs"],
        batchSize=plain["batch"],
        maxGradNorm=plain["clip"],
        weightCol="weight" if weight is not None else None,
        validationIndicatorCol="held" if held.any() else None,
        shuffle=plain["batch"] >= count and one_of(True, False),
        numWorkers=up_to(most_workers),
        accumulationSteps=one_of(1, 1, 2, 3),
        memoryLimit=one_of(None, "1k"),
        inferenceBatchSize=one_of(None, up_to(count)),
    ).fit(rows)

    plain["weight"] = None if weight is None else weight[~held]
    trained = model.getModel()
    expected = kit.train_plainly(network, x[~held], y[~held], **plain)
    assert_same_weights(kit.weights(trained), expected)
    column, scores = expected_scores(loss, kit.predict(trained, x))
    np.testing.assert_allclose(values(model.transform(rows), column), scores, atol=1e-5)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(n, marks=[pytest.mark.slow_on_keras] * (n > 2) + [pytest.mark.slow] * (n > 9))
        for n in range(CASES)
    ],
)
def test_on_up_to_three_workers(kit, estimator, seed):
    compare_with_plain(kit, estimator, seed, table, most_workers=3)


@pytest.mark.heavy
@pytest.mark.slow_on_keras
@pytest.mark.parametrize("seed", range(10_000, 10_000 + CASES // 10))
def test_through_spark(spark, kit, estimator, seed):
    compare_with_plain(kit, estimator, seed, partial(frame, spark), most_workers=2)
