"""Fine-tuning a model by name."""

import itertools
import random

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel
from transformers import pipeline

from spark_dl_ml import ConfigError, DataError, HuggingFaceEstimator, HuggingFaceModel
from spark_dl_ml._storage.store import FileStore
from tests import pictures
from tests.tables import table
from tests.tasks import hub

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.imports("peft", "transformers.models.bert.modeling_bert"),
]
close = np.testing.assert_allclose

WORDS = {
    "animal": ["dog", "horse", "sparrow", "tiger", "rabbit", "salmon"],
    "food": ["bread", "cheese", "soup", "pasta", "cake", "salad"],
    "vehicle": ["truck", "bicycle", "train", "car", "bus", "tractor"],
}
FORMS = ["A {}.", "I saw the {} today", "What a {}!", "Her {} is old", "Look, a {}", "One more {}"]
QUICK = {"learningRate": 0.001, "epochs": 12, "verbose": 0}


def sentences(places=slice(None)):
    pairs = itertools.product(WORDS, FORMS)
    rows = [(form.format(w), topic) for topic, form in pairs for w in WORDS[topic][places]]
    random.Random(0).shuffle(rows)
    return pd.DataFrame(rows, columns=["features", "label"])


def rows_of(frame):
    return table(**frame.to_dict("list"))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return hub.tiny_bert(
        tmp_path_factory.mktemp("bert"), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )


@pytest.mark.slow
def test_a_hundred_rows_are_enough_with_no_param_set():
    model = HuggingFaceEstimator(model=hub.MINILM).fit(rows_of(sentences(slice(5))))
    unseen = sentences(slice(5, 6))
    assert (model.predict(unseen).predictedLabel == unseen.label).mean() > 0.6
    assert sum(each["rows"] for each in model.history) >= 150 * 7


@pytest.mark.parametrize("more", [{}, {"lora": 4, "learningRate": 0.005, "numWorkers": 2}])
def test_string_labels_are_learned_and_transformers_opens_the_result(bert, more, tmp_path):
    frame = sentences()
    model = HuggingFaceEstimator(model=bert, **QUICK | more).fit(rows_of(frame))
    found = model.predict(frame)
    assert (found.predictedLabel == frame.label).mean() > 0.9
    assert model.labels == sorted(WORDS)
    model.savePretrained(tmp_path)
    right = pipeline("text-classification", str(tmp_path))(frame.features.tolist())
    assert found.predictedLabel.tolist() == [each["label"] for each in right]
    close(found.probability.map(max), [each["score"] for each in right], atol=1e-5)
    pd.testing.assert_frame_equal(HuggingFaceModel(model=tmp_path).predict(frame), found)
    with pytest.raises(ConfigError, match="keeps its model"):
        model.setModel(tmp_path).predict(frame)


def test_the_best_epoch_on_held_out_rows_is_kept(bert):
    frame = sentences().assign(held=lambda f: f.index < 20)
    frame.loc[frame.held, "label"] = frame.label[::-1][:20].tolist()  # So that training harms.
    tuner = HuggingFaceEstimator(model=bert, validationIndicatorCol="held", **QUICK)
    model, held = tuner.fit(rows_of(frame)), frame[frame.held]
    pairs = zip(model.predict(held).probability, held.label.map(model.labels.index), strict=True)
    losses = [each["val_loss"] for each in model.history]
    assert len(losses) == 12
    assert min(losses) < losses[-1]
    assert np.mean([-np.log(p[c]) for p, c in pairs]) == pytest.approx(min(losses), abs=1e-4)


def test_with_lora_only_the_adapter_is_checkpointed_and_sent_back(bert, tmp_path, monkeypatch):
    fetched, get = [], FileStore.get
    monkeypatch.setattr(FileStore, "get", lambda *a: fetched.append(get(*a)) or fetched[-1])
    tuner = HuggingFaceEstimator(model=bert, lora=2, checkpointPath=tmp_path, epochs=1, verbose=0)
    network = tuner.fit(rows_of(sentences())).getModel()
    whole = sum(each.nbytes for each in network.parameters())
    assert sum(map(len, fetched[0].values())) < whole / 20
    assert 0 < max(each.stat().st_size for each in tmp_path.rglob("*.checkpoint")) < whole / 20
    before = transformers.AutoModel.from_pretrained(bert).embeddings.word_embeddings.weight
    assert torch.equal(network.bert.embeddings.word_embeddings.weight, before)


@pytest.mark.parametrize("more", [{}, pytest.param({"lora": 4}, marks=pytest.mark.slow)])
def test_a_fractional_label_of_any_scale_is_a_regression(bert, more, tmp_path):
    prices = {"animal": 1e6 + 0.5, "food": 1e6 + 1000, "vehicle": 1e6 + 3000}
    frame = sentences().assign(label=lambda f: f.label.map(prices))
    more = more and more | {"learningRate": 0.005}
    model = HuggingFaceEstimator(model=bert, **QUICK | more).fit(rows_of(frame))
    found = model.predict(frame)
    assert list(found) == ["prediction"]
    assert (found.prediction - frame.label).abs().mean() < 400
    model.savePretrained(tmp_path)
    right = pipeline("text-classification", str(tmp_path))(frame.features.tolist())
    close(found.prediction, [each["score"] for each in right], rtol=1e-6)


@pytest.mark.parametrize(
    ("values", "labels"),
    [([0.0, 1.0, 2.0], [0, 1, 2]), ([1.0, 3.0, 5.0], []), ([10, 20, 30], [10, 20, 30])],
)
def test_whole_numbers_are_classes_unless_they_are_doubles_and_no_indices(bert, values, labels):
    frame = sentences().assign(label=lambda f: f.label.map(dict(zip(WORDS, values, strict=True))))
    model = HuggingFaceEstimator(model=bert, epochs=1, verbose=0).fit(rows_of(frame))
    assert model.labels == labels
    assert not labels or set(model.predict(frame).prediction) <= set(labels)


@pytest.mark.parametrize("values", [[0, 1, 3], range(3000)], ids=["a gap", "thousands"])
def test_doubles_that_may_be_indices_or_counts_are_refused(bert, values):
    label = np.random.default_rng(0).permutation(np.array(values, float))
    with pytest.raises(DataError, match="may be classes or counts"):
        HuggingFaceEstimator(model=bert).fit(table(features=["a"] * len(label), label=label))


@pytest.mark.parametrize(
    ("problem", "values", "labels"),
    [("classification", [1.0, 3.0, 5.0], [1, 3, 5]), ("regression", [0.0, 1.0, 2.0], [])],
)
def test_problem_type_overrules_the_labels_values(bert, problem, values, labels):
    frame = sentences().assign(label=lambda f: f.label.map(dict(zip(WORDS, values, strict=True))))
    tuner = HuggingFaceEstimator(model=bert, problemType=problem, epochs=1, verbose=0)
    assert tuner.fit(rows_of(frame)).labels == labels


def test_tags_on_words_give_tags_for_words_and_entities_for_a_text(bert):
    frame, kinds = sentences(), {w: f"B-{k}" for k, words in WORDS.items() for w in words}
    words = [text.rstrip(".!").split() for text in frame.features]
    tags = [[kinds.get(word, "O") for word in row] for row in words]
    model = HuggingFaceEstimator(model=bert, **QUICK).fit(table(features=words, label=tags))
    assert model.predict(pd.DataFrame({"features": words})).prediction.tolist() == tags
    (entity,) = model.predict("I saw the tiger today")
    assert (entity["label"], entity["text"], entity["start"]) == ("animal", "tiger", 10)


def test_images_are_learned_without_the_corrupt_one(tmp_path):
    colours = {"red": (200, 0, 0), "blue": (0, 0, 200)}
    names = [*colours] * 20
    files = [pictures.plain(np.add(colours[name], i)) for i, name in enumerate(names)]
    tuner = HuggingFaceEstimator(model=hub.tiny_vit(tmp_path), handleInvalid="skip", **QUICK)
    with pytest.warns(UserWarning, match="Dropped 1 of 41"):
        model = tuner.fit(table(features=[*files, b"junk"], label=[*names, "green"]))
    assert model.labels == ["blue", "red"]
    assert model.predict(pd.DataFrame({"features": files})).predictedLabel.tolist() == names


def test_lora_adapts_the_convolutions_of_a_network_without_linear_layers(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    folder = hub.saved(hub.tiny_vit(tmp_path), before := transformers.ResNetModel(config))
    tuner = HuggingFaceEstimator(model=folder, lora=2, epochs=2, validationFraction=0, verbose=0)
    after = tuner.fit(table(features=hub.photos(), label=[*"abab"])).getModel().resnet
    first = [each.embedder.embedder.convolution.weight for each in (after, before)]
    assert torch.linalg.matrix_rank((first[0] - first[1]).flatten(1), rtol=0.01) in (1, 2)


def test_a_head_of_the_same_size_is_new_too(tmp_path):
    folder = hub.tiny_bert(tmp_path, "ForSequenceClassification", num_labels=3)
    tuner = HuggingFaceEstimator(model=folder, epochs=1, learningRate=1e-12, verbose=0)
    before = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    after = tuner.fit(rows_of(sentences())).getModel()
    assert not torch.allclose(after.classifier.weight, before.classifier.weight, atol=0.01)
    assert torch.allclose(after.bert.pooler.dense.weight, before.bert.pooler.dense.weight)


def test_cross_validation_on_string_labels_saves_and_loads(spark, bert, tmp_path):
    frame = spark.createDataFrame(sentences()).toDF("text", "topic")
    tuner = HuggingFaceEstimator(
        model=bert, promptTemplate="Say: {text}", labelCol="topic", **QUICK
    )
    grid = [{tuner.learningRate: rate} for rate in (1e-9, 0.002)]
    judge = MulticlassClassificationEvaluator(labelCol="index", metricName="accuracy")
    search = CrossValidator(estimatorParamMaps=grid, evaluator=judge, numFolds=2, seed=0)
    best = search.setEstimator(tuner.setLabelIndexCol("index")).fit(frame)
    assert best.avgMetrics[0] < 0.5 < best.avgMetrics[1]
    best.save(str(tmp_path / "saved"))
    loaded = CrossValidatorModel.load(str(tmp_path / "saved"))
    assert loaded.transform(frame).collect() == best.transform(frame).collect()
    assert loaded.bestModel.history == best.bestModel.history


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"featuresCol": "count"}, "takes a column of strings"),
        ({"labelCol": "count"}, "classes or counts. Set problemType"),
        ({"labelCol": "topci"}, "does not exist"),
        ({"task": "token-classification"}, "arrays of words"),
    ],
)
def test_a_mistake_is_refused_before_staging(bert, params, words, no_staging):
    frame = sentences().assign(count=lambda f: f.index % 50 * 1.0)
    with pytest.raises(DataError, match=words):
        HuggingFaceEstimator(model=bert, **params).fit(rows_of(frame))
