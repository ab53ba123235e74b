"""Weights over 2 GB through fit, save, load and transform, with Spark's default 1 GB of heap.

They are one tensor, of which each process holds copies, so it runs only when named:
`make bench BENCH=large_weights`.
"""

import tempfile

import numpy as np
import torch
from torch import nn

from benchmarks.harness import report, session, timed
from spark_dl_ml import TorchEstimator, TorchModel


def network() -> nn.Module:
    table = nn.Embedding(2_200_000, 256).requires_grad_(False)
    return nn.Sequential(table, nn.Flatten(), nn.Linear(256, 2))


def main(folder: str) -> None:
    rows = (
        session({"spark.driver.memory": "1g"})
        .range(0, 100, 1, 1)
        .selectExpr("id * 22000 features", "id % 2 label")
    )
    seconds, model = timed(
        lambda: TorchEstimator(model=network, loss="cross_entropy", verbose=0).fit(rows)
    )
    report("Fit", seconds, "s")
    with torch.no_grad():
        expected = model.getModel()(torch.arange(100)[:, None] * 22000).numpy()
    report("Save", timed(lambda: model.save(f"{folder}/model"))[0], "s")
    seconds, model = timed(lambda: TorchModel.load(f"{folder}/model"))
    report("Load", seconds, "s")
    seconds, scored = timed(lambda: model.transform(rows).collect())
    report("Transform", seconds, "s")
    np.testing.assert_allclose([row.rawPrediction.toArray() for row in scored], expected, atol=1e-4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
