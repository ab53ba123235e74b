"""On the real store that `STORE` names. Each needs a process of its own: `make test-stores`."""

import os
import signal
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spark_dl_ml import ConfigError, TrainingError, doctor
from spark_dl_ml._cluster import internals
from spark_dl_ml._ml.fit.transport import SharedStore
from tests.dataframes import assert_same_weights, blobs
from tests.deployed import stores
from tests.deployed.sessions import session
from tests.faults import Diary, assert_same_fit

STORE = os.environ.get("STORE", "minio")
on_hdfs = pytest.mark.skipif(STORE != "hdfs", reason="is particular to HDFS")
pytestmark = pytest.mark.one_framework


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with getattr(stores, STORE)(tmp_path_factory.mktemp(STORE)) as store:
        yield store


@pytest.fixture(scope="module")
def spark(store):
    with session({"spark.master": "local[2]"} | store.settings) as spark:
        yield spark


@pytest.fixture
def at(store):
    """Makes the Params for folders in the store."""

    def params(**folders):
        urls = {name: f"{store.url}/{folder}" for name, folder in folders.items()}
        return urls | {"storageOptions": store.options}

    return params


def test_a_fit_stages_there_and_cleans_up(store, at, kit, check_fit, monkeypatch):
    def note(self, *arguments):
        staged.extend(store.files("staging"))
        return launch(self, *arguments)

    staged, launch = [], SharedStore.launch
    monkeypatch.setattr(SharedStore, "launch", note)
    check_fit(**at(storePath="staging"))
    assert any(name.endswith(".parquet") for name in staged)
    assert store.files("staging") == []


def test_a_killed_fit_resumes_and_no_secret_is_kept(
    store, at, df, kit, estimator, tmp_path, caplog, capsys
):
    caplog.set_level("DEBUG", "spark_dl_ml")
    diary, usual = Diary(tmp_path, at=3), {"epochs": 4, "numWorkers": 2, "batchSize": 20}
    net = estimator(**usual, **at(storePath="staging", checkpointPath="checkpoints"))
    net.setParams(maxRestarts=0, callbacks=[kit.after_epoch(diary)])
    with pytest.raises(TrainingError) as lost:
        net.fit(df)
    assert diary.read() == [1, 2]
    model = net.fit(df)
    assert diary.read() == [3, 4]
    assert_same_fit(kit, model, estimator(**usual).fit(df))
    assert store.files("staging") == []

    doctor(**at(storePath="staging"))
    report = capsys.readouterr().out
    assert "the store: yes" in report
    net.save(f"file://{tmp_path}/net")
    model.save(f"file://{tmp_path}/model")
    kept = [store.filesystem.open_input_file(name).read() for name in store.files("checkpoints")]
    kept += [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    kept.append(f"{caplog.text}{report}{lost.value}{net.explainParams()}".encode())
    assert not [each for each in store.secrets if each.encode() in b"".join(kept)]


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize("pattern", ["rows", "r?ws", "rows/*.parquet"])
def test_parquet_is_read_where_it_is(store, at, kit, estimator, pattern):
    x, y = blobs()
    store.filesystem.create_dir(f"{store.path}/rows")
    for half in (0, 1):
        rows = pa.table({"features": x[half::2].tolist(), "label": y[half::2]})
        pq.write_table(rows, f"{store.path}/rows/{half}.parquet", filesystem=store.filesystem)
    net = estimator(optimizer="sgd", learningRate=0.5, **at())
    trained = net.fitOnParquet(f"{store.url}/{pattern}").getModel()
    plain = kit.train_plainly(kit.mlp(4, 8, 3), x, y, rate=0.5, epochs=1)
    assert_same_weights(kit.weights(trained), plain)


@on_hdfs
def test_a_model_is_saved_overwritten_and_loaded(store, df, kit, estimator):
    kit.Model(model=kit.mlp(4, 3)).save(path := f"{store.url}/model")
    model = estimator().fit(df)
    model.write().overwrite().save(path)
    assert store.files("model")
    assert kit.Model.load(path).transform(df).collect() == model.transform(df).collect()


@on_hdfs
def test_viewfs_one_replica_and_the_keys_of_another_store(spark, store, df, estimator):
    net = estimator(checkpointPath="viewfs://all/linked/viewed", storageOptions={"secret_key": "x"})
    with pytest.warns(UserWarning, match="storageOptions does nothing"):
        net.fit(df)
    jvm, settings = internals.hadoop(spark)
    paths = [jvm.org.apache.hadoop.fs.Path(name) for name in store.files("viewed")]
    assert {p.getFileSystem(settings).getFileStatus(p).getReplication() for p in paths} == {1}


@on_hdfs
def test_files_belong_to_sparks_user_alone(spark, store, at, df, estimator):
    estimator(**at(storePath="staging", checkpointPath="private")).fit(df)
    jvm, settings = internals.hadoop(spark)
    paths = map(jvm.org.apache.hadoop.fs.Path, ["/mine/private", *store.files("private")])
    found = [path.getFileSystem(settings).getFileStatus(path) for path in paths]
    assert {each.getOwner() for each in found} == {stores.HDFS_USER}
    assert {each.getPermission().toString() for each in found} == {"rwx------", "rw-------"}
    with pytest.raises(ConfigError, match="Cannot write to storePath.*allowed to write"):
        estimator(storePath=store.url, storageOptions={"user": "yarn"}).fit(df)


@on_hdfs
def test_ctrl_c_stops_a_fit(store, at, df, kit, estimator):
    def interrupt(**_):
        os.kill(driver, signal.SIGINT)
        time.sleep(500)

    driver = os.getpid()
    with pytest.raises(KeyboardInterrupt):
        estimator(callbacks=[kit.after_epoch(interrupt)], **at(storePath="staging")).fit(df)
    assert store.files("staging") == []


@pytest.mark.filterwarnings("ignore:Cannot remove the staging folder")
def test_a_server_that_stops_in_mid_fit_is_named(store, at, df, kit, estimator):
    server = store.server
    stop = kit.after_epoch(lambda **_: os.kill(server, signal.SIGKILL))
    with pytest.raises(ConfigError, match="Cannot write to storePath.*/mine/staging") as caught:
        estimator(callbacks=[stop], **at(storePath="staging")).fit(df)
    assert not [each for each in store.secrets if each in str(caught.value)]
