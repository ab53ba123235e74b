"""A glob stands for the rows and the columns that Spark reads there."""

import pytest

from spark_dl_ml import DataError
from spark_dl_ml._storage.dataset import Dataset
from spark_dl_ml._storage.locations import Location


@pytest.fixture(scope="module")
def root(spark, tmp_path_factory):
    root = tmp_path_factory.mktemp("globs")
    rows = spark.range(0, 12, 1, 1).selectExpr("id", "id % 3 day", "id % 2 hour")
    rows.write.partitionBy("day", "hour").parquet(str(root / "rows"))
    return root


@pytest.mark.parametrize(
    "pattern", ["rows/day=1*", "r?ws", "rows/day={0,2}/*", "rows/day=[^1]/*0", "rows/*/*/part-*"]
)
def test_as_spark(spark, root, pattern):
    found = Dataset.find(Location.of(f"{root}/{pattern}", {}))
    expected = spark.read.parquet(f"{root}/{pattern}")
    assert [found.location.url + name for name in found.files] == sorted(expected.inputFiles())
    assert found.schema.names == expected.columns


def test_no_match_and_the_files_of_a_delta_table_are_refused(tmp_path):
    with pytest.raises(DataError, match="no Parquet files"):
        Dataset.find(Location.of(f"{tmp_path}/*.parquet", {}))
    (tmp_path / "_delta_log").mkdir()
    for name in ("_delta_log/0.json", "a.parquet"):
        (tmp_path / name).write_text("x")
    with pytest.raises(DataError, match="a Delta table"):
        Dataset.find(Location.of(f"{tmp_path}/*.parquet", {}))
