import pytest

from spark_dl_ml._ml import staging, udf
from tests.frames import blobs, frame


@pytest.fixture
def estimator(kit):
    """Makes a quiet estimator that suits `blobs`, unless told otherwise."""

    def make(loss="classes", **params):
        names = [loss] if not isinstance(loss, list) else loss
        losses = [kit.LOSSES.get(name, name) if isinstance(name, str) else name for name in names]
        usual = {"epochs": 1, "verbose": 0, "device": "cpu", "optimizer": "adam"}
        if "model" not in params:
            usual["model"] = kit.mlp(4, 8, 3)
        return kit.Estimator(loss=losses if isinstance(loss, list) else losses[0], **usual | params)

    return make


@pytest.fixture(scope="session")
def df(spark):
    x, y = blobs()
    return frame(spark, features=x, label=y).cache()


@pytest.fixture
def no_staging(monkeypatch):
    monkeypatch.setattr(staging, "stage", lambda *_: pytest.fail("Rows were staged."))


@pytest.fixture(params=["arrow_udf", "pandas_udf"])
def either_udf(request, monkeypatch):
    if request.param == "arrow_udf" and not udf.HAS_ARROW_UDF:
        pytest.skip("this Spark has no Arrow UDFs")
    monkeypatch.setattr(udf, "HAS_ARROW_UDF", request.param == "arrow_udf")
