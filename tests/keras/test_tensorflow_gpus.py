"""What is decided for TensorFlow on GPUs, with a TensorFlow that is told that it has some."""

from contextlib import nullcontext
from types import SimpleNamespace

import keras
import pytest

from spark_dl_ml import KerasEstimator, KerasModel
from spark_dl_ml._worker import gpus
from spark_dl_ml._worker.rank import Rank, Resources
from tests.kits.keras_kit import LOSSES, mlp

pytestmark = [
    pytest.mark.keras,
    pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="for TensorFlow"),
]


@pytest.fixture
def config():
    import tensorflow as tf

    tf.zeros(1)  # It has started, and so does not look for the made-up GPU itself.
    return tf.config


@pytest.mark.parametrize("compiled", [True, False])
def test_a_listed_gpu_does_not_turn_xla_on(rows, config, monkeypatch, capsys, compiled):
    real, gpu = config.list_physical_devices, config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(config, "list_physical_devices", lambda k=None: real(k) if k else [gpu])
    network = mlp(4, 3)
    if compiled:
        network.compile("sgd", LOSSES["classes"])
        assert network.jit_compile
    net = KerasEstimator(model=network, loss=LOSSES["classes"], epochs=1, device="cpu")
    assert net.fit(rows).history[0]["compile"] == "off"
    assert ("XLA stayed off" in capsys.readouterr().err) == compiled


@pytest.mark.parametrize("grows", [False, True])
def test_a_driver_that_holds_all_gpu_memory_is_warned(spark, config, monkeypatch, recwarn, grows):
    model = KerasModel(model=mlp(1, 3), featuresCol="id")
    monkeypatch.setattr(config, "get_visible_devices", lambda kind: ["a GPU"])
    monkeypatch.setattr(config, "get_logical_device_configuration", lambda device: None)
    monkeypatch.setattr(config.experimental, "get_memory_growth", lambda device: grows)
    model.transform(spark.range(1))
    assert any("TF_FORCE_GPU_ALLOW_GROWTH" in str(each.message) for each in recwarn) != grows


@pytest.mark.parametrize(("own_gpus", "method"), [(True, "nccl"), (False, "ring")])
def test_ranks_that_share_a_gpu_sum_in_a_ring(monkeypatch, own_gpus, method):
    from spark_dl_ml._keras.backend import backend
    from spark_dl_ml._keras.training import on_tensorflow

    monkeypatch.setattr(on_tensorflow, "_start_server", lambda *_: None)
    monkeypatch.setattr(backend().device, "claim", lambda *_: None)
    monkeypatch.setattr(keras, "device", nullcontext)
    rank = Rank(
        index=0,
        world=2,
        resources=Resources(cores=1, gpu_address="0", local=False),
        slot=gpus.Slot("0"),
        own_gpus=own_gpus,
        timeout=1,
        secret="",
        send=print,
        listener=SimpleNamespace(),
    )
    with on_tensorflow.BACKEND.connect(rank, 0) as peers:
        assert peers.sum._method == method
