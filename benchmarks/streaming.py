"""Training with `memoryLimit` at a tenth of a worker's share of the rows. Needs Linux."""

import tempfile
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from benchmarks import fashion, fashion_mnist, workload
from benchmarks.harness import peak_megabytes, report, session
from benchmarks.torch_speed import estimator
from spark_dl_ml import Callback, TorchEstimator

ROW_BYTES = 4 * workload.WIDTH + 8


def epoch_and_peak(rows: DataFrame, limit: int | None) -> tuple[float, float]:
    class NotePeak(Callback):
        def onEpochEnd(self, state: Any) -> None:
            state.history[-1]["peak"] = peak_megabytes()

    net = estimator().setParams(epochs=1, memoryLimit=limit, callbacks=[NotePeak()])
    (record,) = net.fit(rows).history
    return record["seconds"], record["peak"]


def memory_and_time(spark: SparkSession, folder: str) -> None:
    count = 10 * workload.ROWS
    rows, limit = workload.dataframe(spark, f"{folder}/w", count), count * ROW_BYTES // 2 // 10
    _, floor = epoch_and_peak(workload.dataframe(spark, f"{folder}/tiny", 2048), limit)
    held, held_peak = epoch_and_peak(rows, None)
    streamed, peak = epoch_and_peak(rows, limit)
    report("memoryLimit", limit / 2**20, "MiB")
    report("A worker's peak on a tiny input", floor, "MiB")
    report("  above that, in memory", held_peak - floor, "MiB")
    report("  above that, streamed", peak - floor, "MiB")
    report("  as a multiple of the limit", (peak - floor) * 2**20 / limit, "x", "at most 1.5")
    report("An epoch in memory", held, "s")
    report("An epoch streamed", streamed, "s")
    report("Streamed / in memory", streamed / held, "x", "at most 1.3")


def sorted_input(spark: SparkSession, folder: str) -> None:
    net = TorchEstimator(model=fashion_mnist.torch_mlp, loss="cross_entropy")
    net.setParams(memoryLimit=60_000 * 784 * 4 // 2 // 10, **fashion_mnist.SETTINGS)
    test = fashion.dataframe(spark, folder, "t10k")
    for name, sort in (("shuffled", False), ("sorted by label", True)):
        model = net.fit(fashion.dataframe(spark, folder, "train", sort))
        report(f"Fashion-MNIST streamed, {name}", workload.accuracy(model.transform(test)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        # A new worker for each task, so that its peak is that of one fit's training.
        fresh = session({"spark.python.worker.reuse": False})
        memory_and_time(fresh, temporary)
        fresh.stop()
        sorted_input(session(), temporary)
