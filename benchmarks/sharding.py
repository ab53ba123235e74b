"""Peak memory per rank for 201 million parameters with Adam."""

import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame
from torch import nn

from benchmarks.harness import peak_megabytes, report, session
from spark_dl_ml import Callback, TorchEstimator


def network(layers: int = 12, width: int = 4096) -> nn.Module:
    blocks = [nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(layers)]
    return nn.Sequential(nn.Linear(1, width), *blocks, nn.Linear(width, 2))


class Announce(Callback):
    """Names the processes of a rank: one in a child also counts the Spark worker that waits."""

    def __init__(self, folder: str, in_child: bool) -> None:
        self.folder, self.in_child = folder, in_child

    def onTrainBegin(self, state: Any) -> None:
        for pid in [os.getpid(), *[os.getppid()] * self.in_child]:
            Path(self.folder, f"{state.rank}-{pid}").touch()


def peak_per_rank(net: TorchEstimator, rows: DataFrame) -> float:
    """From the start of the process to its end: loading, checkpoints and packing included."""
    peaks, done = dict[str, float](), threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            for name in os.listdir(folder):
                with suppress(OSError, IndexError):
                    peaks[name] = peak_megabytes(name.partition("-")[2])

    with tempfile.TemporaryDirectory() as folder:
        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            net.setCallbacks([Announce(folder, net.getStrategy() == "fsdp")]).fit(rows)
        finally:
            done.set()
            watcher.join()
    return max(sum(v for name, v in peaks.items() if name[0] == rank) for rank in "01")


def main() -> None:
    spark = session({"spark.python.worker.reuse": False})
    rows = spark.range(0, 32, 1, 1).selectExpr("id / 32 features", "id % 2 label")
    net = TorchEstimator(model=network, loss="cross_entropy", epochs=2, batchSize=16, verbose=0)
    net.setParams(numWorkers=2, device="cpu")
    peaks = {name: peak_per_rank(net.setStrategy(name), rows) for name in ("ddp", "zero1", "fsdp")}
    for name, peak in peaks.items():
        report(f"Peak memory of a rank under {name}", peak, "MiB")
    report("fsdp / ddp", peaks["fsdp"] / peaks["ddp"], "x", "at most 0.65")


if __name__ == "__main__":
    main()
