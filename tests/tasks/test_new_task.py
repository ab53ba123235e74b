"""The task that CONTRIBUTING.md shows works, with no change to any other file."""

import re
import sys
from textwrap import dedent

import numpy as np
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel

import spark_dl_ml
from spark_dl_ml import _tasks
from spark_dl_ml._ml.params import stubs
from tests.dataframes import frame
from tests.pages import ROOT
from tests.tables import table

pytest.importorskip("torch")

X = np.linspace(0, 1, 200)[:, None]
Y = 10 * X[:, 0]


@pytest.fixture
def capped(tmp_path, monkeypatch):
    section = (ROOT / "CONTRIBUTING.md").read_text().partition("## Adding a task")[2]
    code = dedent(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    (tmp_path / "capped.py").write_text(code)
    monkeypatch.setattr(_tasks, "__path__", [*_tasks.__path__, str(tmp_path)])
    for name in re.findall(r"stubs\.(\w+)", code):  # As `make params` would.
        monkeypatch.setattr(stubs, name, type(name, (), {}), raising=False)
    yield spark_dl_ml.CappedRegressor
    del sys.modules["spark_dl_ml._tasks.capped"], _tasks.capped


def test_its_params_reach_the_fit_and_the_model(capped):
    assert {"CappedRegressor", "CappedRegressorModel"} <= set(spark_dl_ml.__all__)
    rows = table(x=X, y=Y)
    model = capped(featuresCol="x", labelCol="y", predictionCol="p", cap=5, epochs=200).fit(rows)
    assert isinstance(model, spark_dl_ml.CappedRegressorModel)
    for cap, each in ((5, model), (8, model.copy({model.cap: 8}))):
        predicted = [row.p for row in each.transform(rows).collect()]
        assert max(predicted) == cap
        np.testing.assert_allclose(predicted, np.minimum(Y, cap), atol=0.5)


def test_it_is_tuned_in_a_pipeline_and_saved(capped, spark, tmp_path):
    df, stage, path = frame(spark, features=X, label=Y), capped(epochs=5), str(tmp_path / "saved")
    tuned = CrossValidator(
        estimator=Pipeline(stages=[stage]),
        estimatorParamMaps=[{stage.cap: 1.0}, {stage.cap: 9.0}],
        evaluator=RegressionEvaluator(),
        numFolds=2,
    ).fit(df)
    tuned.save(path)
    loaded = CrossValidatorModel.load(path)
    assert loaded.bestModel.stages[0].getCap() == 9
    assert loaded.getEstimator().getStages()[0].getEpochs() == 5
    assert loaded.transform(df).collect() == tuned.transform(df).collect()
