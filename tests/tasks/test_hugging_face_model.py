"""A model by name gives what its makers' own code gives."""

import datetime
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.linalg import VectorUDT
from transformers import pipeline

from spark_dl_ml import ConfigError, DataError, HuggingFaceModel
from tests.tables import table
from tests.tasks import hub
from tests.tasks.hub import MIXED

pytestmark = pytest.mark.heavy
close = np.testing.assert_allclose


def scored(cells, **params):
    return HuggingFaceModel(**params).predict(pd.DataFrame({"features": cells}))


def check_classes(model, cells, answers):
    found = model.predict(pd.DataFrame({"features": cells}))
    assert found.predictedLabel.tolist() == [each[0]["label"] for each in answers]
    assert [model.labels[int(each)] for each in found.prediction] == found.predictedLabel.tolist()
    for probability, answer in zip(found.probability, answers, strict=True):
        close(sorted(probability, reverse=True), [each["score"] for each in answer], atol=2e-5)


@pytest.fixture(scope="module")
def sentiment():
    return HuggingFaceModel(model=hub.SST2)


@pytest.mark.parametrize(
    ("name", "prefix"), [(hub.MINILM, ""), pytest.param(hub.E5, "query: ", marks=pytest.mark.slow)]
)
def test_embeddings_are_those_of_sentence_transformers(name, prefix):
    from sentence_transformers import SentenceTransformer

    found = scored(MIXED, model=name, promptTemplate=prefix + "{features}")
    right = SentenceTransformer(name).encode([prefix + each for each in MIXED])
    close(found.prediction.tolist(), right, atol=1e-5)


@pytest.mark.parametrize("pooling", ["cls", "max", "lasttoken"])
def test_a_models_own_pooling_length_and_layers_count(pooling, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    encoder = Transformer(hub.tiny_bert(tmp_path / "bert"), max_seq_length=12)
    maker = SentenceTransformer(modules=[encoder, Pooling(32, pooling), Dense(32, 5)])
    maker.save(str(tmp_path / "own"))
    close(scored(MIXED, model=tmp_path / "own").prediction.tolist(), maker.encode(MIXED), atol=1e-5)


def test_a_template_takes_columns_of_any_type_and_leaves_their_braces(tmp_path):
    model = HuggingFaceModel(model=hub.tiny_bert(tmp_path))
    right = model.predict(pd.DataFrame({"features": ["{x} {n}: [3, 4] for 1.50 in 2020, 0.1"]}))
    model.setPromptTemplate("{a b}: {n} for {price:.2f} in {day:%Y}, {share}")
    cells = {"a b": ["{x} {n}"], "n": [[3, 4]], "price": [1.5], "day": [datetime.date(2020, 1, 2)]}
    found = model.predict(pd.DataFrame(cells | {"share": np.float32([0.1])}))
    assert found.prediction[0] == right.prediction[0]


def test_a_reranker_gives_the_number_of_its_makers():
    from sentence_transformers import CrossEncoder

    pairs = [("Was the soup warm?", each) for each in MIXED]
    model = HuggingFaceModel(model=hub.RERANKER, featuresCols=["query", "text"])
    found = model.predict(pd.DataFrame(pairs, columns=["query", "text"]))
    assert list(found) == ["prediction"]
    close(found.prediction, CrossEncoder(hub.RERANKER).predict(pairs), atol=1e-4)


@pytest.mark.parametrize("problem", [None, "regression"])
def test_one_output_has_the_pipelines_activation(problem, tmp_path):
    folder = hub.tiny_bert(
        tmp_path, "ForSequenceClassification", num_labels=1, problem_type=problem
    )
    right = pipeline("text-classification", folder)(MIXED, truncation=True)
    close(scored(MIXED, model=folder).prediction, [each["score"] for each in right], atol=1e-5)


def test_sentiment_has_its_names_and_probabilities(sentiment):
    maker = pipeline("text-classification", hub.SST2, top_k=None, truncation=True)
    check_classes(sentiment, MIXED, maker(MIXED))


def test_a_multilabel_model_names_each_label_above_the_threshold(tmp_path):
    settings = {"id2label": dict(enumerate("abcd")), "problem_type": "multi_label_classification"}
    folder = hub.tiny_bert(tmp_path, "ForSequenceClassification", **settings)
    right = pipeline("text-classification", folder, top_k=None, truncation=True)(MIXED)
    names = [sorted(each["label"] for each in row if each["score"] > 0.5) for row in right]
    assert any(names)
    assert scored(MIXED, model=folder).predictedLabel.tolist() == names


@pytest.mark.parametrize("template", [None, "It is about {}, I think."])
def test_zero_shot_is_the_pipelines(tmp_path, template):
    names = dict(enumerate(["contradiction", "entailment", "neutral"]))
    ids = {name: index for index, name in names.items()}
    folder = hub.tiny_bert(tmp_path, "ForSequenceClassification", id2label=names, label2id=ids)
    labels, texts = ["food", "the {view}", "a long wait for a table"], list(filter(None, MIXED))
    options = {"hypothesis_template": template} if template else {}
    right = pipeline("zero-shot-classification", folder)(texts, labels, **options)
    answers = [
        [{"label": n, "score": s} for n, s in zip(each["labels"], each["scores"], strict=True)]
        for each in right
    ]
    model = HuggingFaceModel(model=folder, candidateLabels=labels, hypothesisTemplate=template)
    check_classes(model, texts, answers)


def test_an_end_token_in_one_text_does_not_stop_bart(tmp_path):
    sizes = {
        f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "ffn_dim")
    }
    network = transformers.BartForSequenceClassification(
        transformers.BartConfig(d_model=16, **sizes)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("facebook/bart-large-mnli")
    model = HuggingFaceModel(model=hub.saved(tmp_path, network, tokenizer))
    texts = ["Hello world", "was <s>10</s> now 5"]
    together = model.predict(pd.DataFrame({"features": texts})).probability.tolist()
    alone = [model.predict(pd.DataFrame({"features": [each]})).probability[0] for each in texts]
    close(together, alone, atol=1e-6)


def test_entities_are_whole_and_found_in_a_text_of_any_length():
    short = ["Angela Merkel met Siemens in Gelsenkirchen.", "Nothing here.", "😀 in  New York"]
    long = "It rained all day. " * 130 + "Then Wolfgang flew to Oslo."
    *found, empty, late = scored([*short, "", long], model=hub.NER).prediction
    maker = pipeline("token-classification", hub.NER, aggregation_strategy="first")
    for ours, theirs in zip(found, maker(short), strict=True):
        assert [(e["label"], e["text"], e["start"], e["end"]) for e in ours] == [
            (e["entity_group"], e["word"], e["start"], e["end"]) for e in theirs
        ]
        close([e["score"] for e in ours], [e["score"] for e in theirs], atol=1e-5)
    assert (len(found[0]), empty) == (3, [])
    assert maker(long) == []  # It stops at the model's length.
    assert (late[-1]["label"], long[late[-1]["start"] : late[-1]["end"]]) == ("LOC", "Oslo")


def test_images_are_classified_through_the_models_own_processor():
    answers = pipeline("image-classification", hub.RESNET)(hub.opened(hub.photos()), top_k=1000)
    check_classes(HuggingFaceModel(model=hub.RESNET), hub.photos(), answers)


def test_image_embeddings_are_the_pooled_output():
    right = pipeline("image-feature-extraction", hub.DINO, pool=True)(hub.opened(hub.photos()))
    close(scored(hub.photos(), model=hub.DINO).prediction.tolist(), np.vstack(right), atol=2e-4)


def test_a_classifiers_embedding_does_not_pass_a_random_pooler(tmp_path):
    folder, files = hub.tiny_vit(tmp_path), hub.photos()
    states = pipeline("image-feature-extraction", folder)(hub.opened(files))
    found = scored(files, model=folder, task="image-feature-extraction")
    close(found.prediction.tolist(), np.vstack(states)[:, 0], atol=1e-5)


@pytest.fixture(scope="module")
def whisper():
    return HuggingFaceModel(model=hub.WHISPER, handleInvalid="keep", errorCol="why")


def test_speech_of_any_rate_and_channels_is_the_pipelines(whisper):
    first, second = hub.spoken("Good morning, how are you today?"), hub.spoken("Thank you.")
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.wav\n#EXT-X-ENDLIST\n"
    files = [hub.recording(first, 44100, 2, "flac", "flac"), playlist, hub.recording(second)]
    found = whisper.predict(pd.DataFrame({"features": [*files, files[2][:70]]}))
    right = pipeline("automatic-speech-recognition", hub.WHISPER)([first, second])
    assert found.prediction.tolist() == [right[0]["text"], None, right[1]["text"], None]
    assert "morning" in found.prediction[0]
    assert found.why.str.contains("audio file cannot be decoded").tolist()[1::2] == [True, True]


@pytest.mark.slow
def test_long_and_compressed_speech_is_heard_to_its_end(whisper):
    first, last = hub.spoken("Good morning, how are you today?"), hub.spoken("Thank you very much.")
    long = np.concatenate([first, np.zeros(28 * 16000, np.float32), last])
    files = [hub.recording(long), hub.recording(first, 48000, 2, "mp4", "aac")]
    files.append(hub.recording(first, 22050, 1, "mp3", "mp3"))
    found, *compressed = whisper.predict(pd.DataFrame({"features": files})).prediction
    maker = pipeline("automatic-speech-recognition", hub.WHISPER)
    assert found == maker(long, return_timestamps=True)["text"]
    assert "very much" in found
    assert all("morning" in each for each in compressed)


def test_a_pipeline_with_embeddings_loads_without_the_models_files(spark, tmp_path):
    folder = hub.tiny_bert(tmp_path / "bert")
    rows = spark.createDataFrame(
        [(t, i % 2) for i, t in enumerate(MIXED)], "text string, label int"
    )
    embed = HuggingFaceModel(model=folder, featuresCol="text", predictionCol="features")
    assert embed.transform(rows).schema["features"].dataType == VectorUDT()
    fitted = Pipeline(stages=[embed, LogisticRegression(maxIter=2)]).fit(rows)
    fitted.save(str(tmp_path / "saved"))
    shutil.rmtree(folder)
    loaded = PipelineModel.load(str(tmp_path / "saved"))
    assert loaded.transform(rows).collect() == fitted.transform(rows).collect()
    pickles = [each.read_bytes() for each in (tmp_path / "saved").rglob("*.pkl")]
    assert len(pickles) == 3
    assert not re.search(rb"spark_dl_ml[\w.]*\._", b"".join(pickles))


def test_a_corrupt_image_in_a_stream_costs_one_row(spark, tmp_path):
    model = HuggingFaceModel(model=hub.tiny_vit(tmp_path / "vit"), featuresCol="content")
    files = [hub.photo(0), hub.photo(1)[:900], None, hub.photo(2, (2000, 1))]
    rows = spark.createDataFrame(enumerate(files), "id int, content binary")
    rows.write.parquet(str(tmp_path / "in"))
    stream = spark.readStream.schema(rows.schema).parquet(str(tmp_path / "in"))
    writer = model.setParams(handleInvalid="keep", errorCol="why").transform(stream).writeStream
    writer.format("memory").queryName("photos").trigger(
        availableNow=True
    ).start().awaitTermination()
    good, *bad = spark.table("photos").orderBy("id").collect()
    close(good.probability, model.predict(pd.DataFrame({"content": files[:1]})).probability[0])
    assert [each.predictedLabel for each in bad] == [None] * 3
    assert [good.why, *(bool(each.why) for each in bad)] == [None, True, True, True]


@pytest.mark.slow
def test_entities_and_sparks_image_struct_through_spark(spark, tmp_path):
    folder = hub.tiny_bert(tmp_path / "tagger", "ForTokenClassification", num_labels=3)
    rows = spark.createDataFrame(zip([*hub.TEXTS, None]), "features string")
    tagger = HuggingFaceModel(model=folder, handleInvalid="skip")
    assert tagger.transform(rows).schema["prediction"].dataType.simpleString() == (
        "array<struct<label:string,text:string,start:int,end:int,score:double>>"
    )
    found = [[e.text for e in row.prediction] for row in tagger.transform(rows).collect()]
    assert found == [[e["text"] for e in tagger.predict(text)] for text in hub.TEXTS]

    (tmp_path / "a.png").write_bytes(file := hub.photo(0, kind="PNG"))
    model = HuggingFaceModel(model=hub.tiny_vit(tmp_path / "vit"), featuresCol="image")
    found = model.transform(spark.read.format("image").load(str(tmp_path / "a.png"))).first()
    close(found.probability, model.predict(pd.DataFrame({"image": [file]})).probability[0])


@pytest.mark.parametrize("kind", ["ForSequenceClassification", "ForTokenClassification"])
def test_a_logged_model_scores_as_the_stage_does(kind, spark, tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/db")
    model = HuggingFaceModel(model=hub.tiny_bert(tmp_path / "bert", kind), featuresCol="text")
    with mlflow.start_run(experiment_id=mlflow.create_experiment("hub", str(tmp_path))):
        served = mlflow.pyfunc.load_model(model.logModel("model").model_uri)
    frame = pd.DataFrame({"text": hub.TEXTS})
    pd.testing.assert_frame_equal(served.predict(frame), model.predict(frame))


OWN_CODE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()

class OwnConfig(transformers.BertConfig):
    model_type = "own"

class OwnForSequenceClassification(transformers.BertForSequenceClassification):
    config_class = OwnConfig

    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = -output.logits
        return output
"""


def test_a_models_own_code_runs_only_on_request_and_then_reaches_the_executors(spark, tmp_path):
    folder, marker = hub.tiny_bert(tmp_path / "own", "ForSequenceClassification"), tmp_path / "ran"
    usual = scored(hub.TEXTS, model=folder).probability.tolist()
    Path(folder, "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    config = transformers.AutoConfig.from_pretrained(folder).to_dict() | {"model_type": "own"}
    config["auto_map"] = {
        "AutoConfig": "own.OwnConfig",
        "AutoModelForSequenceClassification": "own.OwnForSequenceClassification",
    }
    Path(folder, "config.json").write_text(json.dumps(config))
    rows = spark.createDataFrame(zip(hub.TEXTS), "features string")
    with pytest.raises(ConfigError, match="trustRemoteCode"):
        HuggingFaceModel(model=folder).transform(rows)
    assert not marker.exists()
    found = HuggingFaceModel(model=folder, trustRemoteCode=True).transform(rows).collect()
    close([each.probability for each in found], np.fliplr(usual), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "params", "words"),
    [
        ("ForMaskedLM", {}, "Set task to one of"),
        ("LMHeadModel", {}, "TextGenerator"),
        ("Model", {"task": "text-classification"}, "was not trained for.*HuggingFaceEstimator"),
        ("Model", {"task": "image-classification"}, "must suit the task"),
        ("Model", {"model": "no such folder"}, "a name on the Hugging Face Hub or a folder"),
        ("Model", {"featuresCol": "number"}, r"takes a column of strings.*'number' \(bigint\)"),
        ("Model", {"promptTemplate": "{txet}"}, "promptTemplate names column 'txet'"),
        ("ForSequenceClassification", {"candidateLabels": ["a", "b"]}, "'entailment'"),
    ],
)
def test_a_mistake_fails_on_the_driver_and_says_what_would_do(kind, params, words, tmp_path):
    model = HuggingFaceModel(**{"model": hub.tiny_bert(tmp_path, kind)} | params)
    with pytest.raises((ConfigError, DataError), match=words):
        model.transform(table(features=["a", "b"], number=[1, 2]))


def test_a_revision_is_asked_for_and_no_other_stands_in_for_it():
    assert len(scored(["a"], model=hub.MINILM, revision="main").prediction[0]) == 384
    with pytest.raises(ConfigError, match="cannot be loaded"):
        scored(["a"], model=hub.MINILM, revision="no-such-branch")


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    for each in Path(hub.tiny_bert(tmp_path)).glob("tokenizer*"):
        each.unlink()
    with pytest.raises(ConfigError, match="has no tokenizer|cannot be loaded"):
        scored(["a"], model=tmp_path)


def test_weights_in_half_precision_score_in_float32_on_cpus(tmp_path):
    folder = hub.tiny_bert(tmp_path, "ForSequenceClassification")
    network = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    network.bfloat16().save_pretrained(folder)
    maker = pipeline("text-classification", folder, dtype=torch.float32, top_k=None)
    check_classes(HuggingFaceModel(model=folder, device="cpu"), hub.TEXTS, maker(hub.TEXTS))
