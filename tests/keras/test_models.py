"""Each way of building a Keras model reaches the workers, and comes back from a save."""

from collections import OrderedDict

import keras
import numpy as np
import pytest
from keras import layers, ops

from spark_dl_ml import ConfigError, DataError, KerasEstimator, KerasModel
from spark_dl_ml._keras.forward import walk
from tests.dataframes import assert_same_weights, blobs, frame, run_script, values
from tests.kits.keras_kit import mlp, predict, weights
from tests.tables import table

pytestmark = [pytest.mark.keras, pytest.mark.any_backend]

X, Y = blobs(12)


def fit(rows, network, **params):
    return KerasEstimator(model=network, **{"loss": "mse", "epochs": 1, "verbose": 0} | params).fit(
        rows
    )


@pytest.fixture(scope="module")
def rows():
    return table(features=X, a=X[:, 0], b=X[:, 1], label=Y)


@pytest.mark.parametrize("as_dict", [pytest.param(False, marks=pytest.mark.slow), True])
def test_columns_go_to_the_inputs_of_their_name(rows, as_dict):
    b, rest, a = keras.Input((1,), name="b"), keras.Input((4,)), keras.Input((), name="a")
    joined = layers.Concatenate()([b, rest, layers.Reshape((1,))(a)])
    inputs = {"b": b, "rest": rest, "a": a} if as_dict else [b, rest, a]
    network = keras.Model(inputs, layers.Dense(1)(joined))
    kernel, bias = weights(network)
    expected = (np.c_[X[:, 1], X, X[:, 0]] @ kernel + bias)[:, 0]
    columns = ["features", "a", "b"]
    model = fit(rows, network, featuresCols=columns, learningRate=0.0)
    assert model.history[0]["loss"] == pytest.approx(((expected - Y) ** 2).mean(), rel=1e-5)
    for each in (model, KerasModel(model=network, featuresCols=columns, task="regression")):
        np.testing.assert_allclose(values(each.transform(rows), "prediction"), expected, atol=1e-5)


class Pair(keras.Model):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.left, self.right = layers.Dense(width), layers.Dense(width)

    def call(self, inputs):
        left, right = inputs
        return ops.sum(self.left(left) * self.right(right), axis=1)


class Single(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.out = layers.Dense(2), layers.Dense(1)

    def call(self, x):
        return self.out(self.first(x))


def test_a_subclass_gets_its_inputs_apart_or_joined(rows):
    apart = fit(
        rows, Pair, modelParams={"width": 3}, featuresCols=["a", "features"], weightCol="label"
    )
    expected = predict(apart.getModel(), X[:, :1], X)
    np.testing.assert_allclose(values(apart.transform(rows), "prediction"), expected, atol=1e-5)
    joined = fit(rows, Single(), featuresCols=["a", "b"])
    expected = predict(joined.getModel(), X[:, :2])[:, 0]
    np.testing.assert_allclose(values(joined.transform(rows), "prediction"), expected, atol=1e-5)


def test_a_subclass_keeps_its_arguments_or_is_refused(rows):
    class Net(keras.Model):
        def __init__(self, widths=(2,), rate=0.1, **kwargs):
            super().__init__(**kwargs)
            self.widths, self.drop = widths, layers.Dropout(rate)
            self.stack = keras.Sequential([layers.Dense(width) for width in (*widths, 1)])

        def call(self, x):
            return self.stack(self.drop(x))

    assert fit(rows, lambda: Net(rate=0.5)).getModel().drop.rate == 0.5
    network = Net([3, 5])
    network.compile("sgd", "mse")
    network.fit(X, Y, verbose=0)
    assert_same_weights(weights(KerasModel(model=network).getModel()), weights(network), 0)
    with pytest.raises(ConfigError, match="copy of this Net has other settings"):
        fit(rows, Net(rate=0.5))


def test_a_layer_that_was_frozen_in_a_subclass_stays_frozen(rows):
    network = Single()
    network(X)
    network.first.trainable = False
    trained = weights(fit(rows, network).getModel())
    assert_same_weights(trained[:2], weights(network)[:2], 0)
    assert not np.allclose(trained[2], weights(network)[2])


def test_lambdas_and_namesakes_each_keep_their_own_variables(rows):
    def scaling(factor):
        def scale(x):
            return x * factor

        return scale

    def relu(x):
        return x + 1

    shifts = [layers.Lambda(lambda x, by=by: x + by * X[0]) for by in (1, 2)]
    stack = [layers.Activation(f) for f in (scaling(2), "relu", scaling(-3), relu, lambda x: -x)]
    network = keras.Sequential([keras.Input((4,)), *shifts, *stack])
    scored = KerasModel(model=network).transform(rows)
    np.testing.assert_allclose(values(scored, "prediction"), predict(network, X), atol=1e-5)
    assert [shifts[0].function.__name__, stack[2].activation.__name__] == ["<lambda>", "scale"]


def test_what_is_used_by_name_alone_comes_from_custom_objects(rows):
    class ByName(layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.function = keras.saving.get_registered_object("tripled")

        def call(self, x):
            return self.function(x)

    def build():
        return keras.Sequential([ByName(), layers.Dense(1)])

    objects = {"tripled": lambda x: 3 * x, "far": lambda y, p: ops.abs(y - p)[:, 0]}
    with pytest.raises(ConfigError, match="ByName"):
        fit(rows, build)
    model = fit(rows, build, customObjects=objects, loss="far", task="regression")
    kernel, bias = weights(model.getModel())
    np.testing.assert_allclose(
        values(model.transform(rows), "prediction"), 3 * X @ kernel[:, 0] + bias, atol=1e-5
    )


def test_a_layer_without_a_config_is_explained(rows):
    class Opaque(layers.Layer):
        def __init__(self, table):
            super().__init__()

        def call(self, x):
            return x

    with pytest.raises(ConfigError, match="(?s)needs get_config.*Opaque"):
        fit(rows, keras.Sequential([Opaque(object()), layers.Dense(1)]))


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="only TensorFlow has strings")
def test_strings_reach_adapted_vocabularies(spark, tmp_path):
    texts = ["naïve good film", "bad film", "good good", "bad plot"] * 3
    cities = ["Århus", "Bern", "Cork"] * 4

    def build(adapt_to):
        words, lookup = layers.TextVectorization(output_sequence_length=3), layers.StringLookup()
        words.adapt(adapt_to)
        lookup.adapt(cities)
        text, city = keras.Input((), dtype="string"), keras.Input((1,), dtype="string")
        ids = layers.Concatenate()([words(text), lookup(city)])
        pooled = layers.GlobalAveragePooling1D()(layers.Embedding(9, 4)(ids))
        return keras.Model([text, city], layers.Dense(1, "sigmoid")(pooled))

    df = frame(spark, [12, 1], text=[*texts, None], city=[*cities, "x"], label=[1, 0] * 6 + [0])
    params = {"loss": "binary_crossentropy", "learningRate": 0.2, "epochs": 10, "batchSize": 11}
    with pytest.raises(DataError, match="'label' holds numbers, but goes into an input of strings"):
        fit(df, build(texts), featuresCols=["text", "label"], **params)
    with pytest.raises(DataError, match="'text' holds strings.*StringIndexer"):
        fit(df, mlp(1, 1), featuresCol="text")
    with pytest.warns(UserWarning, match="Dropped 1 of 13"):
        model = fit(
            df,
            build(texts),
            featuresCols=["text", "city"],
            handleInvalid="keep",
            numWorkers=2,
            **params,
        )
    model.save(tmp_path / "model")
    for loaded in (KerasModel.load(tmp_path / "model", net) for net in (None, build(["other"]))):
        assert [row.prediction for row in loaded.transform(df).collect()] == [1, 0] * 6 + [None]


HIDE = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == {!r} else find(name, *rest)
"""

TRAIN = """
    import os, sys
    from pyspark.sql import SparkSession

    spark = SparkSession.builder.master("local[1]").getOrCreate()
    os.environ["KERAS_BACKEND"] = sys.argv[2]  # Too late for the workers to inherit.

    import keras
    from keras import layers, ops
    from spark_dl_ml import KerasEstimator

    SHIFT = 0.5

    class Scaled(layers.Dense):
        def call(self, x):
            return SHIFT * super().call(x)

    @keras.saving.register_keras_serializable("mine")
    def bent(x):
        return ops.tanh(x) + SHIFT

    class Tilted(keras.Loss):
        def __init__(self, slope):
            super().__init__()
            self.slope = slope

        def call(self, y, p):
            return self.slope * ops.abs(y - p)[:, 0]

    class Above(keras.metrics.Mean):
        def __init__(self, level):
            super().__init__(name="above")
            self.level = level

        def update_state(self, y, p, sample_weight=None):
            super().update_state(ops.cast(y > self.level, "float32"))

    def gap(y, p):
        return ops.abs(y - p)

    net = keras.Sequential([Scaled(3, bent), layers.Lambda(lambda x: x + SHIFT), layers.Dense(1)])
    net.compile("adam", Tilted(3), metrics=[Above(2), gap])
    df = spark.range(4).selectExpr("id features", "id label")
    estimator = KerasEstimator(model=net, epochs=1, verbose=0, task="regression")
    model = estimator.fit(df)
    estimator.save(sys.argv[1] + "/estimator")
    model.save(sys.argv[1] + "/model")
    print(*(row.prediction for row in model.transform(df).collect()))
"""


@pytest.mark.slow
def test_a_scripts_code_runs_on_one_backend_alone_and_loads_on_the_other(
    spark, tmp_path, monkeypatch
):
    other = "torch" if keras.backend.backend() == "tensorflow" else "tensorflow"
    pytest.importorskip(other)
    # For the script and its workers, this process's backend is not installed.
    (tmp_path / "sitecustomize.py").write_text(HIDE.format(keras.backend.backend()))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("KERAS_BACKEND", raising=False)
    expected = list(map(float, run_script(tmp_path, TRAIN, tmp_path, other).split()))

    df = spark.range(4).selectExpr("id features", "id label")
    model = KerasModel.load(tmp_path / "model")
    assert values(model.transform(df), "prediction") == pytest.approx(expected, abs=1e-5)
    scores = model.getModel().evaluate(
        np.arange(4.0)[:, None], np.arange(4.0)[:, None], verbose=0, return_dict=True
    )
    gap = np.abs(np.arange(4) - expected).mean()
    assert scores == pytest.approx({"loss": 3 * gap, "above": 0.25, "gap": gap}, abs=1e-5)
    (record,) = KerasEstimator.load(tmp_path / "estimator").fit(df).history
    assert (record["loss"], record["above"]) == pytest.approx((3 * record["gap"], 0.25))


def test_another_backend_is_refused(rows, monkeypatch):
    from spark_dl_ml._keras import loading

    with pytest.raises(ConfigError, match="driver runs Keras on jax.*executorEnv"):
        loading.load("jax")
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(ConfigError, match="jax backend.*KERAS_BACKEND"):
        loading.load(None)


def test_a_nests_paths_are_those_of_keras():
    nest = {"b": [(1, None), (), "text"], "a": OrderedDict(z=np.ones(1), y={})}
    assert repr(walk(nest)) == repr(keras.tree.flatten_with_path(nest))
