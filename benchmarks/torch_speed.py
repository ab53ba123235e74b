"""TorchEstimator on workload W, beside plain DDP and `predict_batch_udf`."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pyspark.sql import DataFrame
from torch import distributed, multiprocessing, nn

from benchmarks import workload
from benchmarks.harness import alternate, race, report, session, timed
from benchmarks.scoring import against_predict_batch_udf, against_the_floor
from spark_dl_ml import TorchEstimator, TorchModel


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 2)
    )


def estimator() -> TorchEstimator:
    return TorchEstimator(
        model=network,
        loss="cross_entropy",
        epochs=workload.EPOCHS,
        batchSize=workload.BATCH_SIZE,
        numWorkers=2,
        device="cpu",
        verbose=0,
    )


def plain_ddp(rank: int, folder: str, results: Any) -> None:
    """Tensors in memory, no Spark and no DataLoader. Only the loop is timed."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/ddp", rank=rank, world_size=2)
    all_x, all_y = map(torch.from_numpy, workload.arrays())
    x, y = all_x[rank::2].clone(), all_y[rank::2].clone()
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    distributed.barrier()
    started = time.perf_counter()
    for _ in range(workload.EPOCHS):
        for rows in torch.randperm(len(x)).split(workload.BATCH_SIZE // 2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    seconds = time.perf_counter() - started
    if rank == 0:
        with torch.no_grad():
            results.put((seconds, (model.module(all_x).argmax(1) == all_y).float().mean().item()))
    distributed.destroy_process_group()


def scoring(rows: DataFrame, model: TorchModel) -> None:
    net = model.getModel()

    def load() -> Callable[[np.ndarray], np.ndarray]:
        torch.set_num_threads(1)
        return torch.no_grad()(lambda x: net(torch.tensor(x)).softmax(1).numpy())

    against_predict_batch_udf(rows, model, load)
    against_the_floor(rows, model, load)

    # Under "skip" the UDF is marked nondeterministic. These show what that gains and costs.
    frames = {}
    for mode in ("error", "skip"):
        scored = model.transform(rows, {model.handleInvalid: mode})
        frames[f"filter on the output, handleInvalid={mode}"] = scored.where("prediction = 1")
        frames[f"filter that no input row meets, handleInvalid={mode}"] = scored.where("label = 7")
    for name, value in race(frames, rounds=3, warm_up=2).items():
        report(name, value, "s")


def main(folder: str) -> None:
    spark = session()
    rows = workload.dataframe(spark, f"{folder}/w")
    net = estimator()
    report("First fit", timed(lambda: net.fit(rows))[0], "s")
    results, models, accuracies = multiprocessing.get_context("spawn").SimpleQueue(), [], []

    def plain() -> float:
        multiprocessing.spawn(plain_ddp, (tempfile.mkdtemp(dir=folder), results), nprocs=2)
        seconds, accuracy = results.get()
        accuracies.append(accuracy)
        return seconds

    ours, theirs = alternate(lambda: timed(lambda: models.append(net.fit(rows)))[0], plain)
    model, accuracy = models[-1], accuracies[-1]
    report("Second fit, staging included", ours, "s")
    for part in ("seconds", "data_seconds", "compute_seconds", "communication_seconds"):
        totals = (sum(each[part] for each in fitted.history) for fitted in models)
        report(f"  of which the epochs' {part}", statistics.median(totals), "s")
    report("Plain DDP, the loop alone", theirs, "s")
    report("Second fit / plain DDP", ours / theirs, "x", "at most 0.75")
    report("Accuracy", workload.accuracy(model.transform(rows)))
    report("Accuracy of plain DDP", accuracy)
    scoring(rows, model.setDevice("cpu"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
