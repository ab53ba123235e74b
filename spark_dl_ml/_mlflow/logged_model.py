"""Gives a logged model the Params and metrics of its own fit.

MLflow 3 would give it those of the active run, which may be another fit's.
"""

from typing import Any

import mlflow
from mlflow.entities import Metric

from spark_dl_ml._mlflow.fit_logger import CLAIMED_TAG, LoggedFit, active_run


def with_own_record(name: str, fit: LoggedFit, options: dict[str, Any]) -> dict[str, Any]:
    """Start the model's record, and return the options with which `log_model` completes it."""
    if mlflow.__version__.startswith("2.") or options.get("model_id"):
        return options  # In MLflow 2 a model has neither.
    client, active = mlflow.MlflowClient(), active_run()
    own = fit.run if fit.run and fit.run.tracking_uri == mlflow.get_tracking_uri() else None
    params = dict(options.get("params") or {})
    if active and CLAIMED_TAG not in (data := client.get_run(active.id).data).tags:
        params |= data.params  # No fit has logged there, so they are the user's.
    if run := own and client.get_run(own.id):
        params |= run.data.params
    model = mlflow.initialize_logged_model(
        name,
        params={key: str(value) for key, value in params.items()},
        tags={key: str(value) for key, value in (options.get("tags") or {}).items()},
        model_type=options.get("model_type"),
    )
    if run and run.info.lifecycle_stage == "active":
        _link_metrics(client, run, fit.kept_epoch, model.model_id)
    return options | {"model_id": model.model_id}


def _link_metrics(client: mlflow.MlflowClient, run: Any, epoch: int, model_id: str) -> None:
    """Log an epoch's metrics again, for the model. With the same time, a curve gains no point."""
    metrics = [
        Metric(each.key, each.value, each.timestamp, each.step, model_id=model_id)
        for name in run.data.metrics
        for each in client.get_metric_history(run.info.run_id, name)
        if each.step == epoch
    ]
    client.log_batch(run.info.run_id, metrics=metrics, synchronous=True)
