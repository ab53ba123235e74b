"""`preprocess` as a dict, labels that it makes, and nulls that reach it."""

import datetime

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import Vectors

from spark_dl_ml import ConfigError, DataError
from spark_dl_ml.preprocess import PadSequences
from tests.dataframes import assert_same_weights, blobs, values
from tests.tables import table

X, Y = blobs(30)
NAMES = [["cat", "dog", "eel"][int(each)] for each in Y]
SGD = {"optimizer": "sgd", "learningRate": 0.1, "batchSize": 10, "shuffle": False}


def numbered(names):
    return np.array([["cat", "dog", "eel"].index(name) for name in names])


@pytest.mark.slow_on_keras
def test_columns_without_a_function_take_the_usual_conversion(kit, estimator):
    user, item = np.arange(30) + 2**40, np.arange(30) % 5
    columns = {"user": user, "a": X[:, 0], "b": item > 2, "label": Y}
    net = estimator(
        "mse", model=kit.recommender(), featuresCols=["user", "item", ["a", "b"]], **SGD
    )
    plain_rows, rows = table(item=item, **columns), table(item=list(map(str, item)), **columns)
    plain = net.fit(plain_rows)
    model = net.setPreprocess({"item": lambda texts: np.array(texts).astype(int)[:, None]}).fit(
        rows
    )
    assert_same_weights(kit.weights(model.getModel()), kit.weights(plain.getModel()), 0)
    np.testing.assert_allclose(
        *(values(m.transform(r), "prediction") for m, r in ((model, rows), (plain, plain_rows)))
    )


@pytest.mark.parametrize(
    "params",
    [
        {"labelCol": "name", "preprocess": {"name": numbered}},
        {
            "labelCol": "name",
            "preprocess": lambda c: (
                {0: c["features"]} | ({"name": numbered(c["name"])} if "name" in c else {})
            ),
        },
        {
            "featuresCols": ["features", "y"],
            "preprocess": lambda c: {0: c["features"], "label": c["y"]},
        },
    ],
    ids=["dict", "function", "from_features"],
)
@pytest.mark.slow_on_keras
def test_preprocess_makes_the_label(kit, estimator, params):
    model = estimator(**SGD | params).fit(table(features=X, name=NAMES, y=Y))
    plain = kit.train_plainly(kit.mlp(4, 8, 3), X, Y, rate=0.1, epochs=1, batch=10)
    assert_same_weights(kit.weights(model.getModel()), plain)
    scored = model.transform(table(features=X, y=-Y))
    assert (
        values(scored, "prediction").tolist() == kit.predict(model.getModel(), X).argmax(1).tolist()
    )


@pytest.mark.one_framework
@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"preprocess": {"featurs": abs}}, "Did you mean 'features'"),
        ({"preprocess": lambda c: c["features"]}, "'label', which does not exist.*returns no dict"),
        (
            {"labelCol": "name", "preprocess": lambda c: c["features"]},
            "StringIndexer.*return 'name'",
        ),
        ({"labelCol": "name", "preprocess": PadSequences()}, "StringIndexer"),
        (
            {
                "labelCol": "name",
                "preprocess": lambda c: {0: c["features"], "name": numbered(c["name"])},
            },
            "without the labels",
        ),
        (
            {"labelCol": "name", "preprocess": {"name": numbered}, "model": lambda num_classes: 0},
            "modelParams",
        ),
        ({"handleInvalid": "pass"}, "preprocess, which is not set"),
    ],
)
def test_what_cannot_work_is_refused(estimator, params, words):
    with pytest.raises((ConfigError, DataError), match=words):
        estimator(**params).fit(table(features=X, name=NAMES))


def missing(columns):
    """A flag for each column that is null, in the way that the guide says."""
    flags = [
        np.isnan(columns[name]).reshape(len(columns[name]), -1).all(1)
        for name in ("n", "flag", "vector")
    ]
    flags += [[cell is None for cell in columns[name]] for name in ("text", "steps")]
    return np.column_stack([*flags, np.isnat(columns["day"])]).astype(float)


@pytest.mark.one_framework
@pytest.mark.any_spark
def test_nulls_pass_to_preprocess(spark, kit, estimator, either_udf):
    whole = [3, True, Vectors.dense(1, 2), "a", [1, 2], datetime.date(2020, 1, 1)]
    holes = [
        [None if place == row else cell for place, cell in enumerate(whole)] for row in range(7)
    ]
    names = ["n", "flag", "vector", "text", "steps", "day"]
    schema = spark.createDataFrame([[*whole, 0.0]], [*names, "label"]).schema
    rows = spark.createDataFrame(
        [[*cells, row % 3 * 1.0] for row, cells in enumerate(holes)], schema
    ).coalesce(1)
    net = estimator(
        model=kit.mlp(6, 3), featuresCols=names, preprocess=missing, handleInvalid="pass", **SGD
    )
    model = net.fit(rows)
    plain = kit.train_plainly(
        kit.mlp(6, 3), np.eye(7, 6, dtype=np.float32), np.arange(7) % 3, rate=0.1, epochs=1
    )
    assert_same_weights(kit.weights(model.getModel()), plain)
    expected = kit.predict(model.getModel(), np.eye(7, 6, dtype=np.float32))
    np.testing.assert_allclose(values(model.transform(rows), "rawPrediction"), expected, atol=1e-5)
    served = model.predict(pd.DataFrame(holes, columns=names))["rawPrediction"].tolist()
    np.testing.assert_allclose(served, expected, atol=1e-5)
    with pytest.raises(DataError, match="'label' holds a null"):
        net.fit(rows.selectExpr(*names, "nullif(label, 1) label"))


def test_a_cut_keeps_the_first_or_the_last_steps():
    rows = [[1, 2, 3], [4], None]
    assert PadSequences(2)(rows)[0].tolist() == [[1, 2], [4, 0], [0, 0]]
    assert PadSequences(2, keep="last")(rows)[0].tolist() == [[2, 3], [4, 0], [0, 0]]
    with pytest.raises(ConfigError, match="needs a length"):
        PadSequences(keep="last")
