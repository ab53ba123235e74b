"""`preprocess` gets the same values in fit and transform, and is saved with the model."""

import json
import threading
import time
from datetime import date
from decimal import Decimal

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors

from spark_dl_ml import ConfigError, DataError
from spark_dl_ml.preprocess import DecodeImages, PadSequences
from tests.dataframes import frame, values
from tests.pictures import plain

BIG = 2**60 + 1  # No double holds it.


@pytest.fixture
def in_tokyo(spark):
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    yield
    spark.conf.unset("spark.sql.session.timeZone")


@pytest.mark.one_framework
@pytest.mark.usefixtures("either_udf", "in_tokyo")
def test_each_type_arrives_as_documented(spark, kit, estimator):
    cells = {
        "text string": "naïve\0",
        "blob binary": b"\0a\0",
        "day date": date(2024, 2, 29),
        "id long": BIG,
        "price decimal(5, 2)": Decimal("1.25"),
        "ids array<array<long>>": [[BIG], [1, 2]],
        "words array<string>": ["a", "b"],
        "pair struct<a: int, b: binary>": (1, b"x"),
    }
    good = list(cells.values())
    rows = [good, good, *([*good[:i], None, *good[i + 1 :]] for i in range(len(good)))]
    rows.append([*good[:5], [[None]], *good[6:]])
    df = spark.createDataFrame(rows, ", ".join(cells)).coalesce(1)
    df = df.selectExpr("*", "timestamp'2024-01-02 12:00:00' at", "7 label")
    df = df.crossJoin(frame(spark, vector=[Vectors.sparse(2, {1: 0.1})]))

    def check(c):
        assert list(c) == ["TEXT", *df_columns[1:]]
        assert (c["TEXT"][0], c["blob"][0], c["words"][0]) == ("naïve\0", b"\0a\0", ["a", "b"])
        assert (c["id"].tolist()[0], c["price"][0], c["vector"][0].tolist()) == (
            BIG,
            1.25,
            [0, 0.1],
        )
        assert [part.tolist() for part in c["ids"][0]] == [[BIG], [1, 2]]
        assert c["pair"][0] == {"a": 1, "b": b"x"}
        assert (str(c["day"][0]), str(c["at"][0])) == ("2024-02-29", "2024-01-02T03:00:00.000000")
        c["price"] += 5.75
        return c["price"][:, None]

    df_columns = [name for name in df.columns if name != "label"]
    params = {"featuresCols": ["TEXT", *df_columns[1:]], "handleInvalid": "keep", "learningRate": 0}
    with pytest.warns(UserWarning, match="Dropped 9 of 11"):
        model = estimator("mse", model=kit.scale(1), preprocess=check, **params).fit(df)
    assert model.history[0]["loss"] == 0
    assert (
        values(model.transform(df).select("prediction"), "prediction").tolist()
        == [7, 7] + [None] * 9
    )


@pytest.mark.slow_on_keras
@pytest.mark.parametrize("form", [pytest.param(tuple, marks=pytest.mark.slow), dict])
def test_sequences_of_any_length_train_and_score_after_a_save(
    spark, kit, estimator, tmp_path, form
):
    def by_name(columns):
        ids, mask = PadSequences()(columns["tokens"])
        return {"mask": mask, "ids": ids}

    tokens = [[1, 2, 3], [], [4], [4, 4, 4, 4, 1]]
    network = kit.bag()
    expected = [
        kit.predict(network, np.array([[*row, 0]]), np.array([[True] * len(row) + [False]])).item()
        for row in tokens
    ]
    df = frame(spark, tokens=tokens, label=[0.0] * 4)
    model = estimator(
        "mse",
        model=network,
        featuresCol="tokens",
        preprocess=PadSequences() if form is tuple else by_name,
        numWorkers=2 if form is dict else 1,  # In the last step, one has no row.
        batchSize=3,
        learningRate=0,
    ).fit(df)
    assert model.history[0]["loss"] == pytest.approx(np.square(expected).mean(), rel=1e-5)
    model.save(tmp_path / "model")
    assert b"spark_dl_ml._" not in (tmp_path / "model" / "preprocess.pkl").read_bytes()
    loaded = kit.Model.load(tmp_path / "model").setInferenceBatchSize(1)
    for each in (model, loaded):
        np.testing.assert_allclose(values(each.transform(df), "prediction"), expected, atol=1e-5)


@pytest.mark.heavy
@pytest.mark.one_framework
@pytest.mark.usefixtures("either_udf")
@pytest.mark.parametrize(
    ("source", "column"),
    [("binaryFile", "content"), pytest.param("image", "image", marks=pytest.mark.slow)],
)
def test_mixed_images_train_and_corrupt_ones_follow_handle_invalid(
    spark, kit, estimator, tmp_path, source, column
):
    files = [b"no image", plain(51), plain([0, 51, 255]), plain([255, 0, 51, 255], (2, 9))]
    files += [plain([51, 51, 51], kind="JPEG"), plain(0, (99, 99))[:60]]
    for number, content in enumerate(files):
        (tmp_path / f"{number}.img").write_bytes(content)
    df = spark.read.format(source).load(str(tmp_path))
    df = df.orderBy("path" if source == "binaryFile" else "image.origin").coalesce(1)
    df = df.selectExpr(column, "array(0F, 0F, 0F) label")
    expected = [[0.2] * 3, [0, 0.2, 1], [1, 0, 0.2], [0.2] * 3]
    params = {"featuresCol": column, "preprocess": DecodeImages(1), "inputShapes": [[3]]}
    net = estimator("mse", model=kit.scale(3), task="raw", learningRate=0, **params)

    with pytest.raises(DataError, match=f"'{column}'.*cannot be decoded.*handleInvalid"):
        net.fit(df)
    with pytest.warns(UserWarning, match="Dropped 2 of 6"):
        model = net.setHandleInvalid("keep").fit(df)
    assert model.history[0]["loss"] == pytest.approx(np.square(expected).mean(), abs=0.01)
    first, *scored, last = (row[0] for row in model.transform(df).select("prediction").collect())
    assert (first, last) == (None, None)
    np.testing.assert_allclose(scored, expected, atol=0.01)
    assert model.setHandleInvalid("skip").setInferenceBatchSize(1).transform(df).count() == 4


@pytest.mark.one_framework
def test_it_gets_one_batch_at_a_time_beside_the_step(df, estimator, tmp_path):
    def note(columns):
        if threading.current_thread() is not threading.main_thread():
            (tmp_path / f"{time.monotonic_ns():020}-{len(columns['features'])}").touch()
        return columns["features"]

    estimator(preprocess=note, batchSize=25).fit(df)
    assert [path.name[21:] for path in sorted(tmp_path.iterdir())] == ["25", "25", "10"]


@pytest.mark.slow_on_keras
def test_a_wrapped_network_with_two_heads_takes_it(df, kit):
    model = kit.Model(
        model=kit.two_heads(), preprocess=lambda c: 2 * c["features"], inputShapes=[[4]]
    )
    expected = kit.predict(kit.two_heads(), np.float32(2 * values(df, "features")))
    np.testing.assert_allclose(values(model.transform(df), "1_prediction"), expected[1], atol=1e-5)


@pytest.mark.slow_on_keras
@pytest.mark.usefixtures("spark")
def test_under_another_python_it_is_passed_to_load(kit, tmp_path):
    kit.Model(model=kit.mlp(4, 3), preprocess=lambda c: c["x"]).save(tmp_path / "model")
    file = tmp_path / "model" / "metadata" / "part-00000"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pythonVersion": "3.2"}))
    with pytest.raises(ConfigError, match=r"Python 3\.2.*preprocess=function"):
        kit.Model.load(tmp_path / "model")
    assert kit.Model.load(tmp_path / "model", preprocess=len).getPreprocess() is len


@pytest.mark.usefixtures("no_staging")
@pytest.mark.parametrize(
    ("column", "function", "words"),
    [
        ("features", lambda c: c["x"], r"failed on a trial batch.*\['features'\].*KeyError"),
        ("features", lambda c: c["features"][:2], r"5 rows.*shape \[2, 4\]"),
        ("features", lambda c: None, "NoneType"),
        ("features", lambda c: [[1] * n for n in range(5)], "unequal length"),
        ("features", lambda c: (c["features"],) * 2, "takes 1 inputs.*Have preprocess"),
        ("features", lambda c: {"wrong": c["features"]}, "wrong"),
        ("map(1, 2)", len, "takes no map"),
        ("array(" * 17 + "1" + ")" * 17, len, "nested 17 deep.*limit is 16"),
    ],
)
def test_mistakes_are_found_before_staging(df, estimator, column, function, words):
    with pytest.raises((ConfigError, DataError), match=words):
        estimator(preprocess=function).fit(df.selectExpr(f"{column} features", "label"))
