"""Spark's own stages get the right answers from a Model, and MLlib's habits work on it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.feature import IndexToString, StringIndexer
from pyspark.ml.linalg import Vectors
from pyspark.sql import Row

import spark_dl_ml
from spark_dl_ml import ConfigError, DataError, TorchModel
from tests.dataframes import blobs, frame, softmax, values
from tests.tables import table

X, Y = blobs()


def linear(weight, bias=0):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(*np.shape(weight)[::-1])
    layer.weight.data[:], layer.bias.data[:] = torch.tensor(weight), torch.tensor(bias)
    return layer


def test_the_default_evaluator_judges_two_logits_by_their_difference(spark):
    x = np.random.default_rng(0).normal(size=(200, 2))
    model = TorchModel(model=linear([[-1, 5], [1, 5]]), task="classification")
    scored = model.transform(frame(spark, features=x, label=(x[:, 0] > 0) * 1.0)).cache()
    assert BinaryClassificationEvaluator().evaluate(scored) == pytest.approx(1)
    np.testing.assert_allclose(values(scored, "rawPrediction"), x[:, :1] * [-1, 1], atol=1e-5)


@pytest.mark.parametrize("last", ["sigmoid", "softmax", "log_softmax"])
def test_the_raw_prediction_ranks_rows_as_the_probability_does(last):
    nn = pytest.importorskip("torch").nn
    layer = {"sigmoid": nn.Sigmoid(), "softmax": nn.Softmax(1), "log_softmax": nn.LogSoftmax(1)}
    network = nn.Sequential(linear([[-0.2, 1, 0, 0], [0.2, 1, 0, 0]]), layer[last])
    scored = TorchModel(model=network, task="classification").transform(table(features=X))
    raw, probability = (values(scored, name)[:, 1] for name in ("rawPrediction", "probability"))
    assert raw.argsort().tolist() == probability.argsort().tolist()


@pytest.mark.heavy
def test_thresholds_and_single_rows_are_as_in_logistic_regression(df):
    theirs = LogisticRegression(maxIter=3, regParam=0.5).fit(df)
    network = linear(theirs.coefficientMatrix.toArray(), theirs.interceptVector.toArray())
    ours = TorchModel(model=network, task="classification", inputShapes=[[4]])
    plain = values(theirs.transform(df), "prediction")
    for each in (ours, theirs):
        each.setThresholds([0.1, 0.5, 0.4])
    expected = values(theirs.transform(df), "prediction")
    assert (expected != plain).any()
    assert values(ours.transform(table(features=X)), "prediction").tolist() == expected.tolist()

    vector = Vectors.sparse(4, {1: 2.0, 2: 0.5})
    for row in (vector, Row(features=vector, other=1), {"features": vector.toArray()}):
        assert ours.predict(row) == theirs.predict(vector)
    for method in ("predictRaw", "predictProbability"):
        found, wanted = (getattr(each, method)(vector) for each in (ours, theirs))
        assert found.squared_distance(wanted) < 1e-10
    assert (ours.numClasses, ours.numFeatures) == (theirs.numClasses, theirs.numFeatures)


@pytest.mark.one_framework
def test_thresholds_must_suit_the_classes(estimator, rows):
    with pytest.raises(ConfigError, match="thresholds has 2 entries, but the model has 3 classes"):
        estimator(thresholds=[0.5, 0.5]).fit(rows)
    with pytest.raises(ConfigError, match="At most one of them may be 0"):
        estimator(thresholds=[0, 0, 1])


@pytest.mark.one_framework
def test_one_row_of_several_columns_needs_their_names(kit):
    model = kit.Model(model=kit.mlp(2, 1), featuresCols=["a", "b"], task="regression")
    expected = kit.predict(kit.mlp(2, 1), np.float32([[1, 2]])).item()
    assert model.predict({"b": 2.0, "a": 1.0}) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(DataError, match="takes the columns .'a', 'b'.. Pass them as a dict"):
        model.predict([1.0, 2.0])
    with pytest.raises(DataError, match="For a pandas DataFrame call predict"):
        model.predictRaw(pd.DataFrame({"a": [1.0], "b": [2.0]}))


@pytest.mark.one_framework
def test_a_model_shows_how_it_was_fitted_also_after_loading(spark, kit, estimator, rows, tmp_path):
    net = estimator()
    net.fit(rows, {net.learningRate: 0.25}).save(str(tmp_path / "model"))
    model = kit.Model.load(str(tmp_path / "model"))
    assert (model.getLearningRate(), model.getOrDefault("batchSize")) == (0.25, 256)
    assert model.extractParamMap()[net.learningRate] == 0.25
    assert (model.numClasses, model.numFeatures, model.labels) == (3, 4, [0, 1, 2])
    assert not hasattr(model, "getStorageOptions")
    with pytest.raises(ConfigError, match="has no Param 'epochs'"):
        model.setParams(epochs=2)


@pytest.mark.heavy
@pytest.mark.one_framework
@pytest.mark.any_spark
def test_label_index_col_is_a_string_indexer_that_keeps_unknown_classes(spark, estimator):
    named = frame(spark, features=X, kind=[["it's", "b", "a`"][int(y)] for y in Y])
    indexer = StringIndexer(inputCol="kind", outputCol="label").fit(named)
    model = estimator(labelIndexCol="index").fit(indexer.transform(named)).setLabelCol("kind")
    new = frame(spark, features=X[:5], kind=["b", "new", None, "it's", "a`"])
    expected = values(indexer.setHandleInvalid("keep").transform(new), "label").tolist()
    assert values(model.transform(new), "index").tolist() == [*expected[:2], None, *expected[3:]]
    assert "index" not in model.transform(new.drop("kind")).columns


@pytest.mark.heavy
def test_a_pretrained_classifier_has_the_names_in_its_config(spark):
    transformers = pytest.importorskip("transformers")
    torch = pytest.importorskip("torch")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
    names = ["low", "mid", "high"]
    config = transformers.BertConfig(
        **sizes, id2label=dict(enumerate(names)), initializer_range=1.0
    )
    torch.manual_seed(0)
    network, ids = (
        transformers.BertForSequenceClassification(config).eval(),
        [[1, 2], [8, 5], [3, 3]],
    )
    model = TorchModel(model=network, featuresCol="input_ids", task="classification")
    scored = model.transform(frame(spark, input_ids=ids))
    found = values(IndexToString(inputCol="prediction", outputCol="name").transform(scored), "name")
    logits = network(torch.tensor(ids)).logits.detach().numpy()
    assert found.tolist() == [names[each] for each in logits.argmax(1)]
    assert model.labels == names
    served = model.predict(pd.DataFrame({"input_ids": ids})).probability.tolist()
    np.testing.assert_allclose(served, softmax(logits), atol=1e-5)


def test_a_served_model_of_format_version_2_predicts_the_class_and_not_its_index():
    pytest.importorskip("torch")
    served = spark_dl_ml._load_pyfunc(Path(__file__).parents[1] / "fixtures" / "pyfunc_tabular_v2")
    found = served.predict(pd.DataFrame({"x": [-0.8, 0.8]}))
    assert found.prediction.tolist() == found.predictedLabel.tolist() == [-1, 1]
    expected = [[0.9999803, 1.96256e-05], [5.48124e-05, 0.9999452]]
    np.testing.assert_allclose(found.probability.tolist(), expected, rtol=1e-4)
