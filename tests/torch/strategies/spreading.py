"""A demanding fit, which each way to spread a network must get through as 'ddp' does."""

import numpy as np
import pytest
from torch import nn

from spark_dl_ml import Callback, TorchEstimator
from tests.dataframes import assert_same_weights, blobs
from tests.kits import torch_kit as kit
from tests.tables import table

SPLIT = {"words": "rowwise", "blocks.*.0": "colwise", "blocks.*.2": "rowwise"}
TWO_AXES = {"strategy": "fsdp", "tensorParallel": SPLIT, "tensorParallelSize": 2, "numWorkers": 4}


class Net(nn.Module):
    """With blocks, an embedding, a frozen layer and one that is never used."""

    def __init__(self, width=12):
        super().__init__()
        self.words, self.first, self.unused = nn.Embedding(4, 6), nn.Linear(4, 6), nn.Linear(1, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(6, width), nn.ELU(inplace=True), nn.Linear(width, 6))
            for _ in range(2)
        )
        self.blocks[0][2].requires_grad_(False)
        self.last = nn.Linear(6, 3)

    def forward(self, x):
        x = self.first(x) + self.words((x[:, 0] > 1).long() + 2 * (x[:, 1] > 1))
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


class Holds(Callback):
    """Notes how many values this rank has, of the weights and of Adam's first moment."""

    def __init__(self, folder):
        self.folder = folder

    def onEpochEnd(self, state):
        def count(tensors):
            return sum(getattr(each, "_local_tensor", each).numel() for each in tensors)

        moments = getattr(state.optimizer, "optim", state.optimizer).state.values()
        held = count(state.model.parameters()), count(each["exp_avg"] for each in moments)
        np.save(self.folder / f"{state.rank}.npy", held)


def awkward_rows():
    """41 to train on, so that the last batch leaves a rank without rows; and 3 held out."""
    x, y = blobs(44)
    return table([43, 1], features=x, label=y, w=1.0 + y, held=np.arange(44) > 40)


def demanding(**params):
    usual = {"batchSize": 20, "accumulationSteps": 3, "shuffle": False, "epochs": 4}
    usual |= {"optimizer": "adamw", "learningRate": 0.03, "lrScheduler": "one_cycle"}
    usual |= {"weightCol": "w", "maxGradNorm": 0.5, "validationIndicatorCol": "held"}
    usual |= {"metrics": ["accuracy"], "numWorkers": 2, "device": "cpu", "verbose": 0}
    return TorchEstimator(**{"model": Net, "loss": "cross_entropy"} | usual | params)


def assert_as_ddp(model, ddp, tolerance=1e-4):
    assert_same_weights(kit.weights(model.getModel()), kit.weights(ddp.getModel()), tolerance)
    for name in {"loss", "accuracy", "val_loss", "val_accuracy"} & ddp.history[0].keys():
        expected = [each[name] for each in ddp.history]
        assert [each[name] for each in model.history] == pytest.approx(expected, abs=tolerance)
