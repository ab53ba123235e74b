import numpy as np
import pytest

from spark_dl_ml import ConfigError, EnsembleModel
from tests.dataframes import blobs, frame, softmax, values

X = blobs(20)[0]


@pytest.mark.slow_on_keras
def test_probabilities_are_averaged_in_one_pass_and_after_loading(spark, kit, tmp_path):
    df = frame(spark, features=X, half=X[:, :2])
    networks = [kit.mlp(4, 3), kit.mlp(2, 3, seed=1), kit.mlp(4, 3, seed=2, last="softmax")]
    columns = ["features", "half", "features"]
    models = [
        kit.Model(model=network, task="classification", featuresCol=column)
        for network, column in zip(networks, columns, strict=True)
    ]
    each = [kit.predict(n, x) for n, x in zip(networks, (X, X[:, :2], X), strict=True)]
    expected = (softmax(each[0]) + softmax(each[1]) + each[2]) / 3
    EnsembleModel(models=models, predictionCol="vote").save(tmp_path / "saved")
    scored = EnsembleModel.load(tmp_path / "saved").transform(df)
    np.testing.assert_allclose(values(scored, "probability"), expected, atol=1e-6)
    assert values(scored, "vote").tolist() == expected.argmax(axis=1).tolist()
    assert scored._jdf.queryExecution().executedPlan().toString().count("EvalPython") == 1


@pytest.mark.one_framework
def test_a_row_is_invalid_if_it_is_so_for_any_model(spark, kit):
    df = frame(spark, a=[1.0, None, 3.0, 4.0], b=[3.0, 2.0, None, 8.0]).coalesce(1)
    models = [kit.Model(model=kit.scale(1), task="regression", featuresCol=name) for name in "ab"]
    scored = EnsembleModel(models=models, handleInvalid="keep").transform(df)
    assert [row.prediction for row in scored.collect()] == [2, None, None, 6]


@pytest.mark.one_framework
def test_models_must_have_the_same_outputs(df, kit):
    def wrapped(classes, **params):
        return kit.Model(model=kit.mlp(4, classes), task="classification", **params)

    for models, message in [
        ([], "has no models"),
        ([wrapped(3), df], r"models\[1\] is a DataFrame"),
        ([wrapped(3), wrapped(3).setTask("raw")], "gives classification.*gives raw"),
        (
            [kit.Model(model=kit.two_heads(list(k)), inputShapes=[[4]]) for k in ("ab", "ac")],
            "b_raw",
        ),
        ([wrapped(n, inputShapes=[[4]]) for n in (2, 3)], "classification of 2.*of 3"),
    ]:
        with pytest.raises(ConfigError, match=message):
            EnsembleModel(models=models).transform(df)
