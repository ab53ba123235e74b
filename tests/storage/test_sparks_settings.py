"""What a path takes from a real session. Nothing here connects to a store."""

import getpass

import pytest

from spark_dl_ml import ConfigError
from spark_dl_ml._cluster import paths
from tests.storage.settings import setting

pytestmark = pytest.mark.any_spark


def test_hdfs_is_used_as_sparks_user_unless_it_has_kerberos(spark):
    url = "hdfs://127.0.0.1:1/rows"
    assert paths.locate(spark, url, {}).inherited["user"] == getpass.getuser()
    assert "user" not in paths.locate(spark, url, {"kerb_ticket": "/ticket"}).inherited
    with setting(spark, "hadoop.security.authentication", "KERBEROS"):
        assert "user" not in paths.locate(spark, url, {}).inherited


def test_a_path_that_is_here_but_for_spark_elsewhere_is_refused(spark, tmp_path):
    with (
        setting(spark, "fs.defaultFS", "hdfs://127.0.0.1:1"),
        pytest.raises(ConfigError, match=f"'hdfs://127.0.0.1:1{tmp_path}'.*'file://{tmp_path}'"),
    ):
        paths.locate(spark, str(tmp_path), {})
