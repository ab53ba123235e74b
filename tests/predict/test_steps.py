"""`predictStep`, `outputSchema`, `outputLayer` and `predict`."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import Vectors, VectorUDT

from spark_dl_ml import ConfigError, DataError, EnsembleModel
from spark_dl_ml.preprocess import PadSequences
from tests.dataframes import blobs, frame, softmax, values
from tests.tables import table

X, Y = blobs(9)
ROWS = table(features=X, label=Y)


def describing(model, x):
    rows = np.asarray(model(x))
    best = rows.argmax(1).tolist()
    return {
        "name": [["zero", "one", None][each] for each in best],
        "ranks": [None if each == 2 else list(range(each)) for each in best],
        "best": [{"index": each, "word": str(each)} for each in best],
        "score": model(x)[:, :1],
        "grid": rows[:, None, :],
    }


@pytest.mark.slow_on_keras
@pytest.mark.any_spark
def test_a_step_returns_columns_of_any_type_after_a_save(
    spark, kit, estimator, either_udf, tmp_path
):
    schema = "name string, ranks array<int>, best struct<index:long,word:string>, "
    schema += "score double, grid array<array<float>>"
    net = estimator(predictStep=describing, outputSchema=schema, learningRate=0.1, epochs=20)
    net.setHandleInvalid("keep").fit(ROWS).save(tmp_path / "model")
    model = kit.Model.load(tmp_path / "model")
    scored = model.transform(frame(spark, features=[*X.tolist(), None]))
    assert scored.drop("features").schema == spark.createDataFrame([], schema).schema
    *rows, invalid = scored.drop("features").collect()
    expected = describing(lambda x: kit.predict(model.getModel(), x), X)
    assert set(expected["name"]) == {"zero", "one", None}
    assert [(r.name, r.ranks, r.best.asDict()) for r in rows] == list(
        zip(*list(expected.values())[:3], strict=True)
    )
    np.testing.assert_allclose([r.score for r in rows], expected["score"][:, 0], atol=1e-5)
    np.testing.assert_allclose([r.grid for r in rows], expected["grid"], atol=1e-5)
    assert set(invalid) == {None}
    assert model.predict(pd.DataFrame({"features": list(X)}))["name"].tolist() == expected["name"]


@pytest.mark.slow_on_keras
@pytest.mark.one_framework
@pytest.mark.parametrize(
    ("step", "schema", "words"),
    [
        (lambda m, x: m(x), "string", r"float32 \[5, 3\], but outputSchema is 'string'"),
        (lambda m, x: ["ab"] * len(x), "array<string>", "An entry is string"),
        (lambda m, x: m(x)[:, 0] / 7.3, "int", "truncated"),
        (lambda m, x: [2**40] * len(x), "int", "not in range"),
        (lambda m, x: m(x)[0], "double", "an entry for each row"),
        (lambda m, x: {"a": m(x)[:, 0]}, "a double, b double", r"a dict of \['a', 'b'\]"),
        (lambda m, x: m(x), "strng", "outputSchema cannot be 'strng'"),
        (lambda m, x: m(x), "map<int,int>", "takes integers"),
        (None, "string", "predictStep is not"),
    ],
)
def test_what_does_not_fit_the_schema_is_refused_on_the_driver(
    spark, kit, estimator, no_staging, step, schema, words
):
    params = {"predictStep": step, "outputSchema": schema, "inputShapes": [[4]]}
    with pytest.raises(ConfigError, match=words):
        estimator(**params).fit(ROWS)
    with pytest.raises(ConfigError, match=words):
        kit.Model(model=kit.mlp(4, 3), **params).transform(frame(spark, features=X))


@pytest.mark.one_framework
def test_steps_cannot_be_averaged(kit):
    model = kit.Model(model=kit.mlp(4, 3), predictStep=lambda m, x: m(x))
    np.testing.assert_allclose(
        values(model.transform(ROWS), "prediction"), kit.predict(kit.mlp(4, 3), X), atol=1e-5
    )
    with pytest.raises(ConfigError, match="cannot be averaged"):
        EnsembleModel(models=[model, model]).transform(ROWS)


@pytest.mark.slow_on_keras
@pytest.mark.any_spark
def test_an_inner_layer_gives_a_vector(spark, kit, either_udf):
    network, name, layer = kit.with_a_named_layer()
    model, rows = kit.Model(model=network, outputLayer=name), frame(spark, features=X)
    scored = model.transform(rows)
    assert scored.schema["prediction"].dataType == VectorUDT()
    np.testing.assert_allclose(values(scored, "prediction"), kit.predict(layer, X), atol=1e-5)
    assert values(model.setOutputLayer(None).transform(rows), "prediction").shape == (9, 3)
    with pytest.raises(ConfigError, match="outputLayer is 'none', which model lacks"):
        model.setOutputLayer("none").transform(rows)


@pytest.mark.any_backend
def test_predict_scores_a_pandas_frame(kit, estimator):
    model = estimator().setHandleInvalid("skip").fit(ROWS)
    cells = [Vectors.dense(X[0]), X[1], X[2].tolist(), None]
    scored = model.predict(pd.DataFrame({"features": cells, "other": 1}, index=[7, 5, 3, 1]))
    assert (list(scored.index), list(scored.columns)) == (
        [7, 5, 3, 1],
        ["rawPrediction", "probability", "prediction"],
    )
    expected = softmax(kit.predict(model.getModel(), X[:3]))
    np.testing.assert_allclose(scored["probability"][:3].tolist(), expected, atol=1e-5)
    assert scored["prediction"].tolist() == [*expected.argmax(1), None]
    assert len(model.predict(pd.DataFrame({"features": []}))) == 0

    network, name, layer = kit.with_a_named_layer()
    wrapped = kit.Model(model=network, featuresCols=list("abcd"), outputLayer=name)
    codes = wrapped.predict(pd.DataFrame(X, columns=list("abcd")))["prediction"]
    np.testing.assert_allclose(codes.tolist(), kit.predict(layer, X), atol=1e-5)
    with pytest.raises(DataError, match="no column '[abcd]'"):
        wrapped.predict(pd.DataFrame({"x": [1]}))


@pytest.mark.one_framework
def test_predict_cuts_off_no_fraction(kit):
    net = kit.Estimator(model=kit.mlp(1, 1), loss="mse", featuresCol="n", epochs=1, verbose=0)
    model = net.fit(table(n=np.arange(9), label=np.arange(9.0)))
    whole = model.predict(pd.DataFrame({"n": [2.0]}))["prediction"]
    assert whole.tolist() == pytest.approx(kit.predict(model.getModel(), np.float32([[2]]))[0])
    with pytest.raises(DataError, match="'n' takes whole numbers.*1.7"):
        model.predict(pd.DataFrame({"n": [1.7]}))


SEQUENCES = [[1.0] * length for length in (2, 9, 1, 8, 2, 9, 1, 8)]


@pytest.mark.one_framework
def test_a_step_gets_rows_of_like_length(kit):
    def widths(_, batch):
        return [str(batch[1].shape[1])] * len(batch[1])

    model = kit.Model(model=kit.mlp(1, 1), preprocess=PadSequences(), inferenceBatchSize=2)
    model.setParams(predictStep=widths, outputSchema="string")
    scored = model.predict(pd.DataFrame({"features": SEQUENCES}))
    assert scored["prediction"].tolist() == [str(len(row)) for row in SEQUENCES]


@pytest.mark.one_framework
def test_a_step_that_ignores_padding_is_sorted_and_still_padded(kit):
    def lengths(_, batch):
        mask = np.asarray(batch[1])
        return np.stack([mask.sum(1), np.full(len(mask), mask.shape[1] * 1e-6)], axis=1)

    model = kit.Model(model=kit.mlp(1, 1), preprocess=PadSequences(), inferenceBatchSize=4)
    scored = model.setPredictStep(lengths).predict(pd.DataFrame({"features": SEQUENCES}))
    found = np.array(scored["prediction"].tolist())
    assert found[:, 0].tolist() == list(map(len, SEQUENCES))
    assert (found[:, 1] * 1e6).round().tolist() == [2, 9] * 4


@pytest.mark.one_framework
@pytest.mark.parametrize("step", [lambda _, batch: batch[0], lambda _, batch: batch[0][:, -1:]])
def test_a_step_that_sees_padding_gets_none(kit, step):
    model = kit.Model(model=kit.mlp(1, 1), preprocess=PadSequences(), predictStep=step)
    scored = model.predict(pd.DataFrame({"features": SEQUENCES}))["prediction"].tolist()
    assert scored == [step(None, [np.array([row])])[0].tolist() for row in SEQUENCES]
