"""How many threads a rank gets."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from spark_dl_ml import run
from spark_dl_ml._train.framework import load_training
from spark_dl_ml._worker.rank import physical_cores
from tests.dataframes import blobs, frame

WIDE = (4, 512, 512, 3)


@pytest.fixture
def threads(caplog):
    """The threads that the ranks have said that they have, since the last call."""

    def said():
        lines = [line for line in caplog.messages if " trains on " in line]
        caplog.clear()
        return [int(line.split()[-2]) for line in lines]

    caplog.set_level("INFO", "spark_dl_ml")
    return said


def test_a_layers_arithmetic_counts_every_position(kit):
    if kit.NAME == "torch":
        from torch import nn

        layers = nn.Conv2d(3, 8, 3, padding=1), nn.Flatten(), nn.Linear(288, 5)
        network, shape = nn.Sequential(*layers), (3, 6, 6)
    else:
        import keras

        layers = keras.layers.Conv2D(8, 3, padding="same"), keras.layers.Flatten()
        shape = (6, 6, 3)
        network = keras.Sequential([keras.Input(shape), *layers, keras.layers.Dense(5)])
    found = load_training(kit.NAME).multiply_adds(network, [np.ones((2, *shape), np.float32)])
    assert found == [2 * 36 * 8 * 27, 2 * 288 * 5]


@pytest.mark.heavy
@pytest.mark.any_spark
@pytest.mark.slow_on_keras
@pytest.mark.skipif(physical_cores() < 2, reason="needs two cores")
def test_a_large_network_takes_the_cores_that_it_has_to_itself(spark, kit, estimator, threads):
    def check_threads(**_):
        if kit.NAME == "torch":
            assert __import__("torch").get_num_threads() == 2
        else:
            assert __import__("tensorflow").config.threading.get_intra_op_parallelism_threads() == 2

    x, y = blobs(120)
    df, net = frame(spark, features=x, label=y), estimator(model=kit.mlp(*WIDE), batchSize=120)
    net.fit(df, {net.callbacks: [kit.after_epoch(check_threads)]})
    assert threads() == [2]
    net.fit(df, [{}, {}])
    assert threads() == [1, 1]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(net.fit, df).result()
    assert threads() == [1]
    estimator().fit(df)
    assert threads() == [1]


@pytest.mark.heavy
@pytest.mark.one_framework
def test_trials_that_each_ask_for_all_cores_take_turns(df, kit, estimator, threads, tmp_path):
    def alone(**_):
        Path(tmp_path, "busy").mkdir()
        time.sleep(0.5)
        Path(tmp_path, "busy").rmdir()

    estimator(coresPerWorker=2, callbacks=[kit.after_epoch(alone)]).fit(df, [{}, {}])
    assert threads() == [2, 2]


@pytest.mark.usefixtures("spark")
def test_a_function_gets_them_as_its_environment():
    found = run(lambda: os.environ["OMP_NUM_THREADS"], coresPerWorker=2, framework="tensorflow")
    assert found == ["2"]
