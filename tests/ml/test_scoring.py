"""The output columns, against the network run directly and MLlib's evaluators."""

import numpy as np
import pytest
from pyspark.ml import Pipeline, evaluation
from pyspark.ml.feature import IndexToString, StringIndexer, VectorAssembler
from sklearn.metrics import hamming_loss, roc_auc_score

from spark_dl_ml import ConfigError, DataError
from tests.dataframes import blobs, frame, softmax, values

X, Y = blobs()


@pytest.mark.slow_on_keras
@pytest.mark.any_spark
def test_classification_works_with_stock_stages(spark, kit, estimator):
    def build(input_shapes, num_classes):
        assert (input_shapes, num_classes) == ([[4]], 3)
        return kit.mlp(4, num_classes)

    names = np.array(["ant", "bee", "cat"])[Y.astype(int)]
    df = frame(spark, name=names, **{f"f{i}": X[:, i] for i in range(4)})
    stages = [
        VectorAssembler(inputCols=["f0", "f1", "f2", "f3"], outputCol="features"),
        StringIndexer(inputCol="name", outputCol="label", stringOrderType="alphabetDesc"),
        estimator(model=build, epochs=30, learningRate=0.1),
        IndexToString(inputCol="prediction", outputCol="guess"),
    ]
    fitted = Pipeline(stages=stages).fit(df)
    scored = fitted.transform(df)
    logits = kit.predict(fitted.stages[2].getModel(), X)
    assert scored.columns[-4:] == ["rawPrediction", "probability", "prediction", "guess"]
    np.testing.assert_allclose(values(scored, "rawPrediction"), logits, atol=1e-5)
    np.testing.assert_allclose(values(scored, "probability"), softmax(logits), atol=1e-5)
    accuracy = evaluation.MulticlassClassificationEvaluator(metricName="accuracy").evaluate(scored)
    assert accuracy == pytest.approx((values(scored, "guess") == names).mean())
    assert accuracy > 0.9


@pytest.mark.slow_on_keras
def test_a_builder_is_sized_from_the_data_without_metadata(rows, kit, estimator):
    def build(input_shapes, num_classes, hidden):
        return kit.mlp(input_shapes[0][0], hidden, num_classes)

    model = estimator(
        model=build, modelParams={"hidden": 5}, featuresCols=["features", "label"]
    ).fit(rows)
    assert [array.size for array in kit.weights(model.getModel())] == [25, 5, 15, 3]


@pytest.mark.slow_on_keras
@pytest.mark.parametrize(
    ("loss", "last"),
    [("binary", None), pytest.param("binary_probabilities", "sigmoid", marks=pytest.mark.slow)],
)
def test_one_output_gives_two_classes(spark, kit, estimator, loss, last):
    x, y = blobs(classes=2)
    df = frame(spark, features=x, label=y == 1).selectExpr("*", "double(label) y")
    model = estimator(loss, model=kit.mlp(4, 1, last=last), threshold=0.3).fit(df)
    output = kit.predict(model.getModel(), x)[:, 0]
    positive = output if last else 1 / (1 + np.exp(-output))
    scored = model.transform(df)
    np.testing.assert_allclose(
        values(scored, "probability"), np.c_[1 - positive, positive], atol=1e-6
    )
    np.testing.assert_array_equal(values(scored, "prediction"), positive > 0.3)
    area = evaluation.BinaryClassificationEvaluator(labelCol="y").evaluate(scored)
    assert area == pytest.approx(roc_auc_score(y, positive))


@pytest.mark.slow_on_keras
def test_multilabel(spark, kit, estimator):
    hot = X[:, :3] > 0.5
    indices = [np.flatnonzero(row).astype(float).tolist() for row in hot]
    df = frame(spark, features=X, label=hot.astype(int), indices=indices)
    model = estimator("binary", model=kit.mlp(4, 3)).fit(df)
    scored, predicted = model.transform(df), kit.predict(model.getModel(), X) > 0
    assert model.getTask() == "multilabel"
    assert [row.prediction for row in scored.collect()] == [
        list(np.flatnonzero(p)) for p in predicted
    ]
    evaluator = evaluation.MultilabelClassificationEvaluator(
        labelCol="indices", metricName="hammingLoss"
    )
    assert evaluator.evaluate(scored) == pytest.approx(hamming_loss(hot, predicted))


@pytest.mark.slow_on_keras
def test_regression_of_several_values_gives_a_vector(spark, kit, estimator):
    df = frame(spark, features=X, label=X[:, :2])
    model = estimator("mse", model=kit.mlp(4, 2)).fit(df)
    scored = model.transform(df)
    assert scored.dtypes[2:] == [("prediction", "vector")]
    np.testing.assert_allclose(
        values(scored, "prediction"), kit.predict(model.getModel(), X), atol=1e-5
    )


@pytest.mark.parametrize(
    ("keys", "labels"),
    [
        pytest.param(None, ["kind", "size"], marks=pytest.mark.slow),
        (["kind", "size"], ["size", "kind"]),
    ],
)
def test_each_label_has_its_loss_and_columns(spark, kit, estimator, keys, labels):
    df = frame(spark, features=X, kind=Y, size=X[:, 0])
    per_label = {"kind": ("classes", 2.0), "size": ("mse", 0.5)}
    model = estimator(
        [per_label[name][0] for name in labels],
        model=kit.two_heads(keys),
        labelCols=labels,
        lossWeights=[per_label[name][1] for name in labels],
        learningRate=0.0,
        metrics=["accuracy", "mae"],
    ).fit(df)
    logits, size = kit.predict(kit.two_heads(keys), X)
    entropy = -np.log(softmax(logits)[np.arange(60), Y.astype(int)]).mean()
    record, error = model.history[0], size[:, 0] - X[:, 0]
    assert record["loss"] == pytest.approx(2 * entropy + 0.5 * (error**2).mean(), rel=1e-5)
    assert record["kind_loss"] == pytest.approx(entropy, rel=1e-5)
    assert record["size_mae"] == pytest.approx(np.abs(error).mean(), rel=1e-5)
    assert record["kind_accuracy"] == pytest.approx((logits.argmax(1) == Y).mean())
    scored = model.transform(df)
    assert scored.columns[3:] == [
        "kind_rawPrediction",
        "kind_probability",
        "kind_prediction",
        "size_prediction",
    ]
    np.testing.assert_allclose(values(scored, "size_prediction"), size[:, 0], atol=1e-5)


@pytest.mark.slow_on_keras
def test_a_head_without_a_label_comes_out_raw(df, kit, estimator):
    network = kit.two_heads()
    if kit.NAME == "torch":  # Weights that would not train are refused, unless they are frozen.
        network.second.requires_grad_(False)
    else:
        network.layers[-1].trainable = False
    model = estimator(model=network, rawPredictionCol="", probabilityCol="p").fit(df)
    scored = model.transform(df)
    assert scored.dtypes[2:] == [
        ("p", "vector"),
        ("prediction", "double"),
        ("1_prediction", "array<float>"),
    ]
    np.testing.assert_allclose(
        values(scored, "1_prediction"), kit.predict(model.getModel(), X)[1], atol=1e-5
    )


@pytest.mark.slow_on_keras
@pytest.mark.usefixtures("either_udf")
@pytest.mark.parametrize("rows", [9, pytest.param(1, marks=pytest.mark.slow), 0])
def test_any_batch_size_gives_the_same_rows(df, kit, rows):
    network = kit.mlp(4, 8, 3, batch_norm=True, dropout=0.5)
    model = kit.Model(model=network, task="classification")
    few = df.limit(rows)
    small, large = (model.transform(few, {model.inferenceBatchSize: size}) for size in (4, 100))
    assert small.schema == large.schema == model.transform(df).schema
    for scored in (small, large):
        expected = kit.predict(network, X)[:rows]
        np.testing.assert_allclose(
            values(scored, "rawPrediction").reshape(rows, 3), expected, atol=1e-5
        )


@pytest.mark.slow_on_keras
@pytest.mark.usefixtures("either_udf")
def test_a_wrapped_network_with_named_heads(df, kit):
    network = kit.two_heads(["a", "b"])
    scored = kit.Model(model=network, inputShapes=[[4]]).transform(df)
    for name, expected in zip(
        ["a_prediction", "b_prediction"], kit.predict(network, X), strict=True
    ):
        np.testing.assert_allclose(values(scored, name), expected, atol=1e-5)


@pytest.mark.parametrize("last", [None, "softmax"])
def test_softmax_is_applied_once_to_a_wrapped_network(rows, kit, last):
    scored = kit.Model(model=kit.mlp(4, 3, last=last), task="classification").transform(rows)
    expected = softmax(kit.predict(kit.mlp(4, 3), X))
    np.testing.assert_allclose(values(scored, "probability"), expected, atol=1e-6)


@pytest.mark.slow_on_keras
def test_a_wrapped_network_with_more_than_was_assumed_asks_for_input_shapes(df, kit):
    with pytest.raises(Exception, match="Set inputShapes"):
        kit.Model(model=kit.mlp(4, 3), task="regression").transform(df).collect()


@pytest.mark.slow_on_keras
def test_two_models_in_one_query_and_a_refit_keep_their_own_weights(df, kit, estimator):
    net = estimator(probabilityCol="", predictionCol="")
    first, second = (
        net.fit(df, {net.learningRate: rate, net.rawPredictionCol: name})
        for rate, name in ((0.01, "a"), (1.0, "b"))
    )
    scored = second.transform(first.transform(df))
    for model, name in ((first, "a"), (second, "b")):
        np.testing.assert_allclose(
            values(scored, name), kit.predict(model.getModel(), X), atol=1e-5
        )


@pytest.mark.slow_on_keras
@pytest.mark.any_spark
def test_transform_runs_no_job_and_checks_what_it_can(spark, df, kit, estimator):
    model = estimator().fit(df)
    spark.sparkContext.setJobGroup(model.uid, "")
    try:
        scored = model.transform(df)
        assert spark.sparkContext.statusTracker().getJobIdsForGroup(model.uid) == []
        scored.collect()
        assert spark.sparkContext.statusTracker().getJobIdsForGroup(model.uid) != []
    finally:
        spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)
    with pytest.raises(DataError, match="'rawPrediction' already exists"):
        model.transform(scored)
    with pytest.raises(DataError, match=r"'label' has 1 values.*\[4\]"):
        model.transform(df, {model.featuresCol: "label"})
    with pytest.raises(ConfigError, match="has no network"):
        kit.Model().transform(df)


@pytest.mark.slow_on_keras
@pytest.mark.any_spark
@pytest.mark.usefixtures("either_udf")
@pytest.mark.parametrize(
    ("column", "width"), [("features", 4), pytest.param("label", 1, marks=pytest.mark.slow)]
)
def test_parquet_with_a_vector_column_is_scored(spark, df, kit, tmp_path, column, width):
    df.coalesce(1).write.parquet(str(tmp_path / "rows"))
    model = kit.Model(model=kit.mlp(width, 3), featuresCol=column)
    scored = model.transform(spark.read.parquet(str(tmp_path / "rows")))
    assert scored.collect() == model.transform(df.coalesce(1)).collect()


@pytest.mark.any_spark
@pytest.mark.one_framework
def test_parquet_without_a_vector_column_gets_vectors(spark, kit, tmp_path):
    x, network = blobs()[0], kit.mlp(4, 3)
    frame(spark, features=x.tolist()).coalesce(1).write.parquet(path := str(tmp_path / "rows"))
    scored = kit.Model(model=network, task="classification").transform(spark.read.parquet(path))
    np.testing.assert_allclose(values(scored, "rawPrediction"), kit.predict(network, x), atol=1e-5)


@pytest.mark.heavy
@pytest.mark.slow_on_keras
@pytest.mark.any_spark
def test_a_stream_is_scored_across_a_restart(spark, df, kit, tmp_path):
    source, sink, saved = (str(tmp_path / name) for name in ("in", "out", "model"))
    kit.Model(model=kit.mlp(4, 3), handleInvalid="skip").save(saved)
    for arriving in ("label = 0", "label > 0"):
        df.where(arriving).write.parquet(source, "append")
        stream = kit.Model.load(saved).transform(spark.readStream.schema(df.schema).parquet(source))
        writer = stream.writeStream.option("checkpointLocation", str(tmp_path / "checkpoint"))
        assert writer.trigger(availableNow=True).start(sink).awaitTermination(120)
    scored = spark.read.parquet(sink)
    assert sorted(values(scored, "features").tolist()) == sorted(values(df, "features").tolist())
    expected = kit.predict(kit.mlp(4, 3), np.float32(values(scored, "features")))
    np.testing.assert_allclose(values(scored, "prediction"), expected, atol=1e-5)
