"""What a fit or a transform holds at once, by NumPy's own count, and what it computes twice."""

import gc
import io
import tracemalloc
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyspark.sql import functions

from spark_dl_ml._data.collator import Collator
from spark_dl_ml._data.columns import Column, TensorSpec
from spark_dl_ml._data.digest import Digest
from spark_dl_ml._data.manifest import Totals
from spark_dl_ml._train import shuffle_buffer
from spark_dl_ml._train.shard import Shard
from spark_dl_ml.preprocess import DecodeImages
from tests.dataframes import assert_same_weights, blobs, values, wait_for
from tests.tables import table


@contextmanager
def at_most(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes << 20
    finally:
        tracemalloc.stop()


@pytest.mark.heavy
@pytest.mark.one_framework
def test_many_classes_are_scored_a_slice_at_a_time(kit):
    x, network = blobs(4000)[0], kit.mlp(4, 20_000)
    model = kit.Model(model=network, task="classification", probabilityCol="", rawPredictionCol="")
    rows = table([4000], features=x)
    with at_most(30):
        scored = model.transform(rows)
    expected = np.hstack([kit.predict(network, part).argmax(1) for part in np.split(x, 20)])
    np.testing.assert_array_equal(values(scored, "prediction"), expected)


@pytest.mark.one_framework
@pytest.mark.any_spark
def test_spark_takes_a_batch_back_in_slices(spark, kit, either_udf):
    df = spark.range(0, 700, 1, 1).selectExpr("id", "if(id % 9 = 0, null, array(id / 7)) features")
    network = kit.mlp(1, 10_000)
    model = kit.Model(model=network, task="classification", handleInvalid="skip")
    scored = model.transform(df).select("id", "prediction")
    ids = np.flatnonzero(np.arange(700) % 9)
    expected = kit.predict(network, np.float32(ids[:, None] / 7)).argmax(1)
    assert scored.collect() == list(zip(ids, expected, strict=True))


def test_sparse_rows_are_dense_for_one_micro_batch():
    width, rows = 250_000, 256
    vector = Column(name="x", key="x", kind="vector", dtype="float32")
    label = Column(name="y", key="y", kind="scalar", dtype="int64")
    collator = Collator(
        inputs=(TensorSpec(columns=(vector,), shape=(width,), dtype="float32"),),
        labels=(TensorSpec(columns=(label,), shape=(), dtype="int64"),),
        weight=None,
        shapes={"x": (width,), "y": ()},
    )
    numbers = range(rows)
    sparse = pa.table({"x": [[1.0]] * rows, "x_indices": [[n] for n in numbers], "y": numbers})
    total, place = Totals(rows, sparse.nbytes), {"rank": 0, "world": 1, "seed": 0}
    shard = Shard(total, iter([sparse]), collator, shuffle=True, memory_limit=1 << 26, **place)
    with closing(shard), at_most(40):
        (batch,) = shard.batches(1, rows)
        for part in batch.split(32):
            np.testing.assert_array_equal(part.ready().inputs[0].argmax(1), part.labels[0])


@pytest.mark.slow_on_keras
@pytest.mark.any_backend
def test_batches_that_are_made_late_train_as_plain_ones(kit, estimator):
    x, y = blobs(9, width=600_000)
    network, params = (
        kit.mlp(600_000, 3),
        {"optimizer": "sgd", "learningRate": 1e-5, "batchSize": 8},
    )
    net = estimator(model=network, memoryLimit="60m", accumulationSteps=3, shuffle=False, **params)
    model = net.fit(table(features=pa.array(list(x)), label=y))
    expected = kit.train_plainly(network, x, y, rate=1e-5, epochs=1, batch=8)
    assert_same_weights(kit.weights(model.getModel()), expected, 1e-7)


def test_the_slices_of_a_streamed_shard_grow_as_its_rows_do():
    def slices(rows):
        whole = pa.table({"x": np.arange(rows)})
        with closing(
            shuffle_buffer.make_buffer([whole], whole.nbytes, 20_000, np.random.default_rng(0))
        ) as held:
            read = pa.concat_tables(held.read(np.random.default_rng(1)))
            np.testing.assert_array_equal(np.sort(read["x"]), whole["x"])
            return sum(map(len, held._runs))

    assert slices(200_000) <= 10.1 * slices(20_000)


def test_huge_rows_have_the_released_digest_in_little_memory():
    values = pa.array(np.arange(5_000_000, dtype=np.float32))
    rows = pa.table({"x": pa.ListArray.from_arrays([0, 7, 7, 3_000_000, 5_000_000], values)})
    with at_most(16):
        assert Digest.of(rows) == Digest(content=13700505938638784869, order=2054447319)


def test_a_long_thin_image_is_refused_by_its_header():
    Image.new("1", (1, 2_000_000)).save(file := io.BytesIO(), "PNG")
    with pytest.raises(ValueError, match="a side longer than the limit"):
        DecodeImages(8)([file.getvalue()])


@pytest.mark.heavy
@pytest.mark.one_framework
@pytest.mark.any_spark
def test_a_dropped_models_broadcast_is_freed_once_no_frame_needs_it(spark, df, kit):
    def held():
        total = 0
        for file in set(folder.iterdir()) - before:
            with suppress(FileNotFoundError):  # It may go at this very moment.
                total += file.stat().st_size
        return total >> 20

    folder = Path(spark.sparkContext._temp_dir)
    before, network = set(folder.iterdir()), kit.mlp(4, 3000, 3000, 1)
    kept = kit.Model(model=network).transform(df).select("prediction")
    assert kit.Model(model=network).transform(df).collect()
    gc.collect()
    wait_for(lambda: held() < 50)
    assert len(kept.collect()) == 60


@pytest.mark.one_framework
@pytest.mark.any_spark
@pytest.mark.parametrize(
    "reason",
    [
        "preprocess",
        pytest.param("doubles", marks=pytest.mark.slow),
        pytest.param("doubles by shape", marks=pytest.mark.slow),
    ],
)
def test_an_aggregate_is_computed_once(spark, kit, estimator, reason):
    calls = spark.sparkContext.accumulator(0)
    counted = functions.udf(lambda number: calls.add(1) or number, "long")
    sums = spark.range(0, 40, 1, 2).groupBy(counted("id") % 8).agg(functions.avg("id").alias("x"))
    params = {
        "preprocess": {"preprocess": lambda columns: np.array(columns["features"])},
        "doubles": {"model": kit.in_float64},
        "doubles by shape": {"model": lambda input_shapes: kit.in_float64(), "inputShapes": [[4]]},
    }
    estimator(**params[reason]).fit(sums.selectExpr("array(x, x, x, x) features", "0 label"))
    assert calls.value == 40
