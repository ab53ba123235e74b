"""How often the driver builds the network, and in which types it stages doubles."""

import numpy as np
import pytest

from spark_dl_ml import TorchEstimator
from tests.tables import table

torch = pytest.importorskip("torch")


def counting(builds, dtype=torch.float32):
    """Builds a network that sums its inputs, and notes each time that it does."""

    def build(input_shapes):
        builds.append(input_shapes)
        network = torch.nn.Linear(input_shapes[0][0], 1, bias=False, dtype=dtype)
        torch.nn.init.ones_(network.weight)
        return network

    return build


def regressor(model, **params):
    usual = {"optimizer": "sgd", "learningRate": 0, "epochs": 1, "verbose": 0, "device": "cpu"}
    return TorchEstimator(model=model, loss="mse", **usual, **params)


@pytest.mark.parametrize(("shapes", "times"), [(None, 1), ([[4]], 2)])
def test_the_network_is_also_tried_before_staging_only_if_sizes_are_known(rows, shapes, times):
    regressor(counting(builds := []), inputShapes=shapes).fit(rows)
    assert builds == [[[4]]] * times


@pytest.mark.heavy
def test_only_the_first_of_many_fits_is_tried_before_staging(df):
    net = regressor(counting(builds := []), inputShapes=[[4]])
    net.fit(df, [{net.seed: seed} for seed in range(3)])
    assert len(builds) == 1 + 3


@pytest.mark.parametrize(
    ("given_as", "shapes", "times"),
    [("network", None, 1), ("class", None, 1), ("sized", [[1]], 1), ("sized", None, 2)],
)
def test_doubles_stay_exact_for_a_network_that_takes_them(stagings, given_as, shapes, times):
    sized = counting([], torch.float64)
    models = {"network": sized([[1]]), "class": lambda: sized([[1]]), "sized": sized}
    rows = table(features=np.full((4, 1), 2.0**24 + 1), label=[2.0**24] * 4)
    model = regressor(models[given_as], inputShapes=shapes).fit(rows)
    assert model.history[0]["loss"] == 1  # As float32, the feature would equal the label.
    assert len(stagings) == times
