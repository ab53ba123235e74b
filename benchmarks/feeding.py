"""What a GPU would be given: JPEGs for a network that costs nothing, and the way to its process."""

import statistics
import tempfile

import numpy as np
import torch
from pyspark.sql import DataFrame
from torch import nn

from benchmarks import networks, pillow
from benchmarks.harness import alternate, race, report, session, timed
from spark_dl_ml import TorchEstimator, TorchModel
from spark_dl_ml._worker.processes import in_warm_process
from spark_dl_ml._worker.rank import Resources, nothing
from spark_dl_ml.preprocess import DecodeImages

PICTURES, BATCH_SIZE, EPOCHS = 2048, 128, 3


def fitting(rows: DataFrame, files: list[bytes]) -> None:
    net = TorchEstimator(model=networks.idle, loss="cross_entropy", device="cpu", verbose=0)
    net.setParams(preprocess=DecodeImages(pillow.SIZE), batchSize=BATCH_SIZE, epochs=EPOCHS)
    network, loader = networks.idle(), pillow.loader(files, BATCH_SIZE, "cpu")
    optimizer = torch.optim.Adam(network.parameters())
    torch.set_num_threads(1)

    def epoch() -> None:
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x), y).backward()
            optimizer.step()

    ours, theirs = alternate(
        lambda: statistics.median(each["seconds"] for each in net.fit(rows).history),
        lambda: statistics.median(timed(epoch)[0] for _ in range(EPOCHS)),
        rounds=3,
    )
    report("A fit", PICTURES / ours, "rows/s")
    report(f"A DataLoader with {pillow.CORES} workers", PICTURES / theirs, "rows/s")
    report("  ours / theirs", theirs / ours, "x", "at least 1.1")


def scoring(rows: DataFrame) -> None:
    model = TorchModel(model=networks.idle(), preprocess=DecodeImages(pillow.SIZE), device="cpu")
    frames = {f"predict_batch_udf of {n}": pillow.scored(rows, networks.idle, n) for n in (8, 32)}
    seconds = race({"transform": model.transform(rows)} | frames, rounds=5, warm_up=1)
    for name, value in seconds.items():
        report(name, PICTURES / value, "rows/s")
    ours, *others = seconds.values()
    report("  ours / the better of those", min(others) / ours, "x", "at least 1.2")


def handing_over() -> None:
    batch = np.ones((BATCH_SIZE, 3, pillow.SIZE, pillow.SIZE), np.uint8)
    resources = Resources(cores=1, gpu_address=None, local=True, idle_seconds=0)
    settings = {"purpose": ("benchmark",), "gpu": None, "callback": nothing}
    with in_warm_process(len, resources=resources, **settings) as call:
        seconds = statistics.median(timed(lambda: call(batch))[0] for _ in range(50))
    report("Handing a batch to a GPU's process", batch.nbytes / seconds / 1e9, "GB/s", "at least 1")


if __name__ == "__main__":
    handing_over()
    with tempfile.TemporaryDirectory() as folder:
        pictures = pillow.jpegs(PICTURES)
        frame = pillow.dataframe(session(), f"{folder}/jpegs", pictures)
        scoring(frame)
        fitting(frame, pictures)
