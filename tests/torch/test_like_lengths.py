"""Texts are grouped by length, in training and in scoring, and no result shows it."""

import os
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from spark_dl_ml import Callback, InvalidRow, TorchEstimator, TorchModel
from spark_dl_ml._data.collator import like_lengths as groups_of
from spark_dl_ml._torch.training import like_lengths
from spark_dl_ml.models import TextEmbedder
from spark_dl_ml.preprocess import PadSequences, Tokenize
from tests.dataframes import assert_same_weights
from tests.tables import table

transformers = pytest.importorskip("transformers")
lm = pytest.importorskip("tests.language_models")

pytestmark = [pytest.mark.heavy, pytest.mark.imports("transformers.models.bert.modeling_bert")]

TEXTS = [*lm.TEXTS, "so " * 250 + "long", "and " * 90 + "long"]
LABELS = [index % 2 for index in range(len(TEXTS))]
WIDE = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 1, "vocab_size": 30522}
STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "num_attention_heads": 2}


@given(st.lists(st.integers(1, 300), max_size=50), st.integers(0, 99), st.integers(1, 999))
def test_groups_have_each_row_once_and_keep_to_both_limits(lengths, call, most):
    lengths = np.array(sorted(lengths, reverse=True), int)
    groups = [lengths[each] for each in groups_of(lengths, call, most)]
    assert [n for group in groups for n in group] == lengths.tolist()
    assert all((group[0] - group).sum() <= call for group in groups)
    assert all(len(group) == 1 or len(group) * group[0] <= most for group in groups)


class CountingCalls(Callback):
    def onTrainBegin(self, state):
        self.calls = []
        self.hook = state.model.register_forward_pre_hook(lambda *_: self.calls.append(1))

    def onTrainEnd(self, state):
        self.hook.remove()
        assert len(self.calls) > 1


@pytest.mark.one_framework
@pytest.mark.usefixtures("rows")
def test_micro_batches_give_the_gradient_and_the_metrics_of_the_padded_batch(kit):
    torch.manual_seed(0)
    network = transformers.BertForSequenceClassification(transformers.BertConfig(**WIDE | STILL))
    net = TorchEstimator(model=network, loss="model", preprocess=Tokenize(lm.BERT), verbose=0)
    net.setParams(optimizer="sgd", learningRate=0.01, epochs=1, device="cpu", metrics=["accuracy"])
    model = net.setCallbacks([CountingCalls()]).fit(table(features=TEXTS, label=LABELS))
    batch = {name: torch.tensor(each) for name, each in net.getPreprocess()(TEXTS).items()}
    plain, losses = lm.plainly(network, [batch | {"labels": torch.tensor(LABELS)}], 0.01, 1)
    assert_same_weights(kit.weights(model.getModel()), kit.weights(plain))
    assert model.history[0]["loss"] == pytest.approx(losses[0], rel=1e-5)
    right = network(**batch).logits.argmax(1) == torch.tensor(LABELS)
    assert model.history[0]["accuracy"] == pytest.approx(right.float().mean().item())


class Pooling(nn.Module):
    def __init__(self, flaw):
        super().__init__()
        self.words, self.flaw = nn.Embedding(30522, 2), flaw
        self.norm = nn.BatchNorm1d(2) if flaw == "norm" else nn.Identity()

    def forward(self, input_ids, attention_mask, token_type_ids):
        mask = attention_mask[..., None] + (self.flaw == "counts padding")
        mean = self.norm((self.words(input_ids) * mask).sum(1) / mask.sum(1))
        return mean - mean.mean(0) * (self.flaw == "compares rows")


class Mixing(Pooling):
    def forward(self, input_ids, attention_mask, token_type_ids):
        mean = super().forward(input_ids, attention_mask, token_type_ids)
        return mean + mean.flip(0) if self.training else mean


@pytest.mark.usefixtures("rows")
@pytest.mark.parametrize("flaw", [None, "norm", "counts padding", "compares rows", "mixes", "zero"])
def test_rows_that_interact_or_see_padding_stay_together(monkeypatch, flaw):
    def note(*arguments):
        found.append(check(*arguments))
        return found[-1]

    found, check = [], like_lengths.rows_are_independent
    monkeypatch.setattr(like_lengths, "rows_are_independent", note)
    torch.manual_seed(0)
    network = (Mixing if flaw == "mixes" else Pooling)(flaw)
    network.words.weight.data *= flaw != "zero"
    net = TorchEstimator(model=network, loss="cross_entropy", preprocess=Tokenize(lm.BERT))
    net.setParams(epochs=1, verbose=0, device="cpu").fit(table(features=TEXTS, label=LABELS))
    assert set(found) == {flaw is None}


@pytest.mark.parametrize("size", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_embeddings_come_back_in_the_rows_order(size):
    network = TextEmbedder(lm.bert("MaskedLM").bert).eval()
    tokenize = Tokenize(lm.BERT)
    model = TorchModel(model=network, preprocess=tokenize, inferenceBatchSize=size, device="cpu")
    found = model.predict(pd.DataFrame({"features": TEXTS})).prediction
    alone = ({name: torch.tensor(a) for name, a in tokenize([text]).items()} for text in TEXTS)
    expected = torch.cat([network(**each) for each in alone]).detach()
    np.testing.assert_allclose(found.tolist(), expected, atol=1e-5)


@pytest.mark.parametrize("sees_padding", [False, True])
def test_sequences_lose_their_padding_and_all_of_it_if_the_network_sees_it(sees_padding):
    class Sum(nn.Module):
        def forward(self, values, mask):
            os.environ["VALUES_SEEN"] = str(int(os.environ["VALUES_SEEN"]) + values.numel())
            return (values + sees_padding).sum(1, keepdim=True)

    sequences = [[1.0] * (n * 37 % 200 + 1) for n in range(300)]
    model = TorchModel(model=Sum(), preprocess=PadSequences(), device="cpu", task="raw")
    with mock.patch.dict(os.environ, VALUES_SEEN="0"):
        sums = np.ravel(model.predict(pd.DataFrame({"features": sequences})).prediction.tolist())
        seen = int(os.environ["VALUES_SEEN"])
    lengths = np.array(list(map(len, sequences)))
    assert sums.tolist() == (lengths * (1 + sees_padding)).tolist()
    assert seen < 1.15 * lengths.sum()


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(["ab cd", "a b c"], id="texts of one size"),
        pytest.param(["a b c", "abcde fghij", "abcdefghijklm"], id="the shortest has most tokens"),
        pytest.param([b"ab cd", b"a b ccc d"], id="files"),
        pytest.param(["", "ab cd", "a b ccc d"], id="the shortest is invalid"),
    ],
)
def test_padding_is_found_whatever_the_rows_stored_sizes(rows):
    class Last(nn.Module):
        def forward(self, values, mask):
            return values[:, -1:].float()

    def word_lengths(columns):
        if not all(map(len, columns["features"])):
            raise InvalidRow("It is empty.")
        return PadSequences()([list(map(len, each.split())) for each in columns["features"]])

    model = TorchModel(model=Last(), preprocess=word_lengths, handleInvalid="keep")
    found = model.predict(pd.DataFrame({"features": rows})).prediction.tolist()
    assert found == [[len(each.split()[-1])] if each else None for each in rows]
