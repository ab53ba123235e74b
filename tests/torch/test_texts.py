"""Texts that are long, split into words or templated, and what a network needs of their tokens."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from spark_dl_ml import (
    ConfigError,
    DataError,
    InvalidRow,
    TextGenerator,
    TorchEstimator,
    TorchModel,
)
from spark_dl_ml.models import TextEmbedder
from spark_dl_ml.preprocess import Preprocessor, Tokenize, _encoder
from tests.dataframes import assert_same_weights
from tests.kits.torch_kit import weights
from tests.tables import table

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
lm = pytest.importorskip("tests.language_models")

pytestmark = [pytest.mark.heavy, pytest.mark.imports("transformers.models.gpt2.modeling_gpt2")]

TEXTS, LABELS = lm.TEXTS, [0, 1, 0, 1, 0, 1, 1]
SGD = {"optimizer": "sgd", "learningRate": 0.1, "epochs": 1, "verbose": 0, "device": "cpu"}


def predicted(model, texts, column="prediction"):
    found = model.predict(pd.DataFrame({"features": texts}))[column]
    return [None if each is None or each is pd.NA or each != each else each for each in found]


def as_stored(tokenize):
    """Keep only the state that format 2 has."""
    stored = copy.copy(tokenize)
    stored.__dict__ = {k: v for k, v in vars(tokenize).items() if not k.startswith("_")}
    return pickle.loads(pickle.dumps(stored))


@pytest.mark.parametrize("loss", ["model", "cross_entropy"])
def test_a_decoder_learns_from_each_text_as_it_is_alone(loss):
    network = lm.small_gpt2("SequenceClassification", pad_token_id=7)
    tokenizer = lm.small_tokenizer(padding_side="left")
    net = TorchEstimator(model=network, loss=loss, preprocess=Tokenize(tokenizer), **SGD)
    model = net.fit(table(features=TEXTS, label=LABELS))

    logits = torch.cat([network(**tokenizer(t, return_tensors="pt")).logits for t in TEXTS])
    torch.nn.functional.cross_entropy(logits, torch.tensor(LABELS)).backward()
    torch.optim.SGD(network.parameters(), 0.1).step()
    assert_same_weights(weights(model.getModel()), weights(network), 1e-4)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_stored_classifier_scores_each_text_as_it_is_alone(attention):
    network = lm.small_gpt2("SequenceClassification", pad_token_id=7, attn_implementation=attention)
    tokenizer = lm.small_tokenizer(padding_side="left")
    model = TorchModel(model=network, preprocess=as_stored(Tokenize(tokenizer)))
    expected = [network(**tokenizer(t, return_tensors="pt")).logits[0].tolist() for t in TEXTS]
    expected += predicted(model, [""])
    np.testing.assert_allclose(predicted(model, [*TEXTS, ""]), expected, atol=1e-5)


def test_a_decoder_that_cannot_find_the_end_of_a_text_is_refused(no_staging):
    net = TorchEstimator(loss="model", preprocess=Tokenize(lm.small_tokenizer()), **SGD)
    rows, kind = table(features=TEXTS, label=LABELS), "SequenceClassification"
    with pytest.raises(ConfigError, match=r"Set model.config.pad_token_id = 0"):
        net.setModel(lm.small_gpt2(kind)).fit(rows)
    prompt = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    with pytest.raises(ConfigError, match="prompt tuning.*use LoRA"):
        net.setModel(peft.get_peft_model(lm.small_gpt2(kind, pad_token_id=0), prompt)).fit(rows)


def test_a_preprocessor_of_the_users_suits_itself_to_the_network():
    class Lengths(Preprocessor):
        def __init__(self, width=1):
            self.width = width

        def forNetwork(self, network):
            return Lengths(network.in_features)

        def __call__(self, columns):
            return np.float32([[len(text)] * self.width for text in columns["features"]]) / 50

    net = TorchEstimator(model=torch.nn.Linear(3, 1), loss="mse", preprocess=Lengths(), **SGD)
    model = net.fit(table(features=TEXTS, label=np.float64(LABELS)))
    expected = model.getModel()(torch.full((1, 3), 2 / 50)).item()
    assert predicted(model, ["No"]) == [pytest.approx(expected)]


def test_a_tokenizer_that_pads_on_the_left_does_so_for_a_network_that_may_need_it():
    tokenizer = lm.small_tokenizer(padding_side="left")
    found = Tokenize(tokenizer).forNetwork(lm.small_gpt2("LMHeadModel"))(TEXTS)
    assert {k: v.tolist() for k, v in found.items()} == dict(tokenizer(TEXTS, padding=True))


def test_the_embedding_of_a_long_text_is_that_of_sentence_transformers():
    maker = pytest.importorskip("sentence_transformers").SentenceTransformer(lm.BERT, device="cpu")
    texts = ["The soup was cold. " * 52 + "Our train to Oslo left on time. " * 40, "Fine."]
    network = TextEmbedder(transformers.AutoModel.from_pretrained(lm.BERT))
    model = TorchModel(model=network, preprocess=Tokenize(lm.BERT))
    np.testing.assert_allclose(predicted(model, texts), maker.encode(texts), atol=1e-5)

    maker.max_seq_length, maker.truncate_dim = 20, 7
    maker.prompts, maker.default_prompt_name = {"query": "query: "}, "query"
    expected = maker.encode(texts, normalize_embeddings=True)
    model = TorchModel(model=TextEmbedder(maker), preprocess=Tokenize(lm.BERT))
    np.testing.assert_allclose(predicted(model, texts), expected, atol=1e-5)
    assert Tokenize(lm.BERT, 300).forNetwork(network)(texts)["input_ids"].shape == (2, 300)


def test_an_encoder_whose_pooling_cannot_be_known_is_refused(tmp_path):
    encoder = lm.small_gpt2("Model")
    for name in (lm.GPT2, str(tmp_path)):
        encoder.name_or_path = name
        assert TextEmbedder(encoder).maxLength is None
    encoder.name_or_path = str(tmp_path / "gone")
    with pytest.raises(ConfigError, match="pooling and length of .*gone"):
        TextEmbedder(encoder)


@pytest.mark.parametrize("name", [lm.GPT2, "FacebookAI/roberta-base", lm.T5])
def test_words_get_the_tokens_of_their_sentence(name):
    words = ["Crème", "brûlée", "in", "Zürich", "🙂", "isn't", "bad"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    found = Tokenize(tokenizer, labels="tags")({"words": [words], "tags": [[*range(7)]]})
    assert found["input_ids"].tolist() == [tokenizer(" ".join(words)).input_ids]
    start = int("roberta" in name)
    firsts = [start + len(tokenizer.tokenize(" ".join(words[:place]))) for place in range(7)]
    assert np.flatnonzero(found["labels"] != -100).tolist() == firsts
    assert found["labels"][0, firsts].tolist() == [*range(7)]


def test_the_last_words_of_many_keep_their_tags():
    tokenize = Tokenize(lm.small_tokenizer(truncation_side="left"), 3, labels="tags")
    found = tokenize({"words": [["the"] * 2000], "tags": [[*range(2000)]]})
    assert found["labels"].tolist() == [[1997, 1998, 1999]]


@pytest.mark.parametrize("specials", ["<s> $A", "<s> $A </s>"])
def test_a_text_in_a_chat_template_gets_one_start_token(specials):
    template = "{{ bos_token }}{% for each in messages %}{{ each.content }}</s>{% endfor %}"
    tokenizer = lm.small_tokenizer(specials, chat_template=template)
    chat = [{"role": "user", "content": "Fine."}]
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    expected = [
        tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"],
        tokenizer("Fine.").input_ids,
    ]
    found = Tokenize(tokenizer)([text, "Fine."])
    pairs = zip(found["input_ids"], found["attention_mask"], strict=True)
    assert [ids[mask == 1].tolist() for ids, mask in pairs] == expected


def test_markup_is_no_template_to_a_tokenizer_that_has_none():
    tokenizer = lm.small_tokenizer("<s> $A </s>")
    assert Tokenize(tokenizer)(["<s>No"])["input_ids"].tolist() == [tokenizer("<s>No").input_ids]


@pytest.mark.parametrize("side", ["left", "right"])
def test_little_of_a_huge_text_is_read_for_the_same_tokens(monkeypatch, side):
    class Counting:
        def __init__(self, *arguments):
            self.tokenizer = cutting_at(*arguments)

        def encode(self, text):
            return self.encode_batch([text])[0]

        def encode_batch(self, texts, **_):
            read.extend(map(len, texts))
            return self.tokenizer.encode_batch(texts)

    read, cutting_at = [], _encoder._cutting_at
    monkeypatch.setattr(_encoder, "_cutting_at", Counting)
    tokenizer = transformers.AutoTokenizer.from_pretrained(lm.BERT, truncation_side=side)
    part = " " * 3000 + " ".join(TEXTS * 4) + " " * 3000
    found = Tokenize(tokenizer, 128)([part * 3000])["input_ids"]
    assert found.tolist() == [tokenizer(part, truncation=True, max_length=128).input_ids]
    assert sum(read) < 100_000  # Of 21 million.


def test_past_the_limits_a_text_is_an_invalid_row():
    with pytest.raises(InvalidRow, match="at most 1,048,576 characters"):
        Tokenize(lm.BERT)([" " * 2_000_000 + "Fine."])
    unlimited = Tokenize(lm.small_tokenizer())
    assert unlimited([" the" * 32768])["input_ids"].shape == (1, 32768)
    for count in (32769, 1_000_000):
        with pytest.raises(InvalidRow, match="more than 32768 tokens.*maxLength"):
            unlimited(["No", " the" * count])
    cut = unlimited.forNetwork(lm.small_gpt2("Model"))([" the" * 1_000_000])
    assert cut["input_ids"].shape == (1, 64)


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(("kind", "room"), [("causal", 60), ("tuned", 58), ("t5", 20)])
def test_a_prompt_too_long_is_an_invalid_row_and_not_cut(kind, room, is_stored):
    network = lm.t5().eval() if kind == "t5" else lm.small_gpt2("LMHeadModel")
    if kind == "tuned":
        prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        network = peft.get_peft_model(network, prompt).eval()
    tokenizer = lm.small_tokenizer(model_max_length=20 if kind == "t5" else 64)
    tokenize = as_stored(Tokenize(tokenizer)) if is_stored else Tokenize(tokenizer)
    writer = TextGenerator(model=network, tokenizer=tokenize, maxNewTokens=4, handleInvalid="keep")
    texts = [" the" * (room + 1), " the" * room, " the" * 5000, "No"]
    fits, short = (lm.alone(network, tokenizer, text, max_new_tokens=4) for text in texts[1::2])
    assert predicted(writer, texts) == [None, fits, None, short]
    reasons = predicted(writer.setErrorCol("why"), texts, "why")
    assert [why and "tokens" in why for why in reasons] == [True, None, True, None]
    with pytest.raises(DataError, match=f"more than (the )?{room} tokens"):
        predicted(writer.setParams(handleInvalid="error", errorCol=None), texts[:2])


def test_a_prompt_is_cut_at_a_max_length_that_the_user_gave():
    network, tokenizer = lm.small_gpt2("LMHeadModel"), lm.small_tokenizer()
    expected = [lm.alone(network, tokenizer, " the" * 9, max_new_tokens=4)]
    for tokenize in (Tokenize(tokenizer, 9), as_stored(Tokenize(tokenizer, 9))):
        writer = TextGenerator(model=network, tokenizer=tokenize, maxNewTokens=4)
        assert predicted(writer, [" the" * 100]) == expected


def test_a_generation_config_counts_as_its_keywords():
    network, tokenizer = lm.small_gpt2("LMHeadModel"), lm.small_tokenizer()
    config, texts = transformers.GenerationConfig(num_beams=4, max_new_tokens=5), TEXTS[:3]
    beams, greedy = (
        [lm.alone(network, tokenizer, text, max_new_tokens=5, num_beams=n) for text in texts]
        for n in (4, 1)
    )
    assert beams != greedy
    writer = TextGenerator(model=network, tokenizer=tokenizer)
    for params in ({"generation_config": config}, config):
        assert predicted(writer.setGenerateParams(params), texts) == beams
    writer.setGenerateParams({"generation_config": config, "num_beams": 1})
    assert predicted(writer, texts) == greedy


@pytest.mark.parametrize(
    "options", [{"pad_token_id": 40}, {"eos_token_id": None}, {"num_beams": 2}]
)
def test_each_row_stops_at_a_stop_string(options):
    network, tokenizer = lm.small_gpt2("LMHeadModel"), lm.small_tokenizer()
    plain = {"max_new_tokens": 12} | {k: v for k, v in options.items() if k != "pad_token_id"}
    stops = {"stop_strings": ["e", "o"]}
    expected = [
        network.generate(**tokens, tokenizer=tokenizer, **plain | stops)[
            0, tokens.input_ids.shape[1] :
        ]
        for tokens in (tokenizer(text, return_tensors="pt") for text in TEXTS)
    ]
    assert len(set(map(len, expected))) > 1
    writer = TextGenerator(model=network, tokenizer=tokenizer, maxNewTokens=12)
    found = predicted(writer.setGenerateParams(options | stops), TEXTS)
    assert found == tokenizer.backend_tokenizer.decode_batch([each.tolist() for each in expected])


def test_a_saved_generator_keeps_its_config_and_says_why_a_row_has_no_text(spark, tmp_path):
    network, tokenizer = lm.small_gpt2("LMHeadModel"), lm.small_tokenizer()
    config = transformers.GenerationConfig(num_beams=3, max_new_tokens=4)
    writer = TextGenerator(model=network, tokenizer=tokenizer, generateParams=config)
    writer.setParams(handleInvalid="keep", errorCol="why").save(tmp_path / "writer")
    rows = spark.createDataFrame([(" the" * 61,), ("No",)], ["features"]).coalesce(1)
    long, short = TextGenerator.load(tmp_path / "writer").transform(rows).collect()
    assert (long.prediction, short.why) == (None, None)
    assert "more than the 60 tokens" in long.why
    assert short.prediction == lm.alone(network, tokenizer, "No", max_new_tokens=4, num_beams=3)


def test_a_decoder_that_takes_no_positions_is_not_padded():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(vocab_size=lm.SMALL_VOCABULARY, init_std=0.5, **sizes)
    network, tokenizer = transformers.BartForCausalLM(config).eval(), lm.small_tokenizer()
    expected = [lm.alone(network, tokenizer, text, max_new_tokens=4) for text in TEXTS]
    writer = TextGenerator(model=network, tokenizer=tokenizer, maxNewTokens=4)
    assert predicted(writer, TEXTS) == expected


def test_weights_that_bitsandbytes_has_quantized_are_refused(no_staging):
    class Params4bit(torch.nn.Parameter):
        __module__ = "bitsandbytes.nn.modules"

    def build():
        network = torch.nn.Linear(1, 1)
        network.weight = Params4bit(torch.ones(1, 1))
        return network

    with pytest.raises(ConfigError, match="bitsandbytes.*'weight'.*dequantize"):
        TorchModel(model=build())
    with pytest.raises(ConfigError, match="bitsandbytes"):
        TorchEstimator(model=build, loss="mse").fit(table(features=[1.0, 2], label=[1.0, 2]))
