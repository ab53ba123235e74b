"""`Forecaster` scales each window by itself."""

import numpy as np
import pytest
import torch

from spark_dl_ml import TorchEstimator, TorchModel
from spark_dl_ml.models import Forecaster
from tests.dataframes import values
from tests.tables import table


def weekly(rows, seed):
    """Four weeks and the next one, of series with levels from 10 to 10,000."""
    random = np.random.default_rng(seed)
    days = np.arange(35) + random.integers(7, size=(rows, 1))
    pattern = 1 + 0.3 * np.sin(2 * np.pi * days / 7)
    series = 10 ** random.uniform(1, 4, (rows, 1)) * pattern * random.normal(1, 0.045, (rows, 35))
    return series[:, :28], series[:, 28:]


def fit(rows, **params):
    usual = {"loss": "mse", "batchSize": 64, "epochs": 1, "verbose": 0}
    return TorchEstimator(model=Forecaster, **usual | params).fit(rows)


def forecast(model, past):
    return values(model.transform(table(features=past)), "prediction")


@pytest.mark.heavy
def test_series_of_all_sizes_are_forecast_better_than_by_last_week():
    (past, future), (window, truth) = weekly(1000, 0), weekly(300, 1)
    model = fit(table(features=past, label=future), epochs=6, learningRate=3e-3)
    ours, naive = (abs(x / truth - 1).mean() for x in (forecast(model, window), window[:, -7:]))
    assert ours < 0.9 * naive
    np.testing.assert_allclose(forecast(model, 1e3 * window), 1e3 * forecast(model, window), 1e-4)
    np.testing.assert_allclose(forecast(model, np.zeros((2, 28))), 0, atol=1e-9)


@pytest.mark.parametrize("continues", [True, False])
def test_the_label_takes_the_scale_of_the_series_that_it_continues(continues):
    past, future = weekly(200, 0)
    label = future[:, 0] if continues else np.log(future[:, 0])
    rows = table(price=past / 1e5, sales=past, label=label)
    network = fit(rows, featuresCols=["price", "sales"]).getModel()
    assert getattr(network, "continued", None) == (1 if continues else None)


@pytest.mark.parametrize("stored", ["network", "weights"])
def test_a_stored_one_keeps_scaling_all_windows_alike(stored):
    past, future = weekly(50, 0)
    network = fit(table(features=past, label=future)).getModel()
    network.label_spread[:] = torch.tensor(future.std(0))  # As a checkpoint or a save sets it.
    if stored == "network":
        del network.continued
    scaled = torch.tensor((past - past.mean(0)) / past.std(0)).float()
    output = network.head(network.recurrent(scaled[..., None])[0][:, -1]) + network.linear(scaled)
    expected = output.detach().numpy() * future.std(0) + future.mean(0)
    np.testing.assert_allclose(forecast(TorchModel(model=network), past), expected, 1e-4, 1e-2)
