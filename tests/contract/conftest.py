import pytest

from spark_dl_ml._ml import staging, udf


@pytest.fixture
def no_staging(monkeypatch):
    monkeypatch.setattr(staging, "stage", lambda *_: pytest.fail("Rows were staged."))


@pytest.fixture
def either_udf(request, monkeypatch):
    if request.param == "arrow_udf" and not udf.HAS_ARROW_UDF:
        pytest.skip("this Spark has no Arrow UDFs")
    monkeypatch.setattr(udf, "HAS_ARROW_UDF", request.param == "arrow_udf")
