"""The Petastorm backend keeps the Arrow backend's promises, on the stack where Petastorm runs."""

from importlib.util import find_spec

import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors

from spark_dl_ml import ConfigError, DataError
from tests import petastorm_data
from tests.dataframes import assert_same_weights, blobs, frame


def needs_petastorm(test):
    skip = pytest.mark.skipif(not find_spec("petastorm"), reason="see `make test-spark35`")
    return pytest.mark.spark35_only(skip(test))


SETTING = "petastorm.spark.converter.parentCacheDirUrl"


@pytest.mark.slow_on_keras
def test_on_a_stack_where_it_cannot_run_the_error_has_the_install_line(
    df, kit, estimator, monkeypatch
):
    monkeypatch.setattr(pa, "__version__", "26.0.1")
    words = rf'pyarrow 14 or older.*26\.0\.1.*pip install "\.\[petastorm,{kit.NAME}\]"'
    with pytest.raises(ConfigError, match=words):
        estimator(dataBackend="petastorm").fit(df)


@needs_petastorm
@pytest.mark.usefixtures("no_staging")
def test_uneven_partitions_on_two_workers_equal_plain_training(spark, kit, estimator, tmp_path):
    x, y = blobs(101)
    held, weight = np.arange(101) % 10 == 3, np.linspace(0.5, 2, 101)
    x[::2, 1] = 0
    vectors = [Vectors.sparse(4, {i: v for i, v in enumerate(row) if v}) for row in x]
    df = frame(spark, [100, 0, 1], features=vectors, label=y, held=held, w=weight)
    params = {"weightCol": "w", "validationIndicatorCol": "held", "batchSize": 30, "shuffle": False}
    net = estimator(optimizer="sgd", learningRate=0.5, epochs=2, numWorkers=2, **params)
    model = net.setDataBackend("petastorm").setStorePath(tmp_path).fit(df)
    kept = {"x": x[~held], "y": y[~held], "weight": weight[~held]}
    plain = kit.train_plainly(kit.mlp(4, 8, 3), rate=0.5, epochs=2, batch=30, **kept)
    assert_same_weights(kit.weights(model.getModel()), plain)
    assert not list(tmp_path.iterdir())


@needs_petastorm
@pytest.mark.one_framework
def test_each_row_of_many_row_groups_comes_once_through_its_reader(spark, kit, estimator, tmp_path):
    def note(columns):
        import sys
        import threading

        if threading.current_thread() is not threading.main_thread():
            assert "petastorm.arrow_reader_worker" in sys.modules
            assert columns["text"] == [f"{n}\0" for n in columns["id"] - 2**60]
            np.save(tmp_path / str(columns["id"][0]), columns["id"])
        return np.zeros((len(columns["id"]), 1))

    wide = ["id + shiftleft(1L, 60) id", "concat(id, char(0)) text", "repeat(uuid(), 30) padding"]
    df = spark.range(0, 20_001, 1, 2).selectExpr(*wide, "timestamp_seconds(id) at", "0 label")
    params = {"featuresCols": ["id", "text", "padding", "at"], "batchSize": 2000, "numWorkers": 2}
    estimator("mse", model=kit.scale(1), preprocess=note, dataBackend="petastorm", **params).fit(df)
    seen = np.concatenate([np.load(path) for path in tmp_path.iterdir()])
    assert sorted(seen - 2**60) == list(range(20_001))


@needs_petastorm
@pytest.mark.one_framework
@pytest.mark.parametrize("before", [None, "file:///the/users/own"])
def test_rows_are_never_stale_and_the_setting_is_restored(spark, kit, estimator, tmp_path, before):
    def read_file(batches):
        for _ in batches:
            yield pa.RecordBatch.from_pydict({"features": [1], "label": [int(source.read_text())]})

    source = tmp_path / "value"
    df = spark.range(0, 1, 1, 1).mapInArrow(read_file, "features long, label long")
    net = estimator("mse", model=kit.scale(1), dataBackend="petastorm", storePath=tmp_path)
    if before:
        spark.conf.set(SETTING, before)
    for label in (3, 5):
        source.write_text(str(label))
        assert net.fit(df).history[0]["loss"] == (label - 1) ** 2
    assert spark.conf.get(SETTING, None) == before
    spark.conf.unset(SETTING)


@needs_petastorm
@pytest.mark.one_framework
def test_invalid_rows_and_nested_arrays_are_as_with_arrow(spark, kit, estimator, tmp_path):
    rows = [([[1, 2]], [1, 2]), ([[3, None]], [0, 0]), (None, [0, 0])]
    df = spark.createDataFrame(rows, "features array<array<int>>, label array<byte>")
    net = estimator("mse", model=kit.scale(1, 2), dataBackend="petastorm", storePath=tmp_path)
    with pytest.raises(DataError, match="'features' holds a null"):
        net.fit(df)
    with pytest.warns(UserWarning, match="Dropped 2 of 3"):
        assert net.setHandleInvalid("skip").fit(df).history[0]["loss"] == 0
    with pytest.raises(DataError, match="nothing to train on"):
        net.fit(df.limit(0))
    assert not list(tmp_path.iterdir())
    assert spark.conf.get(SETTING, None) is None


@needs_petastorm
@pytest.mark.one_framework
def test_what_it_cannot_do_is_refused(df, estimator, tmp_path):
    net = estimator(dataBackend="petastorm")
    arrays = df.selectExpr("array(label, 1, 2, 3) features", "label")
    with pytest.raises(ConfigError, match="array or struct such as 'features'.*'arrow'"):
        net.fit(arrays, {net.preprocess: lambda columns: columns["features"]})
    with pytest.raises(ConfigError, match="no space"):
        net.fit(df, {net.storePath: tmp_path / "a b"})
    with pytest.raises(ConfigError, match="no storageOptions"):
        net.setStorageOptions({"key": "x"}).fit(df)


@needs_petastorm
@pytest.mark.one_framework
def test_plain_petastorm_reads_what_the_arrow_backend_stages(df, kit, estimator, tmp_path):
    def read(**_):
        from petastorm import make_batch_reader

        with make_batch_reader(f"file://{next(tmp_path.glob('*/train'))}") as reader:
            np.save(tmp_path / "seen", np.vstack([np.c_[each.x0_0, each.y0] for each in reader]))

    estimator(storePath=tmp_path, callbacks=[kit.after_epoch(read)]).fit(df)
    assert sorted(np.load(tmp_path / "seen.npy").tolist()) == sorted(np.c_[blobs()].tolist())


@needs_petastorm
@pytest.mark.one_framework
def test_a_data_set_that_it_has_just_written_trains(spark, kit, estimator, tmp_path):
    petastorm_data.write(spark, tmp_path / "rows")
    x = np.float32([row["picture"].ravel() for row in petastorm_data.rows()])
    net = estimator("mse", model=kit.mlp(18, 1), featuresCol="picture", inputShapes=[[18]])
    errors = kit.predict(kit.mlp(18, 1), x)[:, 0] - np.arange(7)
    loss = net.fitOnParquet(tmp_path / "rows").history[0]["loss"]
    assert loss == pytest.approx(np.square(errors).mean(), rel=1e-5)
