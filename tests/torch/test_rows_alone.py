"""A row scores as it does alone, and as its model's maker scores it, whatever its batch."""

import tempfile
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from spark_dl_ml import TextGenerator, TorchModel
from spark_dl_ml.models import TextEmbedder
from spark_dl_ml.preprocess import PadSequences, Tokenize

pytestmark = pytest.mark.heavy

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
sentence_transformers = pytest.importorskip("sentence_transformers")
lm = pytest.importorskip("tests.language_models")

LENGTH, NEW_TOKENS = 12, 4
PADDINGS, ADAPTERS = ["left", "right", "to length"], [None, "lora", "prompt"]
WORDS = sorted({word for text in lm.TEXTS for word in text.split()})

each_padding_and_adapter = pytest.mark.parametrize(
    ("padding", "adapter"),
    [
        pytest.param(padding, each, marks=[pytest.mark.slow] * bool(each and padding != "left"))
        for padding in PADDINGS
        for each in ADAPTERS
    ],
)
few = settings(max_examples=2)
sentences = st.lists(st.sampled_from(WORDS), min_size=1, max_size=9).map(" ".join)
ROWS, SIZES = st.lists(sentences, min_size=2, max_size=6), st.sampled_from([None, 2, 3])
batches = given(ROWS, SIZES)
# Few batches are drawn, so this one makes sure of padding and of a cut.
uneven = example(lm.TEXTS[:4], None)


def tokenize(padding, **options):
    side = "left" if padding == "left" else "right"
    tokenizer = lm.small_tokenizer(model_max_length=LENGTH, padding_side=side)
    return Tokenize(tokenizer, padToMaxLength=padding == "to length", **options)


def adapted(network, adapter, task):
    torch.manual_seed(1)
    if adapter == "lora":
        is_gpt2 = network.config.model_type == "gpt2"
        config = peft.LoraConfig(task_type=task, init_lora_weights=False, fan_in_fan_out=is_gpt2)
    else:
        config = peft.PromptTuningConfig(task_type=task, num_virtual_tokens=3)
    return (peft.get_peft_model(network, config) if adapter else network).eval()


def in_batch_and_alone(model, cells, size, column):
    """Score all cells, and check the first by itself."""

    def score(some):
        return model.predict(pd.DataFrame({"features": some}))[column].tolist()

    if size:
        model.setInferenceBatchSize(size)
    together = score(cells)
    first, (alone,) = together[0], score(cells[:1])
    assert alone == (first if isinstance(first, str) else pytest.approx(first, abs=1e-5))
    return together


@cache
def classifier(head, adapter):
    kind = "SequenceClassification"
    # The decoder's config pads with another token than the tokenizer does.
    network = lm.small_bert(kind) if head == "encoder" else lm.small_gpt2(kind, pad_token_id=7)
    network = adapted(network, adapter, "SEQ_CLS")
    tokenizer = lm.small_tokenizer(model_max_length=LENGTH)
    return network, transformers.pipeline("text-classification", network, tokenizer=tokenizer)


@each_padding_and_adapter
@pytest.mark.parametrize("head", ["encoder", "decoder"])
@few
@batches
@uneven
def test_classes(head, padding, adapter, texts, size):
    network, pipeline = classifier(head, adapter)
    model = TorchModel(model=network, preprocess=tokenize(padding), task="classification")
    found = in_batch_and_alone(model, texts, size, "probability")
    scores = pipeline(texts, top_k=None, truncation=True)
    expected = [[e["score"] for e in sorted(row, key=lambda e: e["label"])] for row in scores]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@each_padding_and_adapter
@few
@batches
@uneven
def test_tags(padding, adapter, texts, size):
    network = adapted(lm.small_bert("TokenClassification", num_labels=9), adapter, "TOKEN_CLS")
    helper, rows = tokenize(padding, labels="tags"), [text.split() for text in texts]
    model = TorchModel(model=network, preprocess=helper, outputSchema="string")  # Needs no Spark.
    model.setPredictStep(lambda *given: list(map(str, helper.tagWords(*given))))
    found = in_batch_and_alone(model, rows, size, "prediction")
    tokenizer = lm.small_tokenizer(model_max_length=LENGTH)
    for tags, text, words in zip(found, texts, rows, strict=True):
        tokens = tokenizer(text, truncation=True, return_tensors="pt")
        best = network(**tokens).logits[0, 3 * (adapter == "prompt") :].argmax(1).tolist()
        before = (" ".join(words[:place]) for place in range(len(words)))
        firsts = [len(tokenizer.tokenize(each)) for each in before]
        assert tags == str([best[first] if first < len(best) else None for first in firsts])


@cache
def embedder(pooling, adapter):
    """Save a model that has its own length and layers, and load it in both ways."""
    layers = sentence_transformers.sentence_transformer.modules
    with tempfile.TemporaryDirectory() as folder:
        lm.small_gpt2("Model").save_pretrained(folder)
        lm.small_tokenizer().save_pretrained(folder)
        modules = [layers.Transformer(folder, max_seq_length=8), layers.Pooling(16, pooling)]
        modules += [layers.Dense(16, 5)] * (pooling == "cls")
        maker = sentence_transformers.SentenceTransformer(modules=modules, device="cpu")
        maker.save(folder, create_model_card=False)
        encoder = adapted(
            transformers.AutoModel.from_pretrained(folder), adapter, "FEATURE_EXTRACTION"
        )
        network = TextEmbedder(encoder)
    maker[0].model = encoder
    return network, maker


@each_padding_and_adapter
@few
@given(ROWS, SIZES, st.sampled_from(["mean", "cls", "lasttoken", "max", "weightedmean"]))
@example(lm.TEXTS[:4], None, "cls")
def test_embeddings(padding, adapter, texts, size, pooling):
    network, maker = embedder(pooling, adapter)
    model = TorchModel(model=network, preprocess=tokenize(padding))
    expected = maker.encode(texts, batch_size=1, normalize_embeddings=True)
    found = in_batch_and_alone(model, texts, size, "prediction")
    np.testing.assert_allclose(found, expected, atol=1e-5)


@each_padding_and_adapter
@few
@batches
@uneven
def test_written_texts(padding, adapter, texts, size):
    network = adapted(lm.small_gpt2("LMHeadModel"), adapter, "CAUSAL_LM")
    writer = TextGenerator(model=network, tokenizer=tokenize(padding), maxNewTokens=NEW_TOKENS)
    pipeline = transformers.pipeline("text-generation", network, tokenizer=lm.small_tokenizer())
    written = pipeline(texts, max_new_tokens=NEW_TOKENS, do_sample=False, return_tensors=True)
    expected = [
        pipeline.tokenizer.backend_tokenizer.decode(
            row["generated_token_ids"][len(pipeline.tokenizer(text).input_ids) :]
        )
        for (row,), text in zip(written, texts, strict=True)
    ]
    assert in_batch_and_alone(writer, texts, size, "prediction") == expected


class Recurrent(nn.Module):
    def __init__(self, is_masked):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.is_masked = nn.GRU(1, 3, batch_first=True), is_masked

    def forward(self, values, mask):
        states = self.cell(values[..., None])[0]
        return (states * mask[..., None]).sum(1) if self.is_masked else states[:, -1]


@pytest.mark.parametrize(("is_masked", "length"), [(True, None), (True, 9), (False, None)])
@settings(max_examples=8)
@given(st.lists(st.lists(st.integers(1, 5).map(float), min_size=1, max_size=9), min_size=2), SIZES)
def test_sequences(is_masked, length, rows, size):
    network = Recurrent(is_masked)
    model = TorchModel(model=network, preprocess=PadSequences(length))
    expected = [network(torch.tensor([row]), torch.ones(1, len(row)))[0].tolist() for row in rows]
    found = in_batch_and_alone(model, rows, size, "prediction")
    np.testing.assert_allclose(found, expected, atol=1e-5)
