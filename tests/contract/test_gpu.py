"""A GPU gives the CPU's result. With a single GPU, two ranks share it."""

import numpy as np
import pytest

from tests.frames import assert_same_weights, blobs, values

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("fast", "params"),
    [
        (False, {}),
        (False, {"numWorkers": 2}),
        (True, {}),
        (True, {"memoryLimit": 2000}),
        (True, {"numWorkers": 2}),
    ],
    ids=["plain", "two_ranks", "resident", "streamed", "resident_on_two_ranks"],
)
def test_fit_and_transform(request, df, kit, estimator, fast, params):
    if fast:
        request.getfixturevalue("gpu_fast_paths")
    net = estimator(epochs=3, batchSize=8, metrics=["accuracy"], **params)
    on_cpu, on_gpu = (net.fit(df, {net.device: device}) for device in ("cpu", "cuda"))
    assert_same_weights(kit.weights(on_gpu.getModel()), kit.weights(on_cpu.getModel()), 1e-3)
    scored = on_gpu.setParams(device="cuda", inferenceBatchSize=7).transform(df)
    expected = kit.predict(on_cpu.getModel(), blobs()[0])
    np.testing.assert_allclose(values(scored, "rawPrediction"), expected, atol=1e-2)
