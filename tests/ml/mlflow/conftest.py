import pytest

from tests.ml.mlflow.servers import running

mlflow = pytest.importorskip("mlflow")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    options = [f"--backend-store-uri=sqlite:///{folder}/db", f"--artifacts-destination={folder}/a"]
    with running("server", *options) as url:
        yield url


@pytest.fixture
def run(server, request, monkeypatch):
    """The active run, in an experiment of its own."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    experiment = mlflow.create_experiment(request.node.name)
    with mlflow.start_run(experiment_id=experiment) as active:
        yield active
