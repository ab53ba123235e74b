"""The way of rows and weights where machines share no folder, here taken in local mode."""

import pytest
from pyspark.sql import functions

from spark_dl_ml import HalvingSearch
from spark_dl_ml._cluster import context
from tests.dataframes import assert_same_weights, blobs, frame
from tests.faults import Diary, assert_same_fit

pytestmark = pytest.mark.one_framework


@pytest.fixture
def apart(monkeypatch, spark, df):
    def part():
        monkeypatch.setattr(context, "shares_machine", lambda spark: False)

    def cached():
        return spark.sparkContext._jsc.sc().getPersistentRDDs().size()

    df.count()
    before = cached()
    yield part
    assert cached() == before


@pytest.mark.parametrize(
    "params",
    [{"validationFraction": 0.3}, pytest.param({"shuffle": False}, marks=pytest.mark.slow)],
)
def test_the_weights_are_those_of_a_fit_with_a_store(
    spark, kit, estimator, apart, stagings, params
):
    x, y = blobs(1001, width=300)
    rows = frame(spark, partitions=[0, 1000, 1], features=x, label=y)
    net = estimator(model=kit.mlp(300, 1000, 3), numWorkers=2, epochs=2, **params)
    shared = net.fit(rows)
    apart()
    assert_same_fit(kit, net.fit(rows), shared)
    assert len(stagings) == 1


@pytest.mark.heavy
@pytest.mark.any_spark
def test_sorted_rows_and_a_rank_without_any(spark, kit, estimator, apart):
    apart()
    net = estimator("mse", model=kit.mlp(1, 1), numWorkers=2, batchSize=20_000)
    rows = spark.range(0, 50_000, 1, 2).select(functions.rand().alias("features"), "id")
    spark.conf.set("spark.sql.adaptive.enabled", "false")
    try:
        sorted_rows = rows.orderBy("features").withColumn("label", functions.lit(1.0))
        assert net.fit(sorted_rows).history[0]["rows"] == 50_000
    finally:
        spark.conf.unset("spark.sql.adaptive.enabled")
    assert net.fit(frame(spark, features=[1.0], label=[1.0])).history[0]["rows"] == 1


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("keeps", "epochs"),
    [pytest.param(False, [1, 2, 1, 2, 3], marks=pytest.mark.slow), (True, [1, 2, 3])],
)
def test_a_restart_goes_on_only_from_a_checkpoint_path(
    df, kit, estimator, apart, tmp_path, keeps, epochs
):
    net, diary = estimator(epochs=3, batchSize=16), Diary(tmp_path, at=3)
    whole = net.fit(df)
    apart()
    net.setParams(callbacks=[kit.after_epoch(diary)])
    with pytest.warns(UserWarning, match="restarts"):
        assert_same_fit(
            kit, net.setCheckpointPath(tmp_path / "c" if keeps else None).fit(df), whole
        )
    assert diary.read() == epochs


@pytest.mark.slow
def test_parquet_is_read_where_it_is(df, kit, estimator, apart, tmp_path):
    df.write.parquet(str(tmp_path / "rows"))
    shared = estimator().fitOnParquet(tmp_path / "rows")
    apart()
    assert_same_fit(kit, estimator().fitOnParquet(tmp_path / "rows"), shared)


@pytest.mark.slow
def test_a_paused_trial_goes_on(df, kit, estimator, apart):
    net = estimator(epochs=3, batchSize=16, validationFraction=0.2)
    whole = net.fit(df, {net.learningRate: 0.1})
    apart()
    maps = [{net.learningRate: 0}, {net.learningRate: 0.1}]
    best = HalvingSearch(estimator=net, estimatorParamMaps=maps).fit(df).bestModel
    assert_same_weights(kit.weights(best.getModel()), kit.weights(whole.getModel()), 0)
