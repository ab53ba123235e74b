"""Where the library has to guess, a wrong guess is an error, and no other model."""

import numpy as np
import pytest

from spark_dl_ml import ConfigError, DataError
from tests.dataframes import assert_same_weights, blobs, frame, softmax, values
from tests.tables import table

X, Y = blobs()
TWO_CLASSES = table(features=X, label=Y % 2)


def by_hand(ops, x):
    return ops.exp(x) / ops.sum(ops.exp(x), axis=1, keepdims=True)


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("loss", "width", "ending"),
    [
        ("binary", 1, lambda ops, x: ops.sigmoid(x)),
        ("binary", 1, lambda ops, x: ops.reshape(ops.sigmoid(x), [-1])),
        ("binary", 1, lambda ops, x: ops.clip(ops.sigmoid(x), 1e-6, 1 - 1e-6)),
        ("binary", 1, lambda ops, x: ops.sigmoid(x * 1e6)),
        ("binary", 2, lambda ops, x: ops.softmax(x, -1)[:, 1:]),
        ("classes", 2, lambda ops, x: ops.softmax(x, -1)),
        ("binary", 1, lambda ops, x: (ops.sigmoid(x) + ops.sigmoid(2 * x)) / 2),
        ("binary", 1, lambda ops, x: 1 - ops.sigmoid(x) * ops.sigmoid(2 * x)),
        ("binary", 3, lambda ops, x: ops.mean(ops.sigmoid(x), 1)),
        ("classes", 2, by_hand),
    ],
)
def test_probabilities_are_refused_by_a_loss_that_takes_logits(kit, estimator, loss, width, ending):
    advice = "'bce'|'nll'" if kit.NAME == "torch" else "from_logits=False"
    # After a further operation, Keras on TensorFlow cannot go back to the logits either.
    network = kit.linear_then(4, width, lambda ops, x: ending(ops, x) * 1)
    with pytest.raises(ConfigError, match=f"takes logits, but .* probabilities.*({advice})"):
        estimator(loss, model=network).fit(TWO_CLASSES)


@pytest.mark.parametrize(
    "ending",
    [
        lambda ops, x: ops.log_softmax(x, -1),
        pytest.param(lambda ops, x: x * ops.sigmoid(x), marks=pytest.mark.slow_on_keras),
    ],
)
def test_an_activation_that_leaves_logits_is_taken(rows, kit, estimator, ending):
    model = estimator(model=kit.linear_then(4, 3, ending)).fit(rows)
    expected = softmax(kit.predict(model.getModel(), X))
    np.testing.assert_allclose(values(model.transform(rows), "probability"), expected, atol=1e-6)


@pytest.mark.one_framework
def test_a_sigmoid_for_each_class_gives_probabilities_that_add_up(rows, kit):
    network = kit.mlp(4, 2, last="sigmoid")
    scored, output = (
        kit.Model(model=network, task="classification").transform(rows),
        kit.predict(network, X),
    )
    expected = output / output.sum(1, keepdims=True)
    np.testing.assert_allclose(values(scored, "probability"), expected, atol=1e-6)
    np.testing.assert_array_equal(values(scored, "prediction"), output.argmax(1))


@pytest.mark.one_framework
def test_labels_that_a_sigmoid_cannot_reach_are_refused(rows, kit, estimator):
    with pytest.raises(DataError, match="ends in a sigmoid.*from 0 to 2"):
        estimator("mse", model=kit.mlp(4, 1, last="sigmoid")).fit(rows)
    stretched = kit.linear_then(4, 1, lambda ops, x: 2 * ops.sigmoid(x / 100 - 1))
    estimator("mse", model=stretched).fit(rows)


@pytest.mark.one_framework
def test_one_hot_labels_without_their_last_class_are_refused(kit, estimator):
    net, labels = estimator(model=lambda num_classes: kit.mlp(4, num_classes)), Y.astype(int)
    net.fit(table(features=X, label=np.eye(3)[labels]))
    with pytest.raises(DataError, match="rows of zeros alone.*dropLast=False"):
        net.fit(table(features=X, label=np.eye(3, 2)[labels]))


def test_a_loss_for_probabilities_needs_an_output_that_stays_within_0_and_1(kit, estimator):
    net = estimator().setLoss("bce" if kit.NAME == "torch" else "binary_crossentropy")
    net.setModel(kit.linear_then(4, 1, lambda ops, x: 1 / (1 + ops.exp(-x)))).fit(TWO_CLASSES)
    with pytest.raises(ConfigError, match="takes probabilities, but the model returns values from"):
        net.setModel(kit.linear_then(4, 1, lambda _, x: x * 1e-2 + 0.5)).fit(TWO_CLASSES)


@pytest.mark.one_framework
@pytest.mark.parametrize("label", [1e9 + Y, 1e9 + 200 * Y, (1e9 + Y).astype(int)])
def test_a_label_that_float32_would_round_away_is_refused(kit, estimator, label):
    net = estimator("mse", model=kit.mlp(4, 1), learningRate=0.0)
    with pytest.raises(DataError, match="'label' varies too little around 1.*Subtract"):
        net.fit(table(features=X, label=label))
    net.fit(table(features=X, label=1e9 + 1e6 * Y))


@pytest.mark.any_backend
def test_an_output_whose_weights_reach_no_loss_is_refused(rows, kit, estimator):
    estimator(model=kit.linear_then(4, 3, lambda _, x: (x, 2 * x))).fit(rows)
    with pytest.raises(ConfigError, match="output '1' reaches no loss, so .*(bias|kernel)"):
        estimator(model=kit.two_heads()).fit(rows)


@pytest.mark.slow_on_keras
def test_a_label_goes_to_its_namesake_though_another_has_none(kit, estimator):
    rows = table(features=X, price=Y, other=Y)
    net = estimator(["mse", "classes"], model=kit.two_heads(["kind", "price"]))
    scored = net.setLabelCols(["price", "other"]).fit(rows).transform(rows)
    assert values(scored, "other_probability").shape == (60, 3)


def test_a_hook_under_another_name_is_warned_of(rows, kit, estimator):
    wrong, right = kit.WRONG_HOOK
    callback = type("Mine", (kit.Hooks,), {wrong: lambda *_: None})()
    with pytest.warns(UserWarning, match=f"Mine has a method {wrong}.*Did you mean '{right}'"):
        estimator(callbacks=[callback]).fit(rows)


@pytest.mark.any_backend
def test_early_stopping_must_be_told_which_way_is_better(rows, kit, estimator):
    def stopped(metric, monitor, **params):
        net = estimator(metrics=[metric], earlyStoppingMetric=monitor, earlyStoppingPatience=9)
        return kit.weights(
            net.setParams(epochs=4, learningRate=0.05, **params).fit(rows).getModel()
        )

    with pytest.raises(ConfigError, match="'hits', which does not say.*greaterIsBetter"):
        stopped(kit.share_right(), "hits")
    best = stopped("accuracy", "accuracy")
    assert_same_weights(stopped(kit.share_right(), "hits", greaterIsBetter=True), best)
    with pytest.raises(ConfigError, match="'my_accuracy', which does not say"):
        stopped(kit.share_right("MyAccuracy"), "my_accuracy")
    assert not np.allclose(stopped("accuracy", "accuracy", greaterIsBetter=False)[0], best[0])


@pytest.mark.one_framework
@pytest.mark.parametrize(
    ("shape", "keeps_order"),
    [(shape, True) for shape in ([8, 3], [2, 12], [24], [1, 2, 2, 2, 3])]
    + [(shape, False) for shape in ([3, 2, 4], [2, 3, 4], [6, 4])],
)
def test_a_reshape_may_join_or_split_axes_but_not_mix_them(kit, shape, keeps_order):
    cubes = np.arange(48.0).reshape(2, 2, 4, 3)
    model = kit.Model(model=kit.scale(*shape), inputShapes=[shape])
    if keeps_order:
        found = values(model.transform(table(features=cubes)), "prediction")
        np.testing.assert_array_equal(found, cubes.reshape(2, -1))
    else:
        with pytest.raises(DataError, match=rf"\[2, 4, 3\] per row.*{str(shape)[1:-1]}.*scramble"):
            model.transform(table(features=cubes))


def test_classes_on_another_axis_are_named_as_the_cause(kit, estimator):
    shape = [-1, 4, 3] if kit.NAME == "torch" else [-1, 3, 4]
    network = kit.linear_then(4, 12, lambda ops, x: ops.reshape(x, shape))
    with pytest.raises(DataError, match="has its classes on axis.*Transpose"):
        estimator(model=network).fit(table(features=X, label=np.zeros((60, 4), int)))


@pytest.mark.one_framework
@pytest.mark.any_spark
def test_an_infinite_logit_wins_and_a_tie_or_a_nan_is_invalid(spark, kit):
    network = kit.linear_then(3, 3, lambda ops, x: ops.exp(x) - ops.exp(-x) * (x > -200))
    network.load_state_dict({"weight": network.weight.new(np.eye(3)), "bias": network.bias * 0})
    df = frame(spark, features=np.array([[0, 99, 1], [-99, 0, 1], [99, 99, 0], [0, -999, 1.0]]))
    model = kit.Model(model=network, task="classification", handleInvalid="keep")
    first, second, *undecided = model.transform(df).collect()
    assert (first.prediction, list(first.probability), second.prediction) == (1, [0, 1, 0], 2)
    assert [(row.prediction, row.probability) for row in undecided] == [(None, None)] * 2
    with pytest.raises(Exception, match="returns NaN, or infinity for several classes"):
        model.setHandleInvalid("error").transform(df).collect()


@pytest.mark.one_framework
@pytest.mark.parametrize(
    "labels", [[0, 1, 2e6], [0, 1, 2e9], [0, 2e6, 2e6 + 1], [*range(30_000), 2e9]]
)
def test_a_stray_label_does_not_size_the_network(kit, estimator, labels):
    rows = table(features=np.ones((len(labels), 4)), label=np.array(labels, float))
    with pytest.raises(DataError, match=f"'label' holds {int(labels[-1])}, so the model would get"):
        estimator(model=lambda num_classes: kit.mlp(4, num_classes)).fit(rows)


@pytest.mark.slow_on_keras
def test_a_builder_is_told_the_kind_that_its_loss_has(rows, kit, estimator):
    def build(data_summary):
        (label,) = data_summary["labels"]
        told.append((label["kind"], label["outputs"], label["link"]))
        return kit.mlp(4, label["outputs"])

    told = []
    estimator(model=build).fit(rows)
    assert told == [("classes", 3, "logits")]
    own = kit.loss_of(lambda ops, output, label: ops.abs(output - label))
    with pytest.raises(ConfigError, match="does not say what label column 'label' holds"):
        estimator(own, model=build).fit(rows)
