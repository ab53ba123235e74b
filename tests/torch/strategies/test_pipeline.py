"""A network cut into stages trains as the whole does, or is refused with the reason."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from spark_dl_ml import ConfigError, TorchEstimator
from spark_dl_ml._torch import packing
from spark_dl_ml._torch.training.strategies.pipeline_cuts import balanced
from spark_dl_ml._torch.training.strategies.pipeline_stage import Cuts
from tests.dataframes import assert_same_weights
from tests.faults import Diary, assert_same_fit
from tests.kits import torch_kit as kit
from tests.tables import table
from tests.torch.strategies.spreading import (
    TWO_AXES,
    Holds,
    Net,
    assert_as_ddp,
    awkward_rows,
    demanding,
)

pytestmark = pytest.mark.filterwarnings("ignore:Training restarts")

ROWS = awkward_rows()


def held(folder, workers):
    return [int(np.load(folder / f"{rank}.npy")[0]) for rank in range(workers)]


def test_it_gives_ddps_weights_even_across_a_restart(tmp_path):
    diary = Diary(tmp_path, at=3, rank=1)
    net = demanding(strategy="pipeline", callbacks=[Holds(tmp_path), kit.after_epoch(diary)])
    model = net.fit(ROWS)
    assert (tmp_path / "victim").exists()
    assert_as_ddp(model, demanding().fit(ROWS))
    # Both have the 56 values before the blocks, and a block of 162. The last also has the head.
    assert held(tmp_path, 2) == [56 + 162, 56 + 162 + 21]
    assert not any("forward" in vars(each) for each in model.getModel().modules())


@pytest.mark.heavy
def test_layers_are_dealt_by_size_and_keep_their_statistics(tmp_path):
    network = kit.mlp(4, 32, 32, 8, 8, 3, batch_norm=True)
    usual = {"model": network, "optimizer": "sgd", "accumulationSteps": 2, "batchSize": 14}
    model = demanding(strategy="pipeline", numWorkers=3, callbacks=[Holds(tmp_path)], **usual)
    model.setParams(optimizer="adam", optimizerParams={"eps": 1e-3})
    alone = model.copy().setParams(strategy="ddp", numWorkers=1, callbacks=[])
    assert_as_ddp(model.fit(ROWS), alone.fit(ROWS))
    assert held(tmp_path, 3) == [160 + 64, 1056, 64 + 264 + 16 + 72 + 16 + 27]


@pytest.mark.heavy
def test_dropout_restarts_exactly_within_an_epoch(conf, tmp_path):
    conf["spark.dlml.checkpointSeconds"] = "0"
    network = kit.mlp(4, 8, 8, 3, batch_norm=True, dropout=0.3)
    net = demanding(model=network, strategy="pipeline", epochs=2, shuffle=True)
    whole = net.fit(ROWS)
    assert_same_fit(kit, net.setCallbacks([kit.before_step(Diary(tmp_path, 5))]).fit(ROWS), whole)
    assert (tmp_path / "victim").exists()


def only_class_two(model, batch):
    """Its mean is over nothing in many micro-batches, and in all of the last step."""
    x, y, weight = batch
    logits, counts = model(x), weight * (y == 2) * (len(x) > 1)
    by_row = functional.cross_entropy(logits, 2 - y, reduction="none")
    return {"loss": (by_row * counts).sum() / counts.sum(), "count": counts.sum()}


def weighed_by_us(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1], reduction="none")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("step", "spread"),
    [
        (only_class_two, {"strategy": "pipeline"}),
        pytest.param(weighed_by_us, {"strategy": "pipeline"}, marks=pytest.mark.slow),
        pytest.param(weighed_by_us, TWO_AXES, marks=pytest.mark.slow),
    ],
    ids=["empty_means", "by_row", "two_axes"],
)
def test_a_train_step_gives_ddps_weights(step, spread):
    net = demanding(loss=None, trainStep=step, task="classification", epochs=2)
    assert_as_ddp(net.copy().setParams(**spread).fit(ROWS), net.fit(ROWS))


def llama():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 11}
    config = transformers.LlamaConfig(num_hidden_layers=3, tie_word_embeddings=True, **sizes)
    config.output_hidden_states = True  # Hugging Face then adds hooks that cannot be pickled.
    return transformers.LlamaForCausalLM(config)


def padded(batch):
    lengths = [int(each) for each in batch["features"]]
    tokens = (np.arange(max(lengths)) * np.array(lengths)[:, None]) % 11
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return {"input_ids": tokens, "attention_mask": mask * 1, "labels": np.where(mask, tokens, -100)}


@pytest.mark.heavy
@pytest.mark.parametrize(
    "spread",
    [
        {"strategy": "pipeline", "numWorkers": 3},
        pytest.param(
            TWO_AXES
            | {
                "tensorParallel": {
                    f"model.layers.*.*.{name}_proj": "rowwise"
                    if name in ("o", "down")
                    else "colwise"
                    for name in ("q", "k", "v", "o", "gate", "up", "down")
                }
            },
            marks=pytest.mark.slow,
        ),
    ],
    ids=["pipeline", "two_axes"],
)
def test_a_language_models_own_loss_on_texts_that_grow(spread):
    pytest.importorskip("transformers")  # The oldest stacks go without it.
    rows = table([13], features=list(range(2, 15)))
    net = TorchEstimator(model=llama, loss="model", preprocess=padded, labelCol="", device="cpu")
    net.setParams(optimizer="sgd", learningRate=0.5, maxGradNorm=0.3, batchSize=4, epochs=2)
    net.setParams(shuffle=False, accumulationSteps=2, verbose=0)
    assert_as_ddp(net.copy().setParams(**spread).fit(rows), net.fit(rows))


@pytest.mark.heavy
def test_a_returned_language_model_still_gives_its_hidden_states():
    pytest.importorskip("transformers")
    network, tokens = llama(), torch.tensor([[1, 2, 3]])
    expected = network(tokens).hidden_states
    found = packing.unpack(packing.pack(network, {}))[0](tokens).hidden_states
    torch.testing.assert_close(found, expected)


@pytest.mark.heavy
def test_what_a_step_draws_is_the_same_in_its_first_stage_and_its_last():
    def flipping(model, batch):
        sign = random.choice([-1, 1]) * (2 * torch.randint(2, ()) - 1)
        loss = (model(sign * batch[0])[:, 0] - sign * batch[0][:, 0]).square().mean()
        return loss + 0 * random.random() * torch.rand(())  # Only the last stage draws these.

    network = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 1, bias=False))
    net = demanding(model=network, loss=None, trainStep=flipping, weightCol=None, metrics=[])
    found = net.copy().setStrategy("pipeline").fit(ROWS)
    assert_same_weights(kit.weights(found.getModel()), kit.weights(net.fit(ROWS).getModel()), 1e-4)


class Skips(Net):
    def forward(self, x):
        early = self.blocks[0](self.first(x))
        return self.last(self.blocks[1](early.tanh()) + early)


class Twice(Net):
    def forward(self, x):
        return super().forward(x) + super().forward(-x)


class Borrows(Net):
    def forward(self, x):
        return super().forward(x) + 1e-12 * self.blocks[0][0].weight.sum()


class Penalizes(Net):
    """Its penalty counts for nothing at first, as in a warm-up."""

    def forward(self, x):
        early = self.blocks[0](self.first(x))
        penalty = early.square().mean()
        return self.last(self.blocks[1](early)) + 0 * penalty.nan_to_num()


class Centres(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))
        self.calls = 0

    def forward(self, x):
        y = super().forward(x)
        if self.training:
            self.centre.lerp_(y.detach().mean(0), 0.1)
            self.calls += 1
        return y - self.centre


class FeedsBack(Centres):
    def forward(self, x):
        return super().forward(x + self.centre[0])


@pytest.mark.heavy
def test_state_that_changes_after_the_blocks_comes_from_the_last_stage(tmp_path):
    net = demanding(model=Centres, callbacks=[kit.after_epoch(Diary(tmp_path, at=3))])
    found = net.copy().setStrategy("pipeline").fit(ROWS)
    expected = net.setParams(numWorkers=1, callbacks=[]).fit(ROWS)
    assert_as_ddp(found, expected)
    torch.testing.assert_close(found.getModel().centre, expected.getModel().centre)
    assert found.getModel().calls == expected.getModel().calls == 4 * 7


class Moody(Net):
    def forward(self, x):
        if len(x) == 7:
            return self.last(self.blocks[1](self.first(x)))
        return super().forward(x)


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"model": lambda: nn.Linear(4, 3)}, "has no blocks"),
        ({"numWorkers": 3}, "numWorkers is 3, but its blocks make at most 2"),
        ({"model": Skips}, "before 'blocks.1', stage 1 depends on 'blocks.0.0.weight'"),
        ({"model": Penalizes}, "stage 1 depends on 'blocks.0.0.weight'"),
        ({"model": Borrows}, "stage 1 depends on 'blocks.0.0.weight'"),
        ({"model": FeedsBack}, "something passes from one stage to another"),
        ({"model": Twice}, "calls 'blocks.0' 2 times"),
    ],
)
def test_a_network_that_cannot_be_cut_is_refused_before_staging(stagings, params, words):
    with pytest.raises(ConfigError, match=f"cannot cut model, since .*{words}"):
        demanding(strategy="pipeline", inputShapes=[[4]], **params).fit(ROWS)
    assert not stagings


def test_a_step_that_takes_another_way_later_is_an_error():
    with pytest.raises(ConfigError, match="the same blocks in the same order"):
        demanding(model=Moody, strategy="pipeline").fit(ROWS)


def test_one_micro_batch_is_warned_of():
    with pytest.warns(UserWarning, match="only take turns"):
        demanding(strategy="pipeline", accumulationSteps=1, epochs=1).fit(ROWS)


@pytest.mark.parametrize("seed", range(20))
def test_no_other_cut_has_a_smaller_largest_stage(seed):
    draw = random.Random(seed)
    sizes = [draw.randrange(1, 50) for _ in range(9)]
    allowed, stages = sorted(draw.sample(range(1, 9), 5)), draw.randint(1, 6)

    def largest(starts):
        return max(sum(sizes[a:b]) for a, b in itertools.pairwise([*starts, None]))

    starts = balanced(sizes, allowed, stages)
    choices = [(0, *each) for each in itertools.combinations(allowed, stages - 1)]
    assert starts in choices
    assert largest(starts) == min(map(largest, choices))


def test_fewer_workers_take_cuts_that_were_tried():
    cuts = Cuts((), (), {"early": (1, 2), "tied": (0, 7)}, starts=(0, 2, 4, 6))
    assert (cuts.owner("early"), cuts.merged(2).owner("early")) == (None, 0)
    assert (cuts.merged(3).starts, cuts.merged(2).owner("tied")) == ((0, 2, 4), None)


class Repeats(Net):
    """What passes between its blocks grows from step to step, though the batch does not."""

    def __init__(self):
        super().__init__()
        self.blocks[0].requires_grad_(False)
        self.first.requires_grad_(False)  # So the first stage has nothing to train.
        self.copies = 1

    def forward(self, x):
        self.copies += self.training
        hidden = self.first(x).expand(self.copies, -1, -1)
        return self.last(self.blocks[1](self.blocks[0](hidden)).float().mean(0))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.02)])
def test_stages_pass_on_floats_of_any_shape_and_type(precision, tolerance):
    net = demanding(model=Repeats, optimizer="sgd", precision=precision, epochs=1)
    found = net.copy().setStrategy("pipeline").fit(ROWS)
    assert_as_ddp(found, net.setNumWorkers(1).fit(ROWS), tolerance)
