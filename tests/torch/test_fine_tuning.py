"""A pretrained image network beside a sequence and numbers, against plain torch."""

import copy
import io

import numpy as np
import pytest
import torch
from PIL import Image
from pyspark.ml.tuning import ParamGridBuilder
from torch import nn

from spark_dl_ml import ConfigError, TorchEstimator
from spark_dl_ml.preprocess import DecodeImages, PadSequences
from tests.dataframes import assert_same_weights, blobs
from tests.kits import torch_kit as kit
from tests.tables import table

transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.heavy, pytest.mark.imports("transformers.models.resnet.modeling_resnet")]

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (12, 16, 16, 3), np.uint8)
CLICKS = [RANDOM.integers(0, 5, row % 4 + 1).tolist() for row in range(12)]
NUMBERS, LABELS = RANDOM.normal(size=(12, 2)), np.arange(12) % 3


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def some_rows(part):
    columns = {"image": list(map(png, PIXELS[part])), "clicks": CLICKS[part], "label": LABELS[part]}
    return table(age=NUMBERS[part, 0], price=NUMBERS[part, 1], **columns)


class Shop(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        resnet = transformers.ResNetModel.from_pretrained("microsoft/resnet-50")
        self.backbone = nn.Sequential(resnet.embedder, resnet.encoder.stages[0])
        for module in self.backbone.modules():  # Batch statistics would be each worker's own.
            module.requires_grad_(not isinstance(module, nn.BatchNorm2d))
        self.clicks, self.head = nn.Embedding(5, 2), nn.Linear(256 + 2 + 2, 3)

    def forward(self, image, clicks, mask, numbers):
        seen = (self.clicks(clicks) * mask[..., None]).sum(1)
        return self.head(torch.cat([self.backbone(image).mean((2, 3)), seen, numbers], 1))


def mirrored(inputs):
    return inputs[0].flip(-1), *inputs[1:]


def plainly(network, rows, factor, warmup, flips):
    network = copy.deepcopy(network).eval()
    rest = [*network.clicks.parameters(), *network.head.parameters()]
    optimizer = torch.optim.SGD(
        [{"params": rest}, {"params": network.backbone.parameters(), "lr": 0.1 * factor}], 0.1
    )
    steps = torch.tensor(rows).split(4)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, warmup, len(steps))
    for batch in steps:
        images = torch.tensor(PIXELS)[batch].permute(0, 3, 1, 2) / 255
        clicks = nn.utils.rnn.pad_sequence([torch.tensor(CLICKS[row]) + 1 for row in batch], True)
        inputs = (
            images.flip(-1) if flips else images,
            (clicks - 1).clamp(0),
            clicks > 0,
            torch.tensor(NUMBERS)[batch].float(),
        )
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(*inputs), torch.tensor(LABELS)[batch]).backward()
        optimizer.step()
        schedule.step()
    return network


def test_augmentation_warm_up_and_a_slower_backbone_in_a_grid_and_then_new_rows():
    network = Shop()
    shared = {
        "loss": "cross_entropy",
        "optimizer": "sgd",
        "learningRate": 0.1,
        "lrScheduler": "linear",
    }
    shared |= {
        "epochs": 1,
        "batchSize": 4,
        "shuffle": False,
        "numWorkers": 2,
        "verbose": 0,
        "device": "cpu",
    }
    net = TorchEstimator(
        model=network,
        featuresCols=["image", "clicks", ["age", "price"]],
        preprocess={"image": DecodeImages(16), "clicks": PadSequences()},
        **shared,
    )
    grid = ParamGridBuilder().addGrid(
        net.learningRateFactors, [{"backbone.*": 0.1}, {"backbone.*": 0}]
    )
    for point in grid.baseOn({net.augment: mirrored, net.warmup: 1}).build():
        model = net.fit(some_rows(slice(12)), point)
        plain = plainly(network, range(12), point[net.learningRateFactors]["backbone.*"], 1, True)
        assert_same_weights(kit.weights(model.getModel()), kit.weights(plain))
    assert model.history[0]["learning_rate"] == pytest.approx(0.05)

    further = TorchEstimator(model=model, **shared).fit(some_rows(slice(4, 12)))
    assert_same_weights(
        kit.weights(further.getModel()), kit.weights(plainly(plain, range(4, 12), 1, 0, False))
    )


@pytest.mark.parametrize(
    ("factors", "words"),
    [
        ({"haed.*": 0.1}, "matches no parameter.*'0.*'"),
        ({"0.bias": 2, "0.*": 0.1}, "'0.bias', which later patterns overrule"),
        ({"*": 0}, "freezes all"),
    ],
)
def test_factors_without_an_effect_are_refused(no_staging, factors, words):
    x, y = blobs()
    net = TorchEstimator(model=kit.mlp(4, 3), loss="cross_entropy", inputShapes=[[4]])
    with pytest.raises(ConfigError, match=words):
        net.setLearningRateFactors(factors).fit(table(features=x, label=y))
