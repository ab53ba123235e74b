"""Which file system and path a URL stands for. Nothing here connects to anything."""

import os
from zipfile import ZipFile

import pytest
from pyarrow import fs

from spark_dl_ml import ConfigError, TorchEstimator
from spark_dl_ml._cluster import paths
from spark_dl_ml._storage import locations
from spark_dl_ml._storage.locations import Location


@pytest.mark.parametrize("prefix", ["", "file:", "file://", "file://localhost"])
def test_a_local_path_is_taken_as_it_is_written(prefix):
    assert Location.of(f"{prefix}/a b/100%25?x=1#y/", {}).path == "/a b/100%25?x=1#y"


def test_a_relative_path_is_fixed_on_the_driver():
    assert Location.of("rows", {}).url == f"file://{os.getcwd()}/rows"


@pytest.mark.parametrize(
    ("url", "name", "arguments", "path"),
    [
        ("gs://bucket/a b", "GcsFileSystem", [], "bucket/a b"),
        ("hdfs://name:8020/me@realm", "HadoopFileSystem", ["name", 8020, 0], "/me@realm"),
        ("hdfs:///rows", "HadoopFileSystem", ["default", 0, 0], "/rows"),
        ("hdfs:/rows", "HadoopFileSystem", ["default", 0, 0], "/rows"),
        ("viewfs://all/rows", "HadoopFileSystem", ["viewfs://all", 0, 0], "/rows"),
        ("abfss://box@account/rows", "AzureFileSystem", ["account"], "box/rows"),
        (
            "abfss://box@lake.dfs.fabric.example/rows",
            "AzureFileSystem",
            ["lake", ".blob.fabric.example", ".dfs.fabric.example"],
            "box/rows",
        ),
    ],
)
def test_a_scheme_gets_pyarrows_file_system_with_the_options(
    monkeypatch, url, name, arguments, path
):
    monkeypatch.setattr(fs, name, lambda *given, **named: [*given, *named.values()], raising=False)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    location = Location.of(url, {"option": 1, "secret_key": "for S3"})
    assert (location.filesystem, location.path) == ([*arguments, 1], path)


def test_dbfs_is_its_mount_where_there_is_one(monkeypatch):
    monkeypatch.setattr(os.path, "isdir", lambda path: path == "/dbfs")
    assert Location.of("dbfs:/tmp/rows", {}).path == "/dbfs/tmp/rows"


def test_a_volume_is_not_under_the_dbfs_mount(monkeypatch):
    monkeypatch.setattr(os.path, "isdir", lambda path: path in ("/dbfs", "/Volumes"))
    assert Location.of("dbfs:/Volumes/main/rows", {}).path == "/Volumes/main/rows"


S3A = {"fs.s3a.endpoint": "in-house", "fs.s3a.access.key": "a", "fs.s3a.secret.key": "b"}
IN_HOUSE = {"endpoint_override": "in-house", "access_key": "a", "secret_key": "b"}


@pytest.mark.parametrize(
    ("url", "settings", "own", "expected"),
    [
        ("s3a://x/y", S3A, {}, IN_HOUSE),
        (
            "s3a://x/y",
            S3A | {"fs.s3a.bucket.x.access.key": "c"},
            {},
            IN_HOUSE | {"access_key": "c"},
        ),
        ("s3a://x/y", S3A | {"fs.s3a.bucket.z.access.key": "c"}, {}, IN_HOUSE),
        ("s3a://x/y", S3A, {"access_key": "own"}, {"endpoint_override": "in-house"}),
        ("s3a://x/y", S3A, {"endpoint_override": "elsewhere"}, {}),
        ("s3://x/y", S3A, {}, IN_HOUSE),
        ("s3://x/y", S3A, {"access_key": "own"}, {}),
        ("s3://x/y", S3A | {"fs.s3.impl": "EmrFileSystem"}, {}, {}),
        ("s3a://x/y", {"fs.s3a.endpoint.region": "eu-west-3"}, {}, {"region": "eu-west-3"}),
        ("gs://x/y", S3A, {}, {}),
        ("abfs://x@a.dfs.b/y", {"fs.azure.account.key.a.dfs.b": "k"}, {}, {"account_key": "k"}),
        ("abfs://x@c.dfs.b/y", {"fs.azure.account.key.a.dfs.b": "k"}, {}, {}),
    ],
)
def test_sparks_keys_go_only_to_the_place_that_spark_means(url, settings, own, expected):
    assert paths.inherited_options(url, settings, own) == expected


ALGORITHM, OF_X = "fs.s3a.encryption.algorithm", "fs.s3a.bucket.x.encryption.algorithm"
AZURE_KEY = "fs.azure.encryption.encoded.client-provided-key"


@pytest.mark.parametrize(
    ("url", "settings", "encrypts"),
    [
        ("s3a://x/y", {ALGORITHM: "SSE-KMS"}, True),
        ("s3://x/y", {"fs.s3a.server-side-encryption-algorithm": "SSE-C", ALGORITHM: ""}, True),
        ("s3a://x/y", {OF_X: "CSE-KMS"}, True),
        ("s3a://z/y", {OF_X: "CSE-KMS"}, False),
        ("s3a://x/y", {ALGORITHM: "SSE-KMS", OF_X: ""}, False),
        ("s3a://x/y", {ALGORITHM: "AES256"}, False),
        ("s3a://x/y", {ALGORITHM: "AES256"} | S3A, True),
        ("s3://x/y", {ALGORITHM: "SSE-KMS", "fs.s3.impl": "EmrFileSystem"}, False),
        ("s3://x/y", {"fs.s3.serverSideEncryption.kms.keyId": "k"}, True),
        ("s3://x/y", {"fs.s3.cse.enabled": "false"}, False),
        ("gs://x/y", {"fs.gs.encryption.key": "k"}, True),
        ("abfs://x@a.dfs.b/y", {f"{AZURE_KEY}.a.dfs.b": "k"}, True),
        ("abfs://x@c.dfs.b/y", {f"{AZURE_KEY}.a.dfs.b": "k"}, False),
    ],
)
def test_sparks_own_encryption_is_noticed(url, settings, encrypts):
    expected = next(iter(settings)) if encrypts else None
    assert paths.encrypting_setting(url, settings) == expected


@pytest.mark.any_spark
def test_sparks_jars_have_the_classes_that_libhdfs_loads_at_its_start(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"HADOOP_HOME": str(tmp_path)})
    monkeypatch.setattr(fs, "HadoopFileSystem", lambda *_, **__: None)
    locations.connect_to_hdfs("hdfs", "", {})
    found = set()
    for jar in os.environ["CLASSPATH"].split(os.pathsep):
        with ZipFile(jar) as archive:
            found.update(archive.namelist())
    wanted = ["commons/lang3/exception/ExceptionUtils", "commons/lang/exception/ExceptionUtils"]
    wanted += ["hadoop/hdfs/DistributedFileSystem", "hadoop/hdfs/ReadStatistics"]
    wanted += ["hadoop/hdfs/DFSHedgedReadMetrics", "hadoop/net/unix/DomainSocket"]
    assert {f"org/apache/{name}.class" for name in wanted} <= found


def test_an_unknown_scheme_is_explained():
    with pytest.raises(ConfigError, match="Cannot open 'nosuch://x'.*fsspec"):
        assert Location.of("nosuch://x", {}).path


@pytest.mark.parametrize(
    ("given", "url"), [("S3://Bucket/X", "s3://Bucket/X"), ("FILE:/A", "file:///A")]
)
def test_a_scheme_is_taken_in_any_case(given, url):
    assert Location.of(given, {}).url == url


@pytest.mark.parametrize("url", ["simplecache::s3://bucket/x", " s3://bucket/x", "s3:bucket/x"])
def test_what_is_nearly_a_url_is_no_local_folder(url):
    with pytest.raises(ConfigError, match="neither a path nor a plain URL"):
        Location.of(url, {})


@pytest.mark.parametrize(
    "url",
    [
        *("https://SECRET@host/x", "https://SEC/RET@host/x", "HTTPS://host/x?SECRET"),
        *("s3://key:12/SECRET@bucket/x", "S3://key:a/SECRET@bucket", "gs://SECRET@bucket"),
        *(
            "simplecache::s3://key:SECRET@bucket",
            "sftp://me:SECRET@host",
            "abfs://a@b/c?x-sig=SECRET",
        ),
    ],
)
def test_a_secret_in_a_url_is_refused_and_not_quoted(url):
    with pytest.raises(ConfigError, match="cannot hold a password") as caught:
        TorchEstimator(storePath=url)
    assert "SEC" not in str(caught.value)
