"""The processes, ports and devices that Keras uses on workers."""

import os
import socket

import keras
import numpy as np
import psutil
import pytest

from spark_dl_ml import KerasEstimator
from tests.dataframes import assert_same_weights, blobs, frame, values
from tests.kits.keras_kit import LOSSES, after_epoch, mlp, predict

pytestmark = [pytest.mark.keras, pytest.mark.any_backend]

X, Y = blobs()


def estimator(**params):
    return KerasEstimator(model=mlp(4, 8, 3), loss=LOSSES["classes"], epochs=2, verbose=0, **params)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="for TensorFlow's server")
def test_ranks_listen_on_loopback_in_processes_that_end_with_the_fit(spark, tmp_path):
    def note(rank, **_):
        devices = []
        for each in psutil.Process().net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN:
                with socket.socket(fileno=os.dup(each.fd)) as listening:
                    devices.append(
                        listening.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)
                    )
        assert devices == [b"lo\0"]
        (tmp_path / str(os.getpid())).touch()

    estimator(numWorkers=2, callbacks=[after_epoch(note)]).fit(frame(spark, features=X, label=Y))
    assert [psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir()] == [False, False]


@pytest.mark.slow
def test_fits_alternate_with_torch_in_the_same_workers(spark):
    pytest.importorskip("torch")
    from tests.kits import torch_kit

    df, seen = frame(spark, features=X, label=Y), []
    other = torch_kit.Estimator(
        model=torch_kit.mlp(4, 3), loss="cross_entropy", verbose=0, numWorkers=2
    )
    for _ in range(2):
        first, second = estimator().fit(df), other.fit(df)
        scored = (
            second.setProbabilityCol("")
            .setPredictionCol("")
            .setRawPredictionCol("other")
            .transform(first.transform(df))
        )
        seen.append([values(scored, "rawPrediction"), values(scored, "other")])
    assert_same_weights(seen[0], seen[1], 0)
    np.testing.assert_allclose(seen[0][0], predict(first.getModel(), X), atol=1e-5)
