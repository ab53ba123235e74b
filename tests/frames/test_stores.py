"""Staging and reading through S3, on a server that these tests start, and stores that fail."""

import os
import pickle
import socket
import uuid
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.tuning import ParamGridBuilder

from spark_dl_ml import ConfigError
from spark_dl_ml._ml.fit import recovery
from spark_dl_ml._storage.locations import Location
from tests.dataframes import assert_same_weights, blobs
from tests.storage.settings import setting

pytestmark = pytest.mark.one_framework

SECRET = "not-a-real-secret"


def options_for(port):
    keys = {"access_key": "dummy", "secret_key": SECRET, "region": "us-east-1"}
    return keys | {"endpoint_override": f"http://127.0.0.1:{port}"}


@pytest.fixture(scope="module")
def port():
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def bucket(port):
    import boto3

    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": SECRET}
    s3 = boto3.resource("s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", **keys)
    return s3.create_bucket(Bucket=uuid.uuid4().hex)


@pytest.mark.heavy
def test_s3_stages_and_only_this_fits_files_are_removed(df, kit, estimator, port, bucket):
    others = ["my store/mine.txt", "my store/spark-dl-ml-other/train/0.parquet"]
    for key in others:
        bucket.put_object(Key=key, Body=b"kept")
    options, url = options_for(port), f"s3a://{bucket.name}/my store/"

    def check(**_):
        place = Location.of(url, options)
        found = place.filesystem.get_file_info(pa.fs.FileSelector(place.path, recursive=True))
        assert sum(each.extension == "parquet" for each in found) == 3

    net = estimator(numWorkers=2)
    local = net.fit(df)
    net.setParams(storePath=url, storageOptions=options, callbacks=[kit.after_epoch(check)])
    assert_same_weights(kit.weights(net.fit(df).getModel()), kit.weights(local.getModel()), 0)
    assert [each.key for each in bucket.objects.all() if each.key != "my store/"] == others


@pytest.mark.heavy
@pytest.mark.usefixtures("spark")
def test_parquet_is_read_from_s3_with_fsspecs_option_names(kit, estimator, port, bucket):
    x, y = blobs()
    for label in range(3):
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table({"features": x[y == label].tolist()}), sink)
        bucket.put_object(Key=f"rows/label={label}/0.parquet", Body=sink.getvalue().to_pybytes())
    client = {"endpoint_url": f"http://127.0.0.1:{port}", "region_name": "us-east-1"}
    options = {"key": "dummy", "secret": SECRET, "client_kwargs": client}
    net = estimator(storageOptions=options, optimizer="sgd", learningRate=0.5)
    trained = net.fitOnParquet(f"s3://{bucket.name}/rows").getModel()
    plain = kit.train_plainly(kit.mlp(4, 8, 3), x, y, rate=0.5, epochs=1)
    assert_same_weights(kit.weights(trained), plain)


@pytest.mark.heavy
@pytest.mark.parametrize("param", ["storePath", "checkpointPath"])
def test_nothing_is_written_without_sparks_encryption(spark, df, estimator, port, bucket, param):
    net = estimator(storageOptions=options_for(port), **{param: f"s3a://{bucket.name}/x"})
    with (
        setting(spark, "fs.s3a.encryption.algorithm", "SSE-KMS"),
        pytest.raises(ConfigError, match=f"encrypts by fs.s3a.encryption.algorithm.*{param}"),
    ):
        net.fit(df)
    assert not list(bucket.objects.all())


def test_another_scheme_goes_through_fsspec(df, estimator, tmp_path):
    pytest.importorskip("fsspec")
    assert estimator(storePath=f"local://{tmp_path}").fit(df).history[0]["rows"] == 60
    assert not list(tmp_path.iterdir())


def test_a_store_that_only_the_driver_sees_is_named(df, estimator):
    pytest.importorskip("fsspec")
    with pytest.raises(ConfigError, match="from a worker.*memory://rows.*all executors"):
        estimator(storePath="memory://rows").fit(df)


@pytest.mark.heavy
def test_a_store_that_nobody_reaches_is_named_without_its_secrets(df, estimator, port):
    with socket.socket() as silent:  # Bound, so that nothing else answers there.
        silent.bind(("127.0.0.1", 0))
        wrong = [options_for(silent.getsockname()[1]), options_for(port)]
        for options in [*wrong, options_for(port) | {"secret_kye": SECRET}]:
            with pytest.raises(ConfigError, match="s3://missing/rows.*storageOptions") as caught:
                estimator(storePath="s3://missing/rows", storageOptions=options).fit(df)
            assert SECRET not in str(caught.value)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_store_that_fills_up_is_named_and_cleaned(df, kit, estimator, tmp_path, monkeypatch):
    def fill(**_):
        (initial,) = tmp_path.glob(f"*/*/initial-{weights_file}")
        initial.with_name(f"trained-{'0' * 12}-{weights_file}").symlink_to("/dev/full")

    weights_file = kit.WEIGHTS_FILE
    monkeypatch.setattr(recovery, "uuid", SimpleNamespace(uuid4=lambda: uuid.UUID(int=0)))
    with pytest.raises(ConfigError, match="Cannot write to storePath.*It is full"):
        estimator(storePath=tmp_path, callbacks=[kit.after_epoch(fill)]).fit(df)
    assert not list(tmp_path.iterdir())


def test_secrets_are_not_shown_saved_or_put_in_a_grid(df, estimator, tmp_path):
    net = estimator(storageOptions={"secret_key": SECRET})
    assert net.copy().getStorageOptions() == {"secret_key": SECRET}
    assert SECRET not in f"{net.explainParams()} {net.extractParamMap()}"
    assert SECRET.encode() not in pickle.dumps(net.getStorageOptions())
    Pipeline(stages=[net]).save(str(tmp_path / "saved"))
    assert not any(SECRET.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())
    assert Pipeline.load(str(tmp_path / "saved")).getStages()[0].getStorageOptions() == {}
    for misuse in (
        ParamGridBuilder().addGrid(net.storageOptions, [{"key": SECRET}]).build,
        lambda: net.fit(df, {net.storageOptions: {"key": SECRET}}),
        lambda: net.setStorageOptions(SECRET),
        lambda: net.setStorePath(f"s3://me:a/{SECRET}@bucket/rows"),
        lambda: net.fitOnParquet(f"abfss://box@account/rows?sig={SECRET}"),
    ):
        with pytest.raises(ConfigError, match="storageOptions") as caught:
            misuse()
        assert SECRET not in str(caught.value)
