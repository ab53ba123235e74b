"""Models from Hugging Face's hub, against the same models run directly."""

import io

import numpy as np
import pytest
import torch

from spark_dl_ml import ConfigError, DataError, TorchEstimator, TorchModel
from spark_dl_ml.models import TextEmbedder
from spark_dl_ml.preprocess import DecodeImages, Tokenize
from tests.dataframes import assert_same_weights, frame, softmax, values
from tests.kits.torch_kit import weights
from tests.tables import table

pytestmark = pytest.mark.heavy

transformers = pytest.importorskip("transformers")

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "The soup was cold and the waiter rude.",
    "What a lovely evening!",
    "Never again.",
    "Crème brûlée to die for, and the best view of the harbour that money can buy.",
    "",
]
LABELS = [0, 1, 0, 1, 0]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MINILM)


@pytest.fixture(scope="module")
def tokens(tokenizer):
    return tokenizer(TEXTS, padding=True, return_tensors="pt")


def test_tokenize_equals_the_tokenizer_and_leaves_it_alone(tokenizer):
    before = tokenizer.backend_tokenizer.to_str()
    helper = Tokenize(tokenizer, maxLength=12, padToMaxLength=True)
    assert tokenizer.backend_tokenizer.to_str() == before
    for columns in ([TEXTS], [TEXTS[:4], TEXTS[3::-1]]):
        expected = tokenizer(*columns, max_length=12, padding="max_length", truncation=True)
        found = helper(dict(zip("ab", columns, strict=False)))
        assert {name: each.tolist() for name, each in found.items()} == dict(expected)
    with pytest.raises(DataError, match="strings, not int"):
        helper([1])
    with pytest.raises(ConfigError, match="fast tokenizers"):
        Tokenize(object())


@pytest.mark.slow
def test_fine_tuning_takes_plain_torchs_steps_and_spares_what_is_frozen(spark, tokens, tmp_path):
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    network = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, **still)
    network.bert.embeddings.requires_grad_(False)
    rows = frame(spark, text=TEXTS, label=LABELS)
    net = TorchEstimator(model=network, featuresCol="text", preprocess=Tokenize(MINILM), verbose=0)
    net.setParams(loss="cross_entropy", optimizer="sgd", learningRate=0.1, epochs=2, numWorkers=2)
    net.setDevice("cpu").fit(rows).save(tmp_path / "model")
    sharded = net.setParams(strategy="fsdp", activationCheckpointing=True).fit(rows)

    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        network(**tokens, labels=torch.tensor(LABELS)).loss.backward()
        optimizer.step()
    model = TorchModel.load(tmp_path / "model")
    for each in (model, sharded):
        assert_same_weights(weights(each.getModel()), weights(network), 1e-4)
    frozen = weights(model.getModel().bert.embeddings)
    assert_same_weights(frozen, weights(network.bert.embeddings), 0)
    expected = softmax(network(**tokens).logits.detach().numpy())
    np.testing.assert_allclose(values(model.transform(rows), "probability"), expected, atol=1e-4)
    assert b"transformers." not in (tmp_path / "model" / "preprocess.pkl").read_bytes()


def test_texts_are_embedded_in_floats_and_in_int8(tokenizer, tokens):
    encoder = transformers.AutoModel.from_pretrained(MINILM)
    states, lengths = encoder(**tokens).last_hidden_state.detach(), tokens["attention_mask"].sum(1)
    means = torch.stack([row[:length].mean(0) for row, length in zip(states, lengths, strict=True)])
    expected = (means / means.norm(dim=1, keepdim=True)).numpy()
    model = TorchModel(model=TextEmbedder(encoder), preprocess=Tokenize(tokenizer))
    rows = table([5], features=TEXTS)
    np.testing.assert_allclose(values(model.transform(rows), "prediction"), expected, atol=1e-4)
    model.setParams(precision="int8", inferenceBatchSize=2)
    cosines = (values(model.transform(rows), "prediction") * expected).sum(1)
    assert 0.98 < cosines.min() < 0.99999


def test_columns_go_to_the_keywords_of_their_name():
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=1, vocab_size=9, pad_token_id=0)
    network = transformers.GPT2ForSequenceClassification(config).eval()
    columns = {"attention_mask": [[0, 1, 1], [1, 1, 1]], "input_ids": [[3, 4, 5], [6, 7, 8]]}
    model = TorchModel(model=network, featuresCols=list(columns))
    expected = network(**{name: torch.tensor(each) for name, each in columns.items()}).logits
    rows = table(label=[0, 1], **columns)
    scored = model.transform(rows)
    np.testing.assert_allclose(values(scored, "prediction"), expected.detach(), atol=1e-5)

    net = TorchEstimator(model=network, featuresCols=list(columns), loss="cross_entropy", verbose=0)
    plain, recomputed = (net.setActivationCheckpointing(on).fit(rows) for on in (False, True))
    assert_same_weights(weights(recomputed.getModel()), weights(plain.getModel()))


@pytest.mark.slow
def test_resnet_scores_image_bytes():
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photos = [Image.fromarray(each) for each in load_sample_images().images]
    files = [io.BytesIO() for _ in photos]
    for photo, file in zip(photos, files, strict=True):
        photo.save(file, "PNG")
    network = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    mean, std = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    model = TorchModel(
        model=network, preprocess=DecodeImages(224, mean, std), task="classification"
    )
    scored = model.transform(table([2], features=[each.getvalue() for each in files]))

    pixels = np.stack([each.resize((224, 224), Image.Resampling.BILINEAR) for each in photos])
    inputs = torch.tensor((pixels / 255 - mean) / std).float().permute(0, 3, 1, 2)
    expected = network(pixel_values=inputs).logits.detach().numpy()
    np.testing.assert_allclose(values(scored, "rawPrediction"), expected, atol=1e-3)
