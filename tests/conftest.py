import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from spark_dl_ml._core.framework import load_framework

ROOT = Path(__file__).parent.parent

# Set before Spark starts, since its workers inherit them. Nothing may leave this machine.
os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

FRAMEWORKS = [name for name in ("torch", "keras") if find_spec(name)]


def pytest_generate_tests(metafunc):
    if "kit" in metafunc.fixturenames:
        one = metafunc.definition.get_closest_marker("one_framework")
        metafunc.parametrize("kit", FRAMEWORKS[: 1 if one else None], indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        framework = "keras" if "keras" in item.nodeid else "torch"
        if not load_framework(framework).gpu_count():
            pytest.skip(f"{framework} finds no GPU")


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    from pyspark.sql import SparkSession

    session = (
        SparkSession.builder.master("local[2,2]")  # Two slots, and a second attempt for a task.
        .config("spark.python.daemon.module", "tests.warm_daemon")
        .config("spark.ui.enabled", False)
        .config("spark.ui.showConsoleProgress", False)
        .config("spark.sql.shuffle.partitions", 2)
        .config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
        .config("spark.driver.extraJavaOptions", "-XX:TieredStopAtLevel=1")  # Jobs here are tiny.
        .getOrCreate()
    )
    yield session
    session.stop()


@pytest.fixture
def kit(request):
    """A framework's stages, small networks, and plain training to compare with."""
    return import_module(f"tests.kits.{request.param}_kit")


@pytest.fixture
def gpu_fast_paths(spark):
    spark.conf.set("spark.dlml.gpuFastPaths", "true")
    yield
    spark.conf.unset("spark.dlml.gpuFastPaths")
