"""Refers to runs in MLflow, without importing it."""

import sys
from dataclasses import dataclass

CLAIMED_TAG = "spark_dl_ml.estimator"


@dataclass(frozen=True)
class MlflowRun:
    tracking_uri: str
    id: str

    def __repr__(self) -> str:
        return f"Run({self.id})"  # The URI may hold a password.


@dataclass
class LoggedFit:
    """Where MLflow has a model's Params and metrics. The logger's thread may fill `run` in late."""

    run: MlflowRun | None = None
    kept_epoch: int = 0


def active_run() -> MlflowRun | None:
    """Return this thread's run. There is none unless the user has imported MLflow."""
    mlflow = sys.modules.get("mlflow")
    active = mlflow and mlflow.active_run()
    return MlflowRun(mlflow.get_tracking_uri(), active.info.run_id) if mlflow and active else None
