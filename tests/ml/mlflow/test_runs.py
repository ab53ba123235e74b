import json
import socket
from urllib.request import urlopen

import mlflow
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.tuning import CrossValidator

from spark_dl_ml import HalvingSearch, TrainingError
from spark_dl_ml._ml.fit import tracking
from tests.dataframes import run_script, wait_for

pytestmark = [pytest.mark.heavy, pytest.mark.one_framework]


def children(run):
    query = f"tags.mlflow.parentRunId = '{run.info.run_id}'"
    ids = [run.info.experiment_id]
    return mlflow.search_runs(ids, query, order_by=["start_time"], output_format="list")


def curve(run, name):
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, name)
    return [(each.step, each.value) for each in history]


def test_the_first_fit_logs_into_the_run_while_it_trains(df, kit, estimator, run, server):
    url = f"{server}/api/2.0/mlflow/metrics/get-history?run_id={run.info.run_id}&metric_key=loss"

    def wait_until_logged(epoch, **_):
        wait_for(lambda: len(json.load(urlopen(url)).get("metrics", [])) == epoch)

    net = estimator(epochs=2, validationFraction=0.3, storageOptions={"secret": "hunter2"})
    model = net.setCallbacks([kit.after_epoch(wait_until_logged)]).fit(df)
    logged = mlflow.get_run(run.info.run_id)
    assert (logged.data.params["epochs"], logged.data.params["batchSize"]) == ("2", "256")
    assert "hunter2" not in str(logged)
    assert set(logged.data.metrics) == set(model.history[0]) - {"epoch", "compile"}
    assert curve(run, "val_loss") == [(each["epoch"], each["val_loss"]) for each in model.history]
    (rows,) = logged.inputs.dataset_inputs
    assert json.loads(rows.dataset.profile)["num_rows"] == 60
    assert {"name": "features", "type": "vector"} in json.loads(rows.dataset.schema)[
        "mlflow_colspec"
    ]
    assert [each.path for each in mlflow.MlflowClient().list_artifacts(run.info.run_id)] == [
        "loss.png"
    ]
    assert logged.info.status == "RUNNING"
    assert not children(run)


def test_later_fits_are_children_unless_logging_is_off(rows, kit, estimator, run):
    net = estimator()
    net.fit(rows, {net.logToMlflow: False})
    assert not mlflow.get_run(run.info.run_id).data.params
    for seed in (1, 2):
        net.fit(rows, {net.seed: seed})
    with pytest.raises(TrainingError):
        net.setCallbacks([kit.after_epoch(lambda **_: 1 / 0)]).fit(rows)
    assert mlflow.get_run(run.info.run_id).data.params["seed"] == "1"
    found = [(each.data.params["seed"], each.info.status) for each in children(run)]
    assert found == [("2", "FINISHED"), ("0", "FAILED")]


@pytest.mark.skipif(mlflow.__version__.startswith("2."), reason="its models have no params")
def test_a_logged_model_has_the_params_and_metrics_of_its_own_fit(rows, estimator, run):
    def record(model):
        info = model.logModel("net", pip_requirements=[], params={"note": 1}, tags={"team": "a"})
        return mlflow.get_logged_model(info.model_id)

    models = [estimator(epochs=epochs).fit(rows) for epochs in (2, 3)]
    for model in models:
        logged = record(model)
        assert logged.params["epochs"] == str(len(model.history))
        assert (logged.params["note"], logged.tags["team"]) == ("1", "a")
        assert (logged.source_run_id, logged.status) == (run.info.run_id, "READY")
        losses = [(each.step, each.value) for each in logged.metrics if each.key == "loss"]
        assert losses == [(len(model.history), model.history[-1]["loss"])]
    for model, own in zip(models, [run, *children(run)], strict=True):
        assert curve(own, "loss") == [(each["epoch"], each["loss"]) for each in model.history]
    assert record(estimator(logToMlflow=False).fit(rows)).params == {"note": "1"}


def test_a_copy_does_not_log_into_a_run_that_has_ended(rows, estimator, run):
    copied = estimator().copy()
    mlflow.end_run()
    copied.fit(rows)
    assert not children(run)


@pytest.mark.parametrize("piped", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_folds_are_children_from_cross_validators_threads(df, estimator, run, piped):
    net = estimator()
    CrossValidator(
        estimator=Pipeline(stages=[net]) if piped else net,
        estimatorParamMaps=[{net.learningRate: rate} for rate in (0, 0.1)],
        evaluator=MulticlassClassificationEvaluator(metricName="logLoss"),
        numFolds=2,
        parallelism=2,
    ).fit(df)
    found = sorted((each.data.params["learningRate"], each.info.status) for each in children(run))
    assert found == [("0.0", "FINISHED")] * 2 + [("0.1", "FINISHED")] * 2
    assert mlflow.get_run(run.info.run_id).data.params["learningRate"] == "0.1"


def test_a_paused_trial_keeps_one_run(df, estimator, run):
    net = estimator(epochs=3)
    maps = [{net.learningRate: rate} for rate in (0, 0.1)]
    HalvingSearch(estimator=net, estimatorParamMaps=maps).fit(df)
    found = {
        c.data.params["learningRate"]: (len(curve(c, "loss")), c.data.tags["spark_dl_ml.trial"])
        for c in children(run)
    }
    assert found == {"0.0": (1, "dropped"), "0.1": (3, "best")}
    assert {each.info.status for each in children(run)} == {"FINISHED"}


def test_a_silent_server_costs_a_warning(rows, estimator, run, monkeypatch):
    monkeypatch.setattr(tracking, "PATIENCE_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        with pytest.warns(UserWarning, match="MLflow's record of this fit is incomplete"):
            assert len(estimator(epochs=2).fit(rows).history) == 2


@pytest.mark.spark
@pytest.mark.slow
def test_autologging_works_beside_it_and_sees_no_secret(kit, run, tmp_path):
    code = f"""
        import warnings
        import mlflow
        from pyspark.sql import SparkSession
        from tests.dataframes import blobs, frame
        from tests.kits import {kit.NAME}_kit as kit

        spark = SparkSession.builder.master("local[1]").getOrCreate()
        mlflow.pyspark.ml.autolog()
        warnings.filterwarnings("error", "MLflow's record")
        net = kit.Estimator(model=kit.mlp(4, 3), loss=kit.LOSSES["classes"], epochs=2)
        x, y = blobs()
        with mlflow.start_run("{run.info.run_id}"):
            net.setStorageOptions({{"secret": "hunter2"}}).fit(frame(spark, features=x, label=y))
    """
    run_script(tmp_path, code)
    logged = mlflow.get_run(run.info.run_id)
    assert "redacted" in logged.data.params["storageOptions"]
    assert "hunter2" not in str(logged)
    assert len(curve(run, "loss")) == 2
