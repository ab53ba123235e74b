"""The networks that people write, and the workers that run them."""

import json
import os

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from spark_dl_ml import Callback, ConfigError, TorchEstimator, TorchModel
from tests.dataframes import assert_same_weights, blobs, frame, run_script, values
from tests.kits.torch_kit import mlp, predict, weights
from tests.tables import table

X, Y = blobs(33)


def fit(rows, network, loss="cross_entropy", **params):
    return TorchEstimator(model=network, loss=loss, **{"epochs": 1, "verbose": 0} | params).fit(
        rows
    )


def test_lazy_layers_are_sized_under_the_seed():
    rows, lazy = (table(features=X, label=Y), nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(3)))
    state = torch.get_rng_state()
    first, second = fit(rows, lazy), fit(rows, lazy)
    assert_same_weights(weights(first.getModel()), weights(second.getModel()), 0)
    assert lazy[1].has_uninitialized_params()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("built", [True, False])
def test_a_double_network_gets_exact_doubles(built):
    def build(input_shapes=None):
        layer = nn.Linear(1, 1, bias=False).double()
        nn.init.ones_(layer.weight)
        return layer

    x = 1 + np.arange(4.0)[:, None] * 1e-12
    rows = table(features=x, label=np.ones(4))
    model = fit(rows, build() if built else build, "l1", learningRate=0)
    assert model.history[0]["loss"] == pytest.approx(1.5e-12, rel=1e-3, abs=0)
    np.testing.assert_array_equal(values(model.transform(rows), "prediction"), x[:, 0])


def test_integer_columns_become_floats_for_a_linear_layer():
    rows = table(a=np.arange(6), b=np.arange(6), label=np.arange(6) % 3)
    assert fit(rows, mlp(2, 3), featuresCols=["a", "b"]).getInputTypes() == ["float32"]
    scored = TorchModel(model=mlp(2, 3), featuresCols=["a", "b"]).transform(rows)
    expected = predict(mlp(2, 3), np.float32(np.c_[:6, :6]))
    np.testing.assert_allclose(values(scored, "prediction"), expected, atol=1e-6)


def test_input_types_turn_indexed_doubles_into_ids():
    rows = table(features=Y, label=Y)
    network = nn.Sequential(nn.Embedding(3, 3), nn.Flatten())
    with pytest.raises(ConfigError, match="(?s)as float32.*inputTypes"):
        fit(rows, network)
    model = fit(rows, network, inputTypes=["int64"], epochs=20, learningRate=0.3)
    np.testing.assert_array_equal(values(model.transform(rows), "prediction"), Y)


class Picky(nn.Linear):
    def forward(self, x):
        assert not (x == 1).all()
        return super().forward(x.mul_(2)).squeeze()


def test_a_network_may_reject_ones_overwrite_its_input_and_squeeze():
    rows = table(features=X, label=Y)
    params = {"batchSize": 8, "shuffle": False, "learningRate": 0, "epochs": 2}
    model = fit(rows, Picky(4, 1), "mse", inputShapes=[[4]], inferenceBatchSize=1, **params)
    assert model.history[0]["loss"] == model.history[1]["loss"]
    expected = predict(model.getModel(), X.copy())
    np.testing.assert_allclose(values(model.transform(rows), "prediction"), expected, atol=1e-5)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 4, batch_first=True)
        self.out = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
        self.register_buffer(
            "mask", torch.tensor([0, 0, -torch.inf]).expand(1, 3), persistent=False
        )

    def forward(self, x):
        return self.out(self.lstm(x)[0][:, -1]) + self.mask.clamp(min=-1)


def test_recurrent_and_parametrized_layers_train_and_save(spark, tmp_path):
    df, network = frame(spark, features=X, label=Y), Recurrent()
    fit(df, network, inputShapes=[[2, 2]], numWorkers=2).save(tmp_path / "model")
    model = TorchModel.load(tmp_path / "model")
    assert not np.allclose(weights(model.getModel())[-1], weights(network)[-1])
    expected = predict(model.getModel(), X.reshape(-1, 2, 2))
    np.testing.assert_allclose(values(model.transform(df), "rawPrediction"), expected, atol=1e-5)


class Witness(Callback):
    """Writes down what each rank sees."""

    def __init__(self, folder):
        self.folder, self.events = folder, []

    def onTrainBegin(self, state):
        self.events.append(["begin", len(state.history)])

    def onEpochEnd(self, state):
        self.events.append(["epoch", len(state.history)])

    def onTrainEnd(self, state):
        sockets = psutil.Process().net_connections()
        seen = {
            "events": self.events,
            "pid": os.getpid(),
            "threads": torch.get_num_threads(),
            "listening": [each.laddr.ip for each in sockets if each.status == "LISTEN"],
            "weights": [each.tolist() for each in weights(state.model.cpu())],
        }
        (self.folder / f"{state.rank}.json").write_text(json.dumps(seen))


def test_ranks_end_identical_keep_to_their_cores_and_loopback_and_stay_warm(spark, tmp_path):
    witness, df = Witness(tmp_path), frame(spark, features=X, label=Y)
    network = mlp(4, 5, 3, batch_norm=True, dropout=0.2)
    fit(df, network, numWorkers=2, epochs=2, batchSize=8, callbacks=[witness])
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["weights"] == second["weights"]
    assert witness.events == []
    for seen in (first, second):
        assert seen["events"] == [["begin", 0], ["epoch", 1], ["epoch", 2]]
        assert seen["threads"] == 1
        assert set(seen["listening"]) == {"127.0.0.1"}
        sockets = psutil.Process(seen["pid"]).net_connections()
        assert "LISTEN" not in [each.status for each in sockets]


class CountsLoads(nn.Linear):
    def __setstate__(self, state):
        super().__setstate__(state)
        with open(self.log, "a") as log:
            print(os.getpid(), file=log)


def test_a_worker_loads_a_network_once(spark, tmp_path):
    network = CountsLoads(1, 1)
    network.log = str(tmp_path / "loads")
    model, df = TorchModel(model=network), spark.range(0, 64, 1, 16).toDF("features")
    for _ in range(2):
        assert len(model.copy().transform(df).collect()) == 64
    pids = (tmp_path / "loads").read_text().split()
    assert len(pids) == len(set(pids)) < 16


SESSION = """
        import sys
        from pyspark.sql import SparkSession
        from spark_dl_ml import TorchEstimator, TorchModel
        builder = SparkSession.builder.master(sys.argv[1]).config("spark.ui.enabled", False)
        spark = builder.getOrCreate()
        df = spark.range(8).selectExpr("id / 8 features", "id % 2 label")
"""


@pytest.mark.spark
@pytest.mark.slow
def test_a_scripts_class_trains_on_executors_and_loads_in_a_fresh_process(tmp_path):
    train = """
        import torch

        FACTOR = 2

        class Net(torch.nn.Linear):
            def forward(self, x):
                return FACTOR * super().forward(x)

        net = TorchEstimator(model=Net(1, 2), loss="cross_entropy", numWorkers=2)
        spark.conf.set("spark.dlml.storePath", "store")
        model = net.fit(df)
        model.save("model")
        print([row.probability for row in model.transform(df).collect()])

        assert type(model.getModel()) is Net
        FACTOR = 0  # The class is still the script's own, and sees its variables.
        assert not Net(1, 2)(torch.ones(1, 1)).any()
    """
    load = """
        print([row.probability for row in TorchModel.load("model").transform(df).collect()])
    """
    trained = run_script(tmp_path, SESSION + train, "local-cluster[2,1,1024]")
    assert "DenseVector" in trained
    assert not list((tmp_path / "store").iterdir())
    assert run_script(tmp_path, SESSION + load, "local[1]") == trained
