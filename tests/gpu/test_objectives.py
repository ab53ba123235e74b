"""The user's steps, language models and Lightning give on a GPU what they give on the CPU."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

from spark_dl_ml import (
    HuggingFaceEstimator,
    LightningEstimator,
    TabularClassifier,
    TextGenerator,
    TorchEstimator,
    gather,
)
from spark_dl_ml._torch import process
from spark_dl_ml.preprocess import Tokenize
from tests.dataframes import assert_same_weights, blobs, values
from tests.kits import torch_kit
from tests.tables import table
from tests.tasks.customers import ENOUGH, customers

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:numWorkers is 2")]

X, Y = blobs(41)
ROWS = table(features=X, label=Y, held=np.arange(41) % 4 == 0)
SHORT = {"epochs": 2, "batchSize": 10, "verbose": 0}


def on_both(net, rows, kit=torch_kit):
    on_cpu, on_gpu = (net.fit(rows, {net.device: device}) for device in ("cpu", "cuda"))
    assert_same_weights(kit.weights(on_gpu.getModel()), kit.weights(on_cpu.getModel()), 2e-3)
    assert on_gpu.history[-1]["loss"] == pytest.approx(on_cpu.history[-1]["loss"], abs=2e-3)
    return on_gpu


def assert_same_scores(model, rows):
    on_cpu, on_gpu = (
        values(model.setDevice(d).transform(rows), "prediction") for d in ("cpu", "cuda")
    )
    if on_cpu.dtype.kind == "f":
        np.testing.assert_allclose(on_gpu, on_cpu, atol=2e-3)
    else:
        assert on_gpu.tolist() == on_cpu.tolist()


@pytest.mark.slow_on_keras
def test_augment_class_weights_a_predict_step_and_an_inner_layer(kit, estimator):
    network, name, _ = kit.with_a_named_layer()
    net = estimator(
        model=network, augment=lambda x: x / 2, classWeight="balanced", warmup=2, **SHORT
    )
    model = on_both(net, ROWS, kit)
    assert_same_scores(model.copy().setOutputLayer(name), ROWS)
    assert_same_scores(model.setPredictStep(lambda model, x: model(x) * 2), ROWS)


def test_a_step_that_gathers_and_counts_on_two_ranks():
    scale = torch.tensor([1.0, 2.0, 3.0])

    def step(model, batch):
        codes = model(batch[0]) * scale
        loss = torch.nn.functional.cross_entropy(
            codes @ gather(codes).T, torch.arange(len(codes), device=codes.device)
        )
        return {"loss": loss, "count": (batch[1] >= 0).sum(), "rows_seen": len(codes)}

    net = TorchEstimator(model=torch_kit.mlp(4, 3), trainStep=step, numWorkers=2, **SHORT)
    on_both(net.setParams(validationIndicatorCol="held", learningRateFactors={"*.bias": 0}), ROWS)


@pytest.mark.slow
def test_lora_and_generation():
    pytest.importorskip("peft")
    lm = pytest.importorskip("tests.language_models")
    net = TorchEstimator(
        model=lm.with_lora(), loss="model", optimizer="sgd", learningRate=0.1, **SHORT
    )
    rows = table(features=lm.TEXTS)
    model = on_both(net.setPreprocess(Tokenize(lm.GPT2, labels="causal")), rows)
    assert_same_scores(TextGenerator(model=model, tokenizer=lm.GPT2, maxNewTokens=3), rows)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_lightning(workers):
    modules = pytest.importorskip("tests.torch.lightning.modules")
    net = LightningEstimator(model=modules.Classifier, validationIndicatorCol="held", **SHORT)
    on_both(net.setParams(numWorkers=workers, earlyStoppingPatience=3), ROWS)


@pytest.mark.slow
def test_a_raw_table():
    rows = table(**(columns := customers()))
    model = TabularClassifier(**ENOUGH | {"device": "cuda"}).fit(rows)
    assert np.mean(values(model.transform(rows), "predictedLabel") == columns["label"]) > 0.96
    assert_same_scores(model, rows)


@pytest.mark.slow
def test_a_model_by_name_takes_bfloat16_and_generates_under_constraints(tmp_path):
    transformers = pytest.importorskip("transformers")
    lm = pytest.importorskip("tests.language_models")
    lm.small_tokenizer().save_pretrained(tmp_path)
    lm.bert("MaskedLM", vocab_size=lm.SMALL_VOCABULARY).save_pretrained(tmp_path)
    rows = table(features=lm.TEXTS, label=[*"abababa"])
    tuner = HuggingFaceEstimator(model=tmp_path, validationFraction=0, epochs=2, verbose=0)
    model = tuner.setDevice("cuda").fit(rows)
    auto, half, full = (
        values(model.setParams(device="cuda", precision=each).transform(rows), "probability")
        for each in ("auto", "bf16", "fp32")
    )
    np.testing.assert_array_equal(auto, half if process.has_bfloat16() else full)
    np.testing.assert_allclose(auto, full, atol=0.02)

    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=lm.SMALL_VOCABULARY, **sizes)
    config.bos_token_id = config.eos_token_id = lm.small_tokenizer().eos_token_id
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    writer = TextGenerator(model=tmp_path, promptTemplate=lm.TEXTS[0] + "{features}", chat=False)
    writer.setParams(generateParams={"do_sample": True}, maxNewTokens=12, precision="fp32")
    if find_spec("llguidance"):
        writer.setChoices(["yes", "no", "perhaps"])
    assert_same_scores(writer, rows)
