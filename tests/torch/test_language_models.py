"""Language models on two workers, against Hugging Face's own collators and `generate`."""

import numpy as np
import pandas as pd
import pytest
import torch

from spark_dl_ml import ConfigError, DataError, TextGenerator, TorchEstimator
from spark_dl_ml.preprocess import Tokenize
from tests.dataframes import assert_same_weights, softmax, values
from tests.faults import Diary
from tests.kits import torch_kit as kit
from tests.tables import table

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
lm = pytest.importorskip("tests.language_models")

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.imports(
        "peft", *(f"transformers.models.{n}.modeling_{n}" for n in ("gpt2", "t5", "bert"))
    ),
]

TEXTS = lm.TEXTS
SGD = {"optimizer": "sgd", "learningRate": 0.1, "epochs": 2, "batchSize": 3, "shuffle": False}
SGD |= {"loss": "model", "numWorkers": 2, "verbose": 0, "device": "cpu"}


def in_threes(rows):
    return [rows[start : start + 3] for start in range(0, len(rows), 3)]


@pytest.fixture(scope="module")
def gpt2():
    return transformers.AutoTokenizer.from_pretrained(lm.GPT2, pad_token="<|endoftext|>")


def test_lora_takes_the_mean_over_all_workers_tokens_and_saves_only_what_trains(gpt2, tmp_path):
    network, diary = lm.with_lora(), Diary(tmp_path, at=2, rank=1)
    net = TorchEstimator(
        model=network, featuresCol="text", preprocess=Tokenize(lm.GPT2, labels="causal"), **SGD
    )
    net.setParams(checkpointPath=tmp_path / "checkpoints", callbacks=[kit.after_epoch(diary)])
    with pytest.warns(UserWarning, match="restarts"):
        model = net.setAccumulationSteps(2).fit(table(text=TEXTS, label=["unrelated"] * 7))

    collate = transformers.DataCollatorForLanguageModeling(gpt2, mlm=False)
    batches = [collate([gpt2(text) for text in texts]) for texts in in_threes(TEXTS)]
    plain, losses = lm.plainly(network, batches)
    assert_same_weights(kit.weights(model.getModel()), kit.weights(plain))
    counts = [int((each["labels"][:, 1:] != -100).sum()) for each in batches]
    assert model.history[1]["loss"] == pytest.approx(np.average(losses[3:], weights=counts))

    whole = sum(each.nbytes for each in network.parameters())
    sizes = [file.stat().st_size for file in tmp_path.glob("checkpoints/*.checkpoint")]
    assert sizes
    assert max(sizes) < whole / 50
    model.getModel().save_pretrained(tmp_path / "adapter")
    assert (tmp_path / "adapter" / "adapter_model.safetensors").stat().st_size < whole / 50
    adapted = peft.PeftModel.from_pretrained(lm.with_lora().unload(), tmp_path / "adapter")
    torch.testing.assert_close(adapted(**batches[0]).loss, plain(**batches[0]).loss)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"repetition_penalty": 5.0}, marks=pytest.mark.slow),
        {"num_beams": 2},
    ],
    ids=str,
)
def test_each_rows_text_is_that_of_its_prompt_alone(gpt2, options):
    network = lm.with_lora().eval()
    writer = TextGenerator(model=network, tokenizer=lm.GPT2, featuresCol="text", maxNewTokens=6)
    written = values(writer.setGenerateParams(options).transform(table(text=TEXTS)), "prediction")
    assert written.tolist() == [
        lm.alone(network, gpt2, t, max_new_tokens=6, **options) for t in TEXTS
    ]
    assert len(set(written)) > 3


def test_a_row_that_ends_early_gets_no_padding_into_its_text():
    writer = TextGenerator(model=lm.with_lora(), tokenizer=lm.GPT2, maxNewTokens=4)
    writer.setGenerateParams({"eos_token_id": [*range(25000)], "pad_token_id": 0})
    frame = pd.DataFrame({"features": TEXTS})
    alone = [writer.predict(frame[row : row + 1])["prediction"].item() for row in frame.index]
    assert writer.predict(frame)["prediction"].tolist() == alone


def test_a_causal_model_is_refused_a_column_of_answers():
    tokenize = Tokenize(lm.GPT2, 8, padToMaxLength=True, labels="answer")
    net = TorchEstimator(model=lm.with_lora(), featuresCol="text", preprocess=tokenize, **SGD)
    with pytest.raises(ConfigError, match="Join the prompt and the answer"):
        net.fit(table(text=TEXTS, answer=TEXTS[::-1]))


def test_sampling_follows_the_seed_and_no_other_row_and_odd_prompts_are_handled():
    writer = TextGenerator(model=lm.with_lora(), tokenizer=lm.GPT2, maxNewTokens=4)
    writer.setGenerateParams({"do_sample": True})

    def write(*texts):
        return writer.predict(pd.DataFrame({"features": texts}))["prediction"].tolist()

    first = write(*TEXTS, "")
    assert write(TEXTS[3]) + write("") == [first[3], first[-1]]
    writer.setSeed(1)
    assert write(*TEXTS, "") != first
    with pytest.raises(DataError, match="more than 1024 tokens"):
        write("word " * 2000)
    with pytest.raises(ConfigError, match="has generate.*Linear"):
        TextGenerator(model=torch.nn.Linear(1, 1), tokenizer=lm.GPT2)


@pytest.mark.parametrize(
    "columns",
    [
        {"featuresCol": "text", "labelCol": "target"},
        pytest.param({"featuresCols": ["text", "target"]}, marks=pytest.mark.slow),
    ],
)
def test_t5_learns_from_one_text_column_to_another(columns):
    network, targets = lm.t5(), [text.split()[0] + "!" * n for n, text in enumerate(TEXTS)]
    net = TorchEstimator(
        model=network, preprocess=Tokenize(lm.T5, labels="target"), **SGD | columns
    )
    model = net.fit(table(text=TEXTS, target=targets))

    tokenizer = transformers.AutoTokenizer.from_pretrained(lm.T5)
    rows = [tokenizer(text, text_target=t) for text, t in zip(TEXTS, targets, strict=True)]
    plain, _ = lm.plainly(
        network, list(map(transformers.DataCollatorForSeq2Seq(tokenizer), in_threes(rows)))
    )
    assert_same_weights(kit.weights(model.getModel()), kit.weights(plain), 1e-4)
    with pytest.raises(ConfigError, match="TextGenerator"):
        model.transform(table(text=TEXTS))
    writer = TextGenerator(model=model, tokenizer=lm.T5, featuresCol="text", maxNewTokens=5)
    expected = [lm.alone(model.getModel(), tokenizer, text, max_new_tokens=5) for text in TEXTS]
    assert values(writer.transform(table(text=TEXTS)), "prediction").tolist() == expected


NAMES = ["short", "middling", "long"]
WORDS = [text.split() for text in TEXTS]
TAGS = [[NAMES[min(2, len(word) // 3)] for word in words] for words in WORDS]


def test_token_classification_learns_from_words_and_gives_each_a_tag(spark):
    network, tokenize = (
        lm.bert("TokenClassification", num_labels=3),
        Tokenize(lm.BERT, 12, labels="tags", tags=NAMES),
    )
    net = TorchEstimator(model=network, featuresCol="words", preprocess=tokenize, **SGD)
    model = net.setParams(predictStep=tokenize.tagWords, outputSchema="array<string>").fit(
        table(words=WORDS, tags=TAGS)
    )

    tokenizer, rows, firsts = transformers.AutoTokenizer.from_pretrained(lm.BERT), [], []
    for words, tags in zip(WORDS, TAGS, strict=True):
        row = tokenizer(words, is_split_into_words=True, truncation=True, max_length=12)
        owners = row.word_ids()
        firsts.append({word: owners.index(word) for word in set(owners) - {None}})
        by_place = {place: NAMES.index(tags[word]) for word, place in firsts[-1].items()}
        rows.append({**row, "labels": [by_place.get(place, -100) for place in range(len(owners))]})
    collate = transformers.DataCollatorForTokenClassification(tokenizer)
    plain, _ = lm.plainly(network, list(map(collate, in_threes(rows))))
    assert_same_weights(kit.weights(model.getModel()), kit.weights(plain))

    scored = model.transform(
        spark.createDataFrame([(each,) for each in WORDS], ["words"])
    ).collect()
    for found, row, first in zip(scored, rows, firsts, strict=True):
        best = plain(**collate([row])).logits[0].argmax(1)
        assert found.prediction == [
            NAMES[best[first[w]]] if w in first else None for w in range(len(found.words))
        ]
    assert scored[3].prediction[-1] is None


def test_wrong_tags_are_named():
    tokenize = Tokenize(lm.BERT, labels="tags", tags=NAMES)
    with pytest.raises(DataError, match="'lung'.*Choose from 'short'"):
        tokenize({"words": [["a"]], "tags": [["lung"]]})
    with pytest.raises(DataError, match="has 2 words, but the tags"):
        tokenize({"words": [["a", "b"]], "tags": [["long"]]})


def test_a_classifier_with_its_own_loss_gets_a_label_column_and_gives_probabilities():
    network, labels = lm.bert("SequenceClassification"), [0.0, 1, 0, 1, 0, 1, 1]
    rows = table(features=TEXTS, label=labels)
    model = TorchEstimator(
        model=network, preprocess=Tokenize(lm.BERT), metrics=["accuracy"], **SGD
    ).fit(rows)

    tokenizer = transformers.AutoTokenizer.from_pretrained(lm.BERT)
    pairs = zip(in_threes(TEXTS), in_threes(torch.tensor(labels).long()), strict=True)
    batches = [{**tokenizer(t, padding=True, return_tensors="pt"), "labels": y} for t, y in pairs]
    plain, _ = lm.plainly(network, batches)
    logits = plain(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.detach().numpy()
    np.testing.assert_allclose(
        values(model.transform(rows), "probability"), softmax(logits), atol=1e-5
    )
    assert 0 < model.history[-1]["accuracy"] < 1
