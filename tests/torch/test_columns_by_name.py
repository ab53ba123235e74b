"""A column that has the name of one of `forward`'s parameters goes to that parameter."""

import numpy as np
import pytest
import torch
from torch import nn

from spark_dl_ml import ConfigError, TorchEstimator, TorchModel
from tests.dataframes import values
from tests.tables import table

A, B = np.arange(6.0), np.arange(6.0) ** 2
ROWS = table(a=A, b=B, other=B, scale=B, label=B - A)


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.ones(1))

    def forward(self, b, a, labels=None, scale=None):
        output = self.factor * (b - a)
        return output if labels is None else (output[:, 0] - labels).abs().mean()


def estimator(columns, **params):
    usual = {"loss": "l1", "learningRate": 0, "epochs": 1, "verbose": 0}
    return TorchEstimator(model=Difference(), featuresCols=columns, **usual | params)


def scored(model):
    return values(model.transform(ROWS), "prediction").ravel()


@pytest.mark.parametrize("loss", ["l1", "model"])
@pytest.mark.parametrize("columns", [["a", "b"], ["b", "a"], ["a", "other"]], ids="-".join)
def test_columns_go_by_name_in_fit_and_transform(columns, loss):
    model = estimator(columns, loss=loss).fit(ROWS)
    assert model.history[0]["loss"] == 0
    given = TorchModel(model=Difference(), featuresCols=columns)
    for each in (model, model.copy({model.featuresCols: columns}), given):
        np.testing.assert_array_equal(scored(each), B - A)


@pytest.mark.parametrize(
    "params",
    [
        {"loss": None, "trainStep": lambda model, batch: model(*batch)},
        {"preprocess": {"a": lambda a: np.asarray(a)[:, None]}},
    ],
    ids=["trainStep", "preprocess"],
)
def test_code_that_takes_the_columns_in_order_needs_them_in_the_models(params):
    assert estimator(["b", "a"], **params).fit(ROWS).history[0]["loss"] == 0
    with pytest.raises(ConfigError, match=r"order of featuresCols.* order \['b', 'a'\]"):
        estimator(["a", "b"], **params).fit(ROWS)


def test_a_column_for_a_later_optional_parameter_is_not_given_to_another():
    with pytest.raises(ConfigError, match="'scale' has the name of an optional parameter"):
        estimator(["other", "a", "scale"]).fit(ROWS)


def test_a_stored_model_keeps_the_order_that_it_was_trained_in():
    def stored_again(model, without=None):
        contents, loaded = model._contents(), TorchModel(featuresCols=["a", "b"])
        contents.facts.pop(without, None)
        loaded._restore(contents)
        return loaded

    model = estimator(["a", "b"]).fit(ROWS)
    np.testing.assert_array_equal(scored(stored_again(model)), B - A)
    earlier = stored_again(model, without="keepsOrder")
    np.testing.assert_array_equal(scored(earlier), A - B)
    np.testing.assert_array_equal(scored(stored_again(earlier)), A - B)
    tuned = estimator(["a", "b"]).setParams(model=earlier, learningRate=0).fit(ROWS)
    assert tuned.history[0]["loss"] == pytest.approx(2 * abs(A - B).mean())
    np.testing.assert_array_equal(scored(tuned), A - B)
