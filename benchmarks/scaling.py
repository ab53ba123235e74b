"""Rows per second on more workers, each with the same work, for a compute-bound network."""

import os
import statistics

from pyspark.sql import functions
from torch import nn

from benchmarks.harness import report, session
from spark_dl_ml import TorchEstimator

ROWS_PER_WORKER, BATCH_PER_WORKER = 1024, 64


def network() -> nn.Module:
    blocks = [(nn.Conv2d(inputs, 64, 3, padding=1), nn.ReLU()) for inputs in (1, 64, 64)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2)
    return nn.Sequential(*(layer for block in blocks for layer in block), *head)


def main() -> None:
    counts = [workers for workers in (1, 2, 4, 8) if workers <= (os.cpu_count() or 1)]
    spark = session({"spark.master": f"local[{counts[-1]}]"})
    pixels = functions.transform(functions.array_repeat("id", 784), lambda _: functions.rand(0))
    net = TorchEstimator(model=network, loss="cross_entropy", inputShapes=[[1, 28, 28]])
    net.setCoresPerWorker(1)
    epochs: dict[int, list[dict]] = {workers: [] for workers in counts}
    for workers in counts * 2:
        rows = spark.range(ROWS_PER_WORKER * workers).select(
            pixels.alias("features"), (functions.col("id") % 2).alias("label")
        )
        net.setParams(numWorkers=workers, batchSize=BATCH_PER_WORKER * workers, epochs=3)
        epochs[workers] += net.setParams(device="cpu", verbose=0).fit(rows).history[1:]
    seconds = {n: statistics.median(each["seconds"] for each in epochs[n]) for n in counts}
    for workers in counts:
        report(f"{workers} worker(s)", ROWS_PER_WORKER * workers / seconds[workers], "rows/s")
        if workers > 1:
            talk = statistics.median(
                e["communication_seconds"] / e["seconds"] for e in epochs[workers]
            )
            report("  in communication, or waiting for the slowest", 100 * talk, "%")
            report("  efficiency", 100 * seconds[1] / seconds[workers], "%", "at least 90")

    # What the machine allows: cores that share a cache, or a physical core, slow each other down.
    net.setParams(numWorkers=1, batchSize=BATCH_PER_WORKER)
    apart = net.fit(rows.limit(ROWS_PER_WORKER), [{}] * counts[-1])
    alone = statistics.median(each["seconds"] for model in apart for each in model.history[1:])
    report(f"Efficiency of {counts[-1]} fits that never talk", 100 * seconds[1] / alone, "%")


if __name__ == "__main__":
    main()
