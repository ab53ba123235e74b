"""Scoring JPEGs with ResNet-18, and a default fit of a convolutional network."""

import numpy as np
import torch
from pyspark.sql import SparkSession

from benchmarks import networks, pillow
from benchmarks.harness import alternate, race, report, session, timed
from spark_dl_ml import TorchEstimator, TorchModel
from spark_dl_ml.preprocess import DecodeImages

PICTURES, ROWS, BATCH_SIZE = 256, 2048, 128


def scoring(spark: SparkSession) -> None:
    network = networks.ResNet18().eval()
    rows = spark.createDataFrame(zip(pillow.jpegs(PICTURES)), ["features"]).cache()
    model = TorchModel(model=network, preprocess=DecodeImages(pillow.SIZE), device="cpu")
    frames = {"transform": model.transform(rows)}
    for size in (8, 32):
        frames[f"predict_batch_udf of {size}"] = pillow.scored(rows, lambda: network, size)
    ours, theirs, _ = (np.array([r.prediction for r in each.collect()]) for each in frames.values())
    report("Largest difference in the outputs", np.abs(ours - theirs).max())
    seconds = race(frames, rounds=5, warm_up=0)
    for name, value in seconds.items():
        report(f"{PICTURES} JPEGs: {name}", value, "s")
    own, *others = seconds.values()
    report("The better of those / transform", min(others) / own, "x", "at least 1.3")


def fitting(spark: SparkSession) -> None:
    x, y = torch.rand(ROWS, 784), torch.randint(10, (ROWS,))
    rows = spark.createDataFrame(
        list(zip(x.tolist(), y.tolist(), strict=True)), ["features", "label"]
    )
    net = TorchEstimator(model=networks.two_convolutions, loss="cross_entropy", epochs=1)
    net.setParams(batchSize=BATCH_SIZE, device="cpu", verbose=0)

    def plain() -> float:
        network = networks.two_convolutions()
        optimizer = torch.optim.Adam(network.parameters())

        def epoch() -> None:
            for chosen in torch.randperm(ROWS).split(BATCH_SIZE):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(network(x[chosen]), y[chosen]).backward()
                optimizer.step()

        return timed(epoch)[0]

    ours, theirs = alternate(lambda: net.fit(rows.cache()).history[0]["seconds"], plain)
    report("An epoch of a default fit", ours, "s")
    report(f"An epoch of plain torch on {torch.get_num_threads()} threads", theirs, "s")
    report("Plain torch / ours", theirs / ours, "x", "at least 0.9")


if __name__ == "__main__":
    scoring(session())
    fitting(session())
