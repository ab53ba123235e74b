"""Every kind of column reaches the network the same in fit and transform."""

from decimal import Decimal

import numpy as np
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors

from spark_dl_ml import DataError
from tests.dataframes import assert_same_weights, blobs, frame, values

pytestmark = pytest.mark.usefixtures("either_udf")


def echo(kit, estimator, df, expected, **params):
    """The network returns its input, so a loss of 0 shows that fit fed it `expected` too."""
    expected = np.asarray(expected, dtype=float)
    flat = expected.reshape(len(expected), -1)
    rows = [(*row, label) for row, label in zip(df.collect(), flat.tolist(), strict=True)]
    df = df.sparkSession.createDataFrame(rows, df.selectExpr("*", "array(0D) y").schema)
    network = kit.scale(*expected.shape[1:])
    model = estimator(
        "mse", model=network, labelCol="y", learningRate=0.0, task="raw", **params
    ).fit(df)
    assert model.history[0]["loss"] == pytest.approx(0, abs=1e-9)
    assert model.getInputShapes() == [list(expected.shape[1:])]
    scored = model.transform(df)
    np.testing.assert_allclose(values(scored, "prediction"), flat, rtol=1e-6)
    assert scored.drop("prediction").collect() == df.collect()


@pytest.mark.slow_on_keras
def test_dense_and_sparse_vectors_give_the_same_tensors(spark, kit, estimator):
    vectors = [Vectors.dense(1, 0, 3), Vectors.sparse(3, {2: 5}), Vectors.sparse(3, {})]
    echo(kit, estimator, frame(spark, features=vectors), [[1, 0, 3], [0, 0, 5], [0, 0, 0]])


@pytest.mark.slow_on_keras
def test_nested_arrays_keep_their_shape(spark, kit, estimator):
    cells = np.arange(18).reshape(3, 2, 3)
    df = spark.createDataFrame([(cell,) for cell in cells.tolist()], "features array<array<int>>")
    echo(kit, estimator, df, cells)


@pytest.mark.slow_on_keras
def test_columns_of_every_type_and_name_are_joined(spark, kit, estimator):
    names = ["a.b", "with space", "back`tick", "café", "Upper", "x); DROP TABLE t; --"]
    schema = "a decimal(5, 2), b boolean, c byte, d array<float>, e long, f short"
    rows = [(Decimal("1.25"), True, -3, [1.0, 2.0], 7, 8), (Decimal(2), False, 4, [3.0, 4.0], 9, 1)]
    df = spark.createDataFrame(rows, schema).toDF(*names)
    wanted = ["a.b", "`with space`", "back`tick", "CAFÉ", "upper", names[-1]]
    expected = [[1.25, 1, -3, 1, 2, 7, 8], [2, 0, 4, 3, 4, 9, 1]]
    echo(kit, estimator, df, expected, featuresCols=wanted)


@pytest.mark.slow
def test_input_shapes_reshape_a_vector(spark, kit, estimator):
    x = np.arange(12.0).reshape(2, 6)
    echo(kit, estimator, frame(spark, features=x), x.reshape(2, 1, 2, 3), inputShapes=[[1, 2, 3]])


def test_ids_stay_exact_beside_floats_and_nulls(spark, kit, estimator):
    user = 2**60 + np.arange(10)  # As doubles these are all the same.
    item, floats = np.arange(10) % 5, blobs(10, width=3)[0][:, :2]
    columns = {"a": floats[:, 0], "b": floats[:, 1], "label": np.zeros(10)}
    df = frame(spark, user=user, item=item, **columns)
    net = estimator("mse", model=kit.recommender(), featuresCols=["user", "item", ["a", "b"]])
    model = net.setLearningRate(0).fit(df)
    expected = kit.predict(kit.recommender(), user[:, None], item[:, None], floats)[:, 0]
    assert model.history[0]["loss"] == pytest.approx((expected**2).mean(), rel=1e-5)
    with_null = df.union(df.limit(1).selectExpr("null", "item", "a", "b", "label")).coalesce(1)
    scored = model.setHandleInvalid("skip").transform(with_null)
    np.testing.assert_allclose(values(scored, "prediction"), expected, atol=1e-6)


@pytest.mark.slow
def test_a_one_hot_label_trains_like_an_index(spark, kit, estimator):
    x, y = blobs()
    df = frame(spark, features=x, label=y, one_hot=[Vectors.sparse(3, {int(c): 1}) for c in y])
    by_index = estimator(metrics=["accuracy"]).fit(df)
    one_hot = estimator("one_hot", labelCol="one_hot", metrics=["accuracy"]).fit(df)
    assert_same_weights(kit.weights(one_hot.getModel()), kit.weights(by_index.getModel()))
    assert one_hot.history[0]["accuracy"] == by_index.history[0]["accuracy"]


@pytest.mark.heavy
@pytest.mark.slow_on_keras
def test_very_wide_vectors_are_staged_sparse(spark, kit, estimator, tmp_path):
    width = 1_000_000
    vectors = [Vectors.sparse(width, [row, 500_000, width - 1], [1, 2, 3]) for row in range(40)]
    df = frame(spark, features=vectors, label=np.ones(40))

    def check(**_):
        staged = list(tmp_path.glob("*/train/*.parquet"))
        assert sum(pq.read_metadata(path).num_rows for path in staged) == 40
        assert sum(path.stat().st_size for path in staged) < 20_000

    network = kit.mlp(width, 1)
    params = {"batchSize": 8, "storePath": tmp_path, "callbacks": [kit.after_epoch(check)]}
    model = estimator("mse", model=network, **params).fit(df)
    expected = kit.predict(model.getModel(), np.float32([v.toArray() for v in vectors[:3]]))
    actual = values(model.transform(df), "prediction")
    np.testing.assert_allclose(actual[:3], expected[:, 0], atol=1e-6)


@pytest.mark.slow_on_keras
@pytest.mark.parametrize(
    ("partitions", "lengths"),
    [pytest.param([3], "0, 2, 3", marks=pytest.mark.slow), ([1, 1], "2, 3")],
)
def test_arrays_of_unequal_length_are_named(spark, kit, estimator, partitions, lengths):
    rows = sum(partitions)
    df = frame(spark, partitions, xs=[[1.0, 2.0], [1.0, 2.0, 3.0], []][:rows], label=[0.0] * rows)
    with pytest.raises(DataError, match=f"'xs'.*lengths {lengths}"):
        estimator("mse", model=kit.mlp(2, 1), featuresCol="xs").fit(df)


@pytest.mark.slow_on_keras
def test_invalid_rows_follow_handle_invalid(spark, kit, estimator):
    bad = [None, [1.0, None], [np.nan, 1.0], [np.inf, 1.0], [1e300, 1.0]]
    cells = [[1.0, 2.0], *bad, [3.0, 4.0]]
    df = spark.createDataFrame([(c, 1) for c in cells], "features array<double>, label int")
    net = estimator(model=kit.mlp(2, 2))
    with pytest.raises(DataError, match="'features' holds a null"):
        net.fit(df)
    with pytest.warns(UserWarning, match="Dropped 5 of 7 rows"):
        model = net.setHandleInvalid("keep").fit(df)
    assert model.history[0]["rows"] == 2

    kept = model.transform(df).collect()
    for name in ("rawPrediction", "probability", "prediction"):
        assert [row[name] is None for row in kept] == [False, *[True] * 5, False]
    assert model.setHandleInvalid("skip").transform(df).collect() == [kept[0], kept[-1]]
    assert model.transform(df.where("features is null")).collect() == []
    with pytest.raises(Exception, match="'features' holds a null"):
        model.setHandleInvalid("error").transform(df).collect()


@pytest.mark.slow_on_keras
def test_a_null_vector_gets_null_outputs(spark, kit):
    df = frame(spark, features=[Vectors.dense(1, 2), None])
    model = kit.Model(model=kit.mlp(2, 2), task="classification", handleInvalid="keep")
    assert [row.probability is None for row in model.transform(df).collect()] == [False, True]


@pytest.mark.heavy
@pytest.mark.one_framework
def test_a_nested_field_or_another_kind_of_frame_gets_its_remedy(df, kit, estimator):
    with pytest.raises(DataError, match=r"a field of a struct.*col\('parent.features'\)"):
        estimator(featuresCol="parent.features").fit(df.selectExpr("struct(*) parent", "label"))
    labels = df.select("label")
    for other, remedy in [
        (labels.pandas_api(), "to_spark"),
        (labels.toPandas(), "createDataFrame"),
    ]:
        for call in (estimator().fit, kit.Model(model=kit.mlp(4, 3)).transform):
            with pytest.raises(DataError, match=f"Expected a Spark DataFrame.*{remedy}"):
                call(other)
