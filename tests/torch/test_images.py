"""The faster ways with images give what the plain ones do."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from spark_dl_ml import TorchModel
from spark_dl_ml.preprocess import DecodeImages


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


@pytest.mark.parametrize("flatten", [nn.Flatten, Viewing])
def test_convolutions_score_as_plainly_also_where_channels_last_fails(flatten):
    layers = nn.LeakyReLU(0.5, inplace=True), nn.Conv2d(3, 4, 3), flatten(), nn.Linear(16, 2)
    network, x = nn.Sequential(*layers), torch.randn(5, 3, 4, 4)
    model = TorchModel(model=network, inputShapes=[[3, 4, 4]], device="cpu")
    found = model.predict(pd.DataFrame({"features": x.flatten(1).tolist()})).prediction
    np.testing.assert_allclose(found.tolist(), network(x).detach(), atol=1e-5)


def test_a_large_jpeg_is_within_a_grey_level_of_its_full_decoding():
    shapes = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    Image.fromarray(shapes).resize((1601, 1203)).save(file := io.BytesIO(), "JPEG")
    expected = Image.open(file).resize((64, 48), Image.Resampling.BILINEAR)
    found = 255 * DecodeImages((48, 64), channelsFirst=False)([file.getvalue()])[0]
    assert np.abs(found - np.asarray(expected)).mean() < 1
