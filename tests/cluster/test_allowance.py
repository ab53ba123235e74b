"""The memory that Spark's settings leave to Python, and a task's part of it."""

import numpy as np
import pytest

from spark_dl_ml import ConfigError
from spark_dl_ml._cluster import executors
from spark_dl_ml._worker import rank
from tests.tables import NO_SPARK, table


@pytest.mark.parametrize(
    ("master", "settings", "megabytes"),
    [
        ("spark://a:1", {"memory": "8g"}, None),
        ("local[2]", {"pyspark.memory": "2g", "memoryOverhead": "9g"}, 2048),
        ("yarn", {"memoryOverhead": "3000"}, 3000),
        ("yarn", {"memory": "10g"}, 1024),
        ("yarn", {}, 384),
        ("yarn", {"minMemoryOverhead": "1g"}, 1024),
        ("yarn", {"memory": "8g", "memoryOverheadFactor": "0.25"}, 2048),
        ("k8s://https://a", {"memory": "10g"}, 4096),
    ],
)
def test_sparks_allowance(conf, master, settings, megabytes):
    conf.update({f"spark.executor.{name}": value for name, value in settings.items()})
    conf["spark.master"] = master
    assert executors.python_memory(NO_SPARK) == (megabytes and megabytes << 20)


def test_an_executors_tasks_divide_the_allowance_or_the_container(monkeypatch, tmp_path):
    def limit(**allowed):
        task = rank.Resources(cores=1, gpu_address=None, local=False, executor_cores=4, **allowed)
        return task.default_memory_limit()

    (tmp_path / "max").write_text(str(256 << 20))
    monkeypatch.setattr(rank, "_CONTAINER_LIMITS", [tmp_path / "max"])
    assert limit() == 8 << 20
    assert limit(python_memory=64 << 20) == 4 << 20
    assert limit(core_amount=0.5) == 4 << 20


@pytest.mark.parametrize("name", ["spark.executor.memoryOverhead", "spark.executor.pyspark.memory"])
def test_weights_that_leave_the_framework_no_room_are_refused_before_scoring(conf, kit, name):
    conf.update({"spark.master": "yarn", "spark.executor.cores": "4", name: "322m"})
    rows = table(features=np.ones((2, 4), np.float32))
    assert len(kit.Model(model=kit.mlp(4, 3), device="cpu").transform(rows).rows) == 2
    model = kit.Model(model=kit.mlp(4, 1000, 1000, 3), device="cpu")
    with pytest.raises(ConfigError, match=f"3 MiB for weights.*322 MiB.*4 task.*{name}=5g"):
        model.transform(rows)
