"""What a GPU gets by default: bytes to scale, channels last, and texts of like length."""

import numpy as np
import pytest
import torch
from torch import nn

from spark_dl_ml import TorchEstimator, TorchModel
from spark_dl_ml._predict.loaded_network import LoadedNetwork
from spark_dl_ml._predict.predictor import open_predictor
from spark_dl_ml._torch.process import Gpu
from spark_dl_ml.preprocess import DecodeImages, Tokenize
from tests import pictures, simulated_gpu
from tests.dataframes import assert_same_weights, blobs, values
from tests.kits import torch_kit
from tests.kits.torch_kit import after_epoch, mlp, predict, weights
from tests.tables import NO_SPARK, table

pytestmark = pytest.mark.gpu

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 6, 6, 3), np.uint8)
FILES, LABELS = list(map(pictures.encode, PIXELS)), np.arange(24) % 2
IMAGES = table(features=FILES, label=LABELS)
MEAN, STD = np.array([0.4, 0.5, 0.6]), 0.25
DECODE = DecodeImages(6, MEAN.tolist(), STD)
X = ((PIXELS / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float32, order="C")
SGD = {"optimizer": "sgd", "learningRate": 0.05, "epochs": 2, "batchSize": 8, "shuffle": False}
USUAL = SGD | {"loss": "cross_entropy", "device": "cuda", "verbose": 0}


class ChannelsLast(nn.Flatten):
    def forward(self, x):
        assert not (x.is_cuda and self.training and x.is_contiguous())
        return super().forward(x)


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


class ViewingInTraining(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1) if self.training else x.flatten(1)


def convolution(flatten):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), flatten(), nn.Linear(64, 2))


@pytest.mark.parametrize(
    ("flatten", "limit"),
    [
        (ChannelsLast, "1g"),
        pytest.param(Viewing, "8k", marks=pytest.mark.slow),
        (ViewingInTraining, "1g"),
    ],
)
def test_images_train_and_score_as_in_plain_torch(flatten, limit):
    net = TorchEstimator(model=convolution(flatten), preprocess=DECODE, **USUAL)
    model = net.setParams(memoryLimit=limit, coresPerWorker=2).fit(IMAGES)
    plain = torch_kit.train_plainly(
        convolution(nn.Flatten), X, LABELS, rate=0.05, epochs=2, batch=8
    )
    assert_same_weights(weights(model.getModel()), plain, 2e-3)
    scored = model.setParams(device="cuda", task="raw").transform(IMAGES)
    np.testing.assert_allclose(
        values(scored, "prediction"), predict(model.getModel(), X), atol=5e-3
    )


def test_augment_and_callbacks_get_floats_and_weights_in_the_usual_layout():
    def augment(x):
        assert (x.dtype, x.is_contiguous()) == (torch.float32, True)
        assert len(x) < 8 or any(np.allclose(x.cpu(), X[n : n + 8], atol=1e-5) for n in (0, 8, 16))
        return x

    class Flat(torch_kit.Callback):
        def onStepEnd(self, state):
            nn.utils.parameters_to_vector(state.model.parameters())

    net = TorchEstimator(model=convolution(ChannelsLast), preprocess=DECODE, **USUAL)
    assert len(net.setParams(augment=augment, callbacks=[Flat()]).fit(IMAGES).history) == 2


def test_scoring_hands_over_bytes_and_copies_them_to_the_gpu(monkeypatch):
    handed, copied, call, put = [], [], LoadedNetwork.predict, Gpu.put
    monkeypatch.setattr(LoadedNetwork, "predict", lambda *a: handed.extend(a[1]) or call(*a))
    monkeypatch.setattr(Gpu, "put", lambda gpu, array: copied.append(array) or put(gpu, array))
    monkeypatch.setattr(NO_SPARK, "score", lambda _, scoring: scoring)
    scoring = TorchModel(model=convolution(nn.Flatten), preprocess=DECODE).transform(IMAGES)
    with open_predictor(scoring, None, turn=0) as score:
        list(score(IMAGES.select(scoring.columns)))
    assert sum(each.values.nbytes for each in handed) == PIXELS.nbytes
    assert sum(each.nbytes for each in copied if each.ndim == 4) == PIXELS.nbytes


def test_texts_are_grouped_by_length_and_give_the_padded_batchs_gradient():
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "a": 1, "b": 2}, "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 3}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    torch.manual_seed(0)
    config = transformers.BertConfig(**sizes | still, num_attention_heads=1)
    network = transformers.BertForSequenceClassification(config)
    network.ballast = nn.Linear(4096, 8192, bias=False).requires_grad_(False)  # As in a large one.
    texts, labels = ["a b " * 250, *("b " * n + "a" for n in range(1, 8))], [0, 1] * 4

    class Counting(torch_kit.Callback):
        def onTrainBegin(self, state):
            self.shapes = []
            embedding = state.model.get_input_embeddings()
            self.hook = embedding.register_forward_pre_hook(lambda _, x: self.shapes.extend(x))

        def onTrainEnd(self, state):
            self.hook.remove()
            assert sum(each.numel() for each in self.shapes) < 8 * 500 / 2

    net = TorchEstimator(model=network, preprocess=Tokenize(tokenizer), **USUAL)
    net.setParams(loss="model", epochs=1, callbacks=[Counting()])
    model = net.fit(table(features=texts, label=labels))
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    network(**inputs, labels=torch.tensor(labels)).loss.backward()
    torch.optim.SGD(network.parameters(), 0.05).step()
    assert_same_weights(weights(model.getModel()), weights(network))


ROWS = table(**dict(zip(("features", "label"), blobs(), strict=True)))


def takes_tf32():
    return torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_only_tf32_rounds_the_factors_and_only_while_it_runs(precision):
    def check(**_):
        assert takes_tf32() == (precision == "tf32")

    net = TorchEstimator(model=mlp(4, 8, 3), precision=precision, **USUAL)
    net.setCallbacks([after_epoch(check)]).fit(ROWS)

    torch.manual_seed(0)
    network, x = nn.Linear(512, 512), torch.randn(256, 512).numpy()
    model = TorchModel(model=network, precision=precision, device="cuda")
    error = abs(
        values(model.transform(table(features=x)), "prediction") - predict(network, x)
    ).max()
    assert (error > 5e-5) == (precision == "tf32" and not simulated_gpu.IS_ON)
    assert error < 5e-3


def test_a_fit_in_fp32_says_once_what_bfloat16_would_gain(capsys):
    net = TorchEstimator(model=mlp(4, 8, 3), **USUAL | {"verbose": 1})
    for precision, times in {"fp32": 1, "bf16": 0}.items():
        net.setPrecision(precision).fit(ROWS)
        assert capsys.readouterr().err.count("This GPU has bfloat16") == times
