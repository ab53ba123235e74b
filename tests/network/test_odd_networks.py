"""Networks whose outputs depend on the size of a batch, or on the length of its rows."""

import numpy as np
import pytest

from spark_dl_ml import ConfigError, EnsembleModel
from spark_dl_ml.preprocess import PadSequences
from tests.dataframes import assert_same_weights, blobs, values
from tests.tables import table

X, Y = blobs(24)
PLAIN = {"optimizer": "sgd", "learningRate": 0.1, "shuffle": False, "batchSize": 4}
SEQUENCES = [[1], [2, 3, 4], [4, 1], [0, 1, 2, 3, 4], [3, 3, 3], [2]]


@pytest.mark.any_backend
def test_a_network_for_one_batch_size_trains_and_scores_any_number_of_rows(kit, estimator):
    model = estimator(model=kit.for_four_rows(), **PLAIN).fit(table(features=X, label=Y))
    expected = kit.train_plainly(kit.for_four_rows(), X, Y, rate=0.1, epochs=1, batch=4)
    assert_same_weights(kit.weights(model.getModel()), expected)
    network = model.getModel()
    outputs = np.vstack([kit.predict(network, X[start : start + 4]) for start in (0, 4)])
    for scorer in (
        model,
        kit.Model(model=model.getModel(), inferenceBatchSize=4, task="classification"),
    ):
        found = values(scorer.transform(table([6], features=X[:6])), "rawPrediction")
        np.testing.assert_allclose(found, outputs[:6], atol=1e-5)


def test_a_last_batch_that_it_cannot_take_is_refused_on_the_driver(kit, estimator):
    with pytest.raises(ConfigError, match="batches of 4 rows, but not one of 2.*multiple of"):
        estimator(model=kit.for_four_rows(), **PLAIN).fit(table(features=X[:22], label=Y[:22]))


def test_an_output_of_batch_by_batch_is_refused_on_the_driver(rows, kit, estimator):
    network = kit.linear_then(4, 3, lambda ops, x: ops.matmul(x, ops.swapaxes(x, 0, 1)))
    loss = kit.loss_of(lambda ops, output, _: ops.mean(output))
    with pytest.raises(ConfigError, match=r"\[5, 5\] for 5 rows and \[7, 7\] for 7.*in the loss"):
        estimator(loss, model=network).fit(rows)


@pytest.mark.any_backend
@pytest.mark.parametrize("batch", [None, 2])
def test_an_output_per_token_comes_without_its_padding(kit, batch):
    network, rows = kit.per_token(), table([4, 2], features=SEQUENCES)
    (by_id,) = kit.weights(network)
    model = kit.Model(model=network, preprocess=PadSequences(), inferenceBatchSize=batch)
    for scorer in (model, EnsembleModel(models=[model, model])):
        for row in scorer.transform(rows).collect():
            np.testing.assert_allclose(row.prediction, by_id[row.features].ravel())
    padded = model.setPreprocess(PadSequences(length=6)).transform(rows)
    assert values(padded, "prediction").shape == (6, 12)


@pytest.mark.one_framework
def test_an_output_per_token_trains_with_a_loss_of_ones_own(kit, estimator):
    loss = kit.loss_of(lambda ops, output, label: ops.mean(output**2))
    net = estimator(loss, model=kit.per_token(), preprocess=PadSequences(), batchSize=2, epochs=2)
    first, second = net.fit(table(features=SEQUENCES, label=[0] * 6)).history
    assert second["rows"] == first["rows"] == 6


@pytest.mark.one_framework
def test_texts_of_equal_size_get_an_output_for_each_of_their_own_tokens(kit):
    def tokenize(columns):
        return PadSequences()([[len(word) for word in t.split()] for t in columns["features"]])

    model = kit.Model(model=kit.per_token(), preprocess=tokenize)
    scored = model.transform(table([3], features=["ab cd", "a b c", "abc d"]))
    assert [len(row.prediction) for row in scored.collect()] == [4, 6, 4]
