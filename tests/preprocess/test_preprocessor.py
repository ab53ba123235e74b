"""What a `Preprocessor` says of itself makes it faster, and changes no result."""

import threading
import time
from contextlib import closing
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from spark_dl_ml import ConfigError
from spark_dl_ml._data.collator import Collator
from spark_dl_ml._data.columns import Column, TensorSpec
from spark_dl_ml._data.manifest import Totals
from spark_dl_ml._data.preprocessing import Preprocess
from spark_dl_ml._train.shard import Shard
from spark_dl_ml._worker.rank import physical_cores
from spark_dl_ml.preprocess import DecodeImages, Preprocessor
from tests import pictures
from tests.dataframes import blobs, values
from tests.faults import Diary
from tests.tables import table

WIDTH = 1 << 18  # So a row is 1 MiB.


class Widen(Preprocessor):
    """Notes how many calls run at once, and how many rows it has made."""

    def __init__(self, **promises):
        vars(self).update(promises)
        self.running, self.most_running, self.rows = set(), 0, 0

    def __call__(self, columns):
        self.running.add(threading.get_ident())
        self.most_running = max(self.most_running, len(self.running))
        self.rows += len(columns["x"])
        time.sleep(0.01 * (columns["x"][0] % 3 + 1))  # So they end in another order.
        self.running.remove(threading.get_ident())
        return np.repeat(columns["x"][:, None], WIDTH, 1).astype(np.float32)


def shard(function, threads, limit=1 << 30):
    given = Column(name="x", key="x", kind="scalar", dtype="int64")
    made = Column(name="made", key="preprocess()[0]", kind="made", dtype="float32")
    collator = Collator(
        inputs=(TensorSpec(columns=(made,), shape=(WIDTH,), dtype="float32", varies=True),),
        labels=(TensorSpec(columns=(given,), shape=(), dtype="int64"),),
        weight=None,
        shapes={"x": ()},
        preprocess=Preprocess(lambda: function, (given,), ("x",)),
    )
    rows, place = pa.table({"x": np.arange(60)}), {"rank": 0, "world": 1, "seed": 0}
    opened = partial(Shard, shuffle=True, memory_limit=limit, threads=threads, **place)
    return closing(opened(Totals(60, rows.nbytes), iter([rows]), collator))


def order(function, threads, skip=0):
    with shard(function, threads) as opened:
        batches = list(opened.batches(1, 9, skip))
    assert all((each.inputs[0][:, -1] == each.labels[0]).all() for each in batches)
    return [each.labels[0].tolist() for each in batches]


@pytest.mark.parametrize("by_row", [False, True])
def test_threads_keep_the_order_also_after_skipping(by_row):
    function, alone = Widen(threadSafe=True, rowWise=by_row), order(Widen(), 1)
    assert order(function, 4) == alone
    assert order(function, 3, skip=2) == alone[2:]
    assert function.most_running > 1


def test_only_a_function_that_says_so_gets_threads():
    class Replaced(Widen):
        threadSafe = True

    class Again(Replaced):
        def __call__(self, columns):
            return super().__call__(columns)

    functions = Widen(), Again(), Widen(threadSafe=True)
    for each in (*functions[:2], lambda columns: functions[2](columns)):
        order(each, 4)
    assert [each.most_running for each in functions] == [1, 1, 1]


def test_the_batches_ahead_stay_within_the_memory_limit():
    function = Widen(threadSafe=True)
    with shard(function, threads=16, limit=32 << 20) as opened:
        for taken, _ in enumerate(opened.batches(1, 2), start=1):
            time.sleep(0.05 if taken < 3 else 0)
            assert function.rows - 2 * taken <= 32 // 2


class Bytes(Preprocessor):
    threadSafe = rowWise = True
    scaling = (0.1, [-1, -2, -3, -4])

    def unscaled(self, columns):
        return np.clip(10 * columns["features"] + 30, 0, 255).astype(np.uint8)


@pytest.mark.slow_on_keras
def test_a_users_own_bytes_are_scaled_and_threads_change_no_weight(kit, estimator, conf, tmp_path):
    x, y = blobs()
    rows, floats = table(features=x, label=y), Bytes().unscaled({"features": x}) / 10 - [1, 2, 3, 4]
    net = estimator(batchSize=8, epochs=2, preprocess=Bytes(), model=kit.mlp(4, 8, 3, dropout=0.2))
    alone, diary = net.fit(rows), Diary(tmp_path)
    conf["spark.dlml.checkpointSeconds"], diary.at = "0", 11
    with pytest.warns(UserWarning, match="restarts on 1 worker"):
        model = net.setParams(coresPerWorker=3, callbacks=[kit.before_step(diary)]).fit(rows)
    np.testing.assert_equal(kit.weights(model.getModel()), kit.weights(alone.getModel()))
    expected = kit.predict(model.getModel(), floats.astype(np.float32))
    found = values(model.setTask("raw").transform(rows), "prediction")
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.one_framework
def test_unscaled_must_give_bytes_that_its_scaling_suits(estimator, rows):
    for scaling in (1 / 255, ([1, 2, 3], 0)):
        (function := Bytes()).scaling = scaling
        with pytest.raises(ConfigError, match=r"must be \(factor, offset\).*shape \[4\]"):
            estimator(preprocess=function).fit(rows)

    class Floats(Bytes):
        def unscaled(self, columns):
            return columns["features"]

    with pytest.raises(ConfigError, match="unscaled must return an array of uint8, not of float"):
        estimator(preprocess=Floats()).fit(rows)


def test_a_subclass_of_a_helper_is_called_for_its_own_result():
    torch = pytest.importorskip("torch")
    from spark_dl_ml import TorchModel

    class Inverted(DecodeImages):
        threadSafe, scaling = True, DecodeImages(1).scaling

        def __call__(self, columns):
            return 1 - super().__call__(columns)

    model = TorchModel(model=torch.nn.Flatten(), preprocess=Inverted(1), device="cpu")
    found = model.predict(pd.DataFrame({"features": [pictures.plain((255, 0, 51))]}))
    np.testing.assert_allclose(found.prediction[0], [0, 1, 0.8], atol=1e-6)


@pytest.mark.one_framework
@pytest.mark.skipif(physical_cores() < 2, reason="needs two cores")
def test_preprocess_takes_the_cores_that_a_small_network_leaves(df, estimator, caplog):
    caplog.set_level("INFO", "spark_dl_ml")
    estimator(preprocess=Bytes()).fit(df)
    assert "with 1 core(s)" in caplog.text
    assert "runs preprocess on 2 cores" in caplog.text
