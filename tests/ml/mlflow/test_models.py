import io
import json
import re
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.pyfunc.scoring_server import predictions_to_json
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import StandardScaler
from pyspark.ml.functions import vector_to_array

import spark_dl_ml
from spark_dl_ml import ConfigError, TabularClassifier
from tests.dataframes import blobs, frame, values
from tests.ml.mlflow.servers import running
from tests.tables import table
from tests.tasks.customers import QUICK, customers

pytestmark = pytest.mark.heavy

X = blobs()[0]
COLUMNS = ["rawPrediction", "probability", "prediction"]


def assert_same_columns(found, scored):
    assert list(found.columns) == COLUMNS
    for name in COLUMNS:
        np.testing.assert_allclose(found[name].tolist(), values(scored, name), atol=1e-6)


@contextmanager
def served_without_spark(uri, folder):
    def ask(records, as_csv=False):
        body = json.dumps({"dataframe_records": records}, default=lambda time: time.isoformat())
        body = pd.DataFrame(records).to_csv(index=False) if as_csv else body
        headers = {"Content-Type": "text/csv" if as_csv else "application/json"}
        request = Request(f"{url}/invocations", body.encode(), headers)
        return pd.DataFrame(json.load(urlopen(request))["predictions"])

    (folder / "pyspark.py").write_text("raise ImportError('There is no Spark here.')")
    serve = "models", "serve", f"--model-uri={uri}", "--env-manager=local"
    with running(*serve, PYTHONPATH=str(folder)) as url:
        yield ask


@pytest.mark.slow
def test_a_registered_model_is_served_without_spark(df, kit, estimator, run, tmp_path):
    model = estimator(preprocess=lambda columns: columns["features"] / 2).fit(df)
    model.logModel("net", registered_model_name=kit.NAME)
    uri = f"models:/{kit.NAME}/1"
    pins = Path(mlflow.pyfunc.get_model_dependencies(uri)).read_text()
    assert re.search(rf"^{kit.NAME}==\d", pins, re.MULTILINE)
    assert "spark" not in pins

    with served_without_spark(uri, tmp_path) as ask:
        found = ask([{"features": row} for row in X.tolist()])
    assert_same_columns(found, model.transform(df))


def test_raw_json_rows_are_served_with_class_names(run, tmp_path):
    columns = customers(100) | {"shop": [None, 2**40, 7, 7] * 25, "open": [True, None] * 50}
    columns["at"] = [datetime(2024, 3, 1, hour % 24, tzinfo=timezone.utc) for hour in range(100)]
    model = TabularClassifier(**QUICK, categoricalCols=["shop"]).fit(rows := table(**columns))
    assert mlflow.get_run(run.info.run_id).data.params["batchSize"] == "64"
    columns["at"] = [each.astimezone(timezone(timedelta(hours=9))) for each in columns["at"]]
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    with served_without_spark(model.logModel("churn").model_uri, tmp_path) as ask:
        found, alone, of_csv = ask(records), ask(records[:1]), ask(records, as_csv=True)
        with pytest.raises(HTTPError) as refused:
            ask([records[0] | {"spend": "much"}])
        assert "'spend' held numbers in fit" in refused.value.read().decode()
    scored = model.transform(rows)
    assert found.predictedLabel.tolist() == values(scored, "predictedLabel").tolist()
    np.testing.assert_allclose(found.probability.tolist(), values(scored, "probability"), atol=1e-6)
    np.testing.assert_allclose(of_csv.probability.tolist(), found.probability.tolist(), atol=1e-6)
    assert alone.probability[0] == pytest.approx(found.probability[0], abs=1e-6)


@pytest.mark.one_framework
def test_a_logged_model_is_a_spark_udf(spark, df, estimator, run):
    model = estimator().fit(df)
    udf = mlflow.pyfunc.spark_udf(spark, model.logModel("net").model_uri)
    found = df.select(udf(vector_to_array("features")).alias("out")).select("out.*").toPandas()
    assert_same_columns(found, model.transform(df))


@pytest.mark.one_framework
def test_a_wrapped_network_takes_the_columns_of_a_dataframe(spark, kit, run):
    def prepare(columns):
        days = columns["at"].astype("datetime64[D]").astype(int) % 7
        sizes = [[len(cell) for cell in columns[name]] for name in ("word", "blob", "ids")]
        return np.column_stack([days, *sizes, columns["n"], [p["x"] for p in columns["point"]]])

    given = {
        "at": [datetime(2024, 3, day, 12) for day in (1, 2, 3)],
        "word": ["a", "bcd", None],
        "blob": [b"\0\1", b"", b"x"],
        "ids": [[1, 2, 3], [4], None],
        "n": [1, 2, 3],
    }
    df = frame(spark, **given).selectExpr("*", "named_struct('x', n / 2) point")
    model = kit.Model(model=kit.mlp(6, 2), task="classification", handleInvalid="skip")
    model.setParams(featuresCols=df.columns, preprocess=prepare)
    with pytest.raises(ConfigError, match=r"logModel\(name, dataset\)"):
        model.logModel("net")
    loaded = mlflow.pyfunc.load_model(model.logModel("net", df).model_uri)
    found = loaded.predict(pd.DataFrame(given | {"point": [{"x": n / 2} for n in given["n"]]}))
    assert_same_columns(found[:2], model.transform(df))
    assert found.iloc[2].isna().all()


@pytest.mark.one_framework
def test_mlflows_spark_flavor_holds_a_pipeline_with_our_stage(df, estimator, run, tmp_path):
    scaler = StandardScaler(inputCol="features", outputCol="x")
    model = Pipeline(stages=[scaler, estimator(featuresCol="x")]).fit(df)
    options = {"pip_requirements": [], "dfs_tmpdir": str(tmp_path)}
    uri = mlflow.spark.log_model(model, "pipeline", **options).model_uri
    loaded = mlflow.spark.load_model(uri, dfs_tmpdir=str(tmp_path))
    assert loaded.transform(df).collect() == model.transform(df).collect()


def test_format_version_1_is_served():
    served = spark_dl_ml._load_pyfunc(Path(__file__).parents[2] / "fixtures" / "pyfunc_v1")
    found = served.predict(pd.DataFrame({"features": [[1.0, 1.0], [2.0, -1.0]]}))
    # The network gives [3.5, -1] and [0.5, 10], and two logits are centred.
    assert found["rawPrediction"].tolist() == [[2.25, -2.25], [-4.75, 4.75]]
    assert found["prediction"].tolist() == [0, 1]


def test_format_version_2_is_served():
    served = spark_dl_ml._load_pyfunc(Path(__file__).parents[2] / "fixtures" / "pyfunc_v2")
    found = served.predict(pd.DataFrame({"x": [[1.0, 2.0], [4.0, 0.0]]}))
    assert found["total"].tolist() == [[-21], [-4]]


@pytest.mark.one_framework
def test_a_served_null_is_null_and_a_missing_column_is_an_error(rows, estimator, run):
    logged = estimator(handleInvalid="keep").fit(rows).logModel("net")
    served, output = mlflow.pyfunc.load_model(logged.model_uri), io.StringIO()
    predictions_to_json(served.predict(pd.DataFrame({"features": [[1.0] * 4, None]})), output)
    first, second = json.loads(output.getvalue())["predictions"]
    assert first["prediction"] in (0, 1, 2)
    assert second == dict.fromkeys(COLUMNS)
    with pytest.raises(spark_dl_ml.DataError, match=r"lacks the columns \['features'\]"):
        served.predict(pd.DataFrame({"feature": [[1.0] * 4]}))


@pytest.mark.one_framework
def test_a_step_a_layer_and_made_labels_are_served_and_figures_are_logged(kit, run):
    def step(model, batch):
        return {"loss": (model(*batch[:2]) - batch[2]).square().mean(), "size": len(batch[0])}

    def filled(values):
        return np.nan_to_num(values, nan=7)[:, None]

    network, name, _ = kit.with_a_named_layer()
    rows = table(features=X[:, :3], n=[None, *range(59)], label=["1"] * 60)
    net = kit.Estimator(
        model=kit.Joined(network),
        trainStep=step,
        featuresCols=[["features"], "n"],
        epochs=1,
        verbose=0,
    )
    net.setParams(
        preprocess={"n": filled, "label": lambda y: np.array(y, float)[:, None]},
        handleInvalid="pass",
    )
    model = net.setParams(
        predictStep=lambda m, b: [f"{v:.3f}" for v in m(*b)[:, 0]], outputSchema="string"
    ).fit(rows)
    assert mlflow.get_run(run.info.run_id).data.metrics["size"] == 60
    given = pd.DataFrame({"features": list(X[:2, :3].astype(float)), "n": [None, 0]})
    served = mlflow.pyfunc.load_model(model.logModel("net").model_uri).predict(given)
    assert served["prediction"].tolist() == values(model.transform(rows), "prediction")[:2].tolist()
    model.setParams(predictStep=None, outputSchema=None, outputLayer=f"inner.{name}")
    served = mlflow.pyfunc.load_model(model.logModel("codes").model_uri).predict(given)
    np.testing.assert_allclose(
        served["prediction"].tolist(), values(model.transform(rows), "prediction")[:2], atol=1e-6
    )


@pytest.mark.slow
def test_a_text_generator_is_saved_loaded_and_served(spark, run, tmp_path):
    lm = pytest.importorskip("tests.language_models")
    writer = spark_dl_ml.TextGenerator(model=lm.with_lora(), tokenizer=lm.GPT2, maxNewTokens=3)
    rows = frame(spark, features=[*lm.TEXTS, None])
    Pipeline(stages=[writer.setHandleInvalid("keep")]).fit(rows).save(str(tmp_path / "saved"))
    (loaded,) = PipelineModel.load(str(tmp_path / "saved")).stages
    served = mlflow.pyfunc.load_model(loaded.logModel("writer").model_uri)
    expected = [*writer.predict(pd.DataFrame({"features": lm.TEXTS}))["prediction"], None]
    assert served.predict(rows.toPandas())["prediction"].tolist() == expected
    assert values(loaded.transform(rows), "prediction").tolist() == expected
