import gc
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from spark_dl_ml._ml import udf
from spark_dl_ml._ml.fit.transport import SharedStore
from spark_dl_ml._network.framework import load_framework
from spark_dl_ml._worker import gpus
from tests import lanes, processes, simulated_gpu, tables, warm_daemon
from tests.dataframes import blobs, frame
from tests.deployed.hosts import QUICK_JAVA

ROOT = Path(__file__).parent.parent

# Set before Spark starts, since its workers inherit them. Nothing may leave this machine.
os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true", MLFLOW_DISABLE_TELEMETRY="true", MPLBACKEND="agg"
)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

# Two lanes run at once, and a thread that spins while it waits would take the other's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

gc.set_threshold(50_000)  # Collections take a sixth of the time that a framework's import does.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

FRAMEWORKS = [name for name in ("torch", "keras") if find_spec(name)]


def pytest_generate_tests(metafunc):
    if "kit" not in metafunc.fixturenames:
        return

    def case(kit, *more):
        return pytest.param(kit, *more, marks=[pytest.mark.keras] * (kit == "keras"))

    kits = FRAMEWORKS[: 1 if metafunc.definition.get_closest_marker("one_framework") else None]
    if "either_udf" in metafunc.fixturenames:  # A framework cannot tell the two kinds apart.
        # Spark 3.5 has only pandas UDFs, so its lane is the one for them.
        cases = [case(kit, "arrow_udf") for kit in kits]
        cases.append(pytest.param(kits[0], "pandas_udf", marks=[pytest.mark.spark35_only]))
        metafunc.parametrize(("kit", "either_udf"), cases, indirect=True)
    else:
        metafunc.parametrize("kit", list(map(case, kits)), indirect=True)


def pytest_ignore_collect(collection_path, config):
    files = list(collection_path.rglob("test_*.py")) or [collection_path]
    if all(file.match("test_*.py") for file in files):
        return not any(lanes.may_select(config.option.markexpr, file) for file in files) or None


def pytest_itemcollected(item):
    if "spark" in item.fixturenames:
        item.add_marker("spark")
    markers = {mark.name for mark in item.iter_markers()}
    if markers >= {"keras", "slow_on_keras"} or "spark35_only" in markers:
        item.add_marker("slow")
    for marker in markers:
        if True not in lanes.possibilities(marker, item.path):
            raise pytest.UsageError(
                f"{item.nodeid} has the marker {marker!r}, but its file does not show that, so"
                " a lane would miss it. Add what gives the marker to SOURCES in tests/lanes.py."
            )


def framework_of(item):
    return "keras" if item.get_closest_marker("keras") else "torch"


def pytest_collection_finish(session):
    os.environ["TESTED_FRAMEWORKS"] = " ".join({framework_of(item) for item in session.items})
    marks = (mark for item in session.items for mark in item.iter_markers("imports"))
    os.environ["TESTED_IMPORTS"] = " ".join({module for mark in marks for module in mark.args})
    if any("rows" in item.fixturenames for item in session.items):
        processes.start_importing()


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        if not load_framework(framework_of(item)).device.gpu_count():
            pytest.skip(f"{framework_of(item)} finds no GPU")
        if len(gpus.visible()) < marker.kwargs.get("count", 1):
            pytest.skip(f"needs {marker.kwargs['count']} GPUs")
        if marker.kwargs.get("real") and simulated_gpu.IS_ON:
            pytest.skip("needs a real GPU")


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    from pyspark.sql import SparkSession

    session = (
        SparkSession.builder.master("local[2,2]")  # Two slots, and a second attempt for a task.
        .config(map=warm_daemon.SETTINGS)
        .config("spark.ui.enabled", False)
        .config("spark.ui.showConsoleProgress", False)
        .config("spark.sql.shuffle.partitions", 2)
        .config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
        .config("spark.driver.extraJavaOptions", QUICK_JAVA)
        .getOrCreate()
    )
    yield session
    session.stop()


@pytest.fixture
def kit(request):
    """A framework's stages, small networks, and plain training to compare with."""
    return import_module(f"tests.kits.{request.param}_kit")


@pytest.fixture
def conf(monkeypatch):
    """Spark's settings, as a fit on a `Table` sees them."""
    monkeypatch.setattr(tables.NO_SPARK, "conf", {})
    return tables.NO_SPARK.conf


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


@pytest.fixture(scope="session")
def rows():
    """The rows of `df`, for a test that needs no Spark."""
    x, y = blobs()
    return tables.table(features=x, label=y)


@pytest.fixture
def stagings(monkeypatch):
    """A list that grows each time that rows are staged."""
    calls, stage = [], SharedStore.stage
    monkeypatch.setattr(SharedStore, "stage", lambda *args: calls.append(args) or stage(*args))
    return calls


@pytest.fixture
def no_staging(monkeypatch):
    monkeypatch.setattr(SharedStore, "stage", lambda *_: pytest.fail("Rows were staged."))


@pytest.fixture
def either_udf(request, monkeypatch):
    if request.param == "arrow_udf" and not udf.HAS_ARROW_UDF:
        pytest.skip("this Spark has no Arrow UDFs")
    monkeypatch.setattr(udf, "HAS_ARROW_UDF", request.param == "arrow_udf")
