"""`fitOnParquet` trains as `fit` does on the same rows, and stages nothing."""

import os
import pickle
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.feature import StringIndexer
from pyspark.ml.linalg import Vectors

from spark_dl_ml import ConfigError, DataError
from spark_dl_ml.preprocess import PadSequences
from tests import petastorm_data
from tests.dataframes import assert_same_weights, blobs, frame

pytestmark = pytest.mark.usefixtures("spark", "no_staging")

PETASTORM = Path(__file__).parent.parent / "fixtures" / "petastorm_dataset"
X, Y = blobs()


@pytest.mark.slow_on_keras
@pytest.mark.any_spark
def test_partitioned_vectors_with_invalid_rows_equal_plain_training(
    spark, kit, estimator, tmp_path
):
    held, weight = np.arange(60) % 4 == 0, np.arange(60) % 2 + 0.5
    vectors = [
        Vectors.sparse(4, dict(enumerate(x))) if y else Vectors.dense(x)
        for x, y in zip(X, Y, strict=True)
    ]
    df = frame(spark, features=vectors, name=[f"c{y}" for y in Y], held=held, w=weight)
    df = (
        StringIndexer(inputCol="name", outputCol="label", stringOrderType="alphabetAsc")
        .fit(df)
        .transform(df)
    )
    folder = tmp_path / "rows 100%"
    df.write.partitionBy("w", "held").parquet(str(folder))
    broken = df.limit(1).withColumn("w", df.w + None)
    broken.write.partitionBy("w", "held").mode("append").parquet(str(folder))

    params = {"weightCol": "w", "validationIndicatorCol": "held", "handleInvalid": "skip"}
    net = estimator(optimizer="sgd", learningRate=0.5, epochs=2, numWorkers=2, **params)
    with pytest.warns(UserWarning, match="Dropped 1 of 61"):
        model = net.fitOnParquet(f"file:{folder}")
    plain = kit.train_plainly(
        kit.mlp(4, 8, 3), X[~held], Y[~held], rate=0.5, epochs=2, weight=weight[~held]
    )
    assert_same_weights(kit.weights(model.getModel()), plain)
    names = model.transform(df.drop("label")).schema["prediction"].metadata["ml_attr"]["vals"]
    assert names == ["c0.0", "c1.0", "c2.0"]


@pytest.mark.heavy
@pytest.mark.one_framework
def test_one_large_row_group_is_streamed_and_split_the_same_way_by_all(kit, estimator, tmp_path):
    rows = 150_000
    pq.write_table(
        pa.table({"features": np.ones(rows), "label": np.arange(rows) / rows}), tmp_path / "file"
    )
    params = {"validationFraction": 0.25, "memoryLimit": "256k", "batchSize": 10_000}
    net = estimator("mse", model=kit.scale(1), learningRate=0, numWorkers=2, **params)
    (record,) = net.fitOnParquet(tmp_path / "file").history
    assert record["rows"] == pytest.approx(0.75 * rows, rel=0.01)
    total = record["loss"] * record["rows"] + record["val_loss"] * (rows - record["rows"])
    assert total == pytest.approx(np.square(1 - np.arange(rows) / rows).sum(), rel=1e-6)


@pytest.mark.one_framework
def test_types_that_spark_does_not_write_arrive_whole(kit, estimator, tmp_path):
    columns = {
        "a.b": pa.array([200], pa.uint8()),
        "a": pa.array([Decimal("1.25")]),
        "fixed": pa.array([[1, 2]], pa.list_(pa.float32(), 2)),
        "large": pa.array([[3]], pa.large_list(pa.int16())),
    }
    pq.write_table(pa.table(columns | {"label": [[200, 1.25, 1, 2, 3]]}), tmp_path / "file")
    net = estimator("mse", model=kit.scale(5), featuresCols=list(columns))
    assert net.fitOnParquet(tmp_path).history[0]["loss"] == 0


@pytest.mark.slow_on_keras
def test_petastorms_arrays_and_images_are_decoded(kit, estimator):
    names = ["matrix", "packed", "picture", "deep"]
    x = np.float32([np.hstack([row[n].ravel() for n in names]) for row in petastorm_data.rows()])
    model = estimator("mse", model=kit.mlp(29, 1), featuresCols=names).fitOnParquet(PETASTORM)
    errors = kit.predict(kit.mlp(29, 1), x)[:, 0] - np.arange(7)
    assert model.history[0]["loss"] == pytest.approx(np.square(errors).mean(), rel=1e-5)

    def count(columns):
        return PadSequences()(columns)[1].sum(axis=1, keepdims=True)

    net = estimator("mse", model=kit.scale(1), featuresCol="ragged", preprocess=count)
    expected = np.square(np.arange(7) % 3 - np.arange(7)).mean()
    assert net.fitOnParquet(PETASTORM).history[0]["loss"] == pytest.approx(expected)


@pytest.mark.one_framework
def test_a_corrupt_encoded_image_follows_handle_invalid(kit, estimator, tmp_path):
    table = pq.read_table(PETASTORM, columns=["picture", "label"])
    pictures = [b"broken", *table["picture"].to_pylist()[1:]]
    pq.write_table(table.set_column(0, "picture", [pictures]), tmp_path / "file")
    shutil.copy(PETASTORM / "_common_metadata", tmp_path)
    net = estimator("mse", model=kit.mlp(18, 1), featuresCol="picture", inputShapes=[[18]])
    with pytest.raises(DataError, match="'picture'.*cannot decode.*handleInvalid"):
        net.fitOnParquet(tmp_path)
    with pytest.warns(UserWarning, match="Dropped 1 of 7"):
        assert net.setHandleInvalid("skip").fitOnParquet(tmp_path).history[0]["rows"] == 6


@pytest.mark.one_framework
def test_nothing_that_the_pickled_schema_names_is_called(estimator, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    table = pa.table({"features": [1.0], "label": [0]})
    pq.write_table(table, tmp_path / "file")
    metadata = {"dataset-toolkit.unischema.v1": pickle.dumps(MakesFolder())}
    pq.write_metadata(table.schema.with_metadata(metadata), tmp_path / "_common_metadata")
    with pytest.raises(DataError, match="Petastorm schema that cannot be read"):
        estimator().fitOnParquet(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.one_framework
@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"_SUCCESS": b"."}, "no Parquet files"),
        ({"a": {"features": [1]}, "b": b"a,b\n1,2\n"}, "/b' cannot be read as Parquet"),
        ({"a": {"features": [1]}, "b": {"features": [0.5]}}, "int64 in the first.*double in 'b'"),
        ({"a": {"features": [1]}, "b": {}}, "missing in 'b'"),
        ({"a": {"feature": [1]}}, "'features'.*Did you mean 'feature'"),
        ({"a": {"features": [1]}, "_delta_log/0.json": b"{}"}, "Delta table"),
    ],
)
def test_a_folder_that_is_no_data_set_is_explained(kit, estimator, tmp_path, files, words):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        if isinstance(content, bytes):
            (tmp_path / name).write_bytes(content)
        else:
            pq.write_table(pa.table(content | {"label": [0]}), tmp_path / name)
    with pytest.raises((ConfigError, DataError), match=words):
        estimator(model=kit.mlp(1, 2)).fitOnParquet(tmp_path)


@pytest.mark.heavy
@pytest.mark.one_framework
@pytest.mark.any_spark
def test_a_streams_sink_gives_the_rows_that_spark_reads(spark, df, estimator, tmp_path):
    source, sink = str(tmp_path / "source"), tmp_path / "the sink"
    df.write.parquet(source)
    stream = (
        spark.readStream.schema(df.schema).parquet(source).writeStream.trigger(availableNow=True)
    )
    stream.start(str(sink), checkpointLocation=str(tmp_path / "offsets")).awaitTermination()
    (sink / "part-left-over.parquet").write_bytes(next(sink.glob("part-*")).read_bytes())
    assert (
        estimator().fitOnParquet(sink).history[0]["rows"]
        == spark.read.parquet(str(sink)).count()
        == 60
    )
