"""Networks on four workers: the memory of each process, and the time of a step by strategy."""

import os
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
from torch import nn

from benchmarks.harness import in_a_new_process, peak_megabytes, report, reset_peak, session
from spark_dl_ml import Callback, TorchEstimator, TorchModel

WIDTH, WORKERS = 2048, 4
BLOCK_MIB = 2 * WIDTH * WIDTH * 4 // 2**20

_PAIRS = {"tensorParallel": {"blocks.*.0": "colwise", "blocks.*.2": "rowwise"}}
STRATEGIES: dict[str, dict[str, Any]] = {
    "fsdp": {"strategy": "fsdp"},
    "pipeline": {"strategy": "pipeline", "accumulationSteps": WORKERS},
    "tensorParallel": _PAIRS,
    "tensorParallel of 2, fsdp": _PAIRS | {"tensorParallelSize": 2, "strategy": "fsdp"},
    "zero1": {"strategy": "zero1"},
    "ddp": {},
}


class Network(nn.Module):
    def __init__(self, mib: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(1, WIDTH), nn.Linear(WIDTH, 2)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
            for _ in range(mib // BLOCK_MIB)
        )

    def forward(self, x: Any) -> Any:
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


class NoteSteps(Callback):
    """Writes the times at which a rank's steps end, to a file named after its process."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def onStepEnd(self, state: Any) -> None:
        with Path(self.folder, f"rank-{os.getpid()}").open("a") as file:
            print(time.perf_counter(), file=file)


@contextmanager
def rises() -> Iterator[dict[int, float]]:
    """By how many MiB this process and each of its descendants rise. A new one starts at 0."""
    own, done = psutil.Process(), threading.Event()
    before, found = defaultdict[int, float](float), dict[int, float]()
    for process in [own, *own.children(recursive=True)]:
        reset_peak(str(process.pid))
        before[process.pid] = peak_megabytes(str(process.pid))

    def watch() -> None:
        while not done.wait(0.1):
            for process in [own, *own.children(recursive=True)]:
                with suppress(OSError, IndexError):
                    found[process.pid] = peak_megabytes(str(process.pid)) - before[process.pid]

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield found
    finally:
        done.set()
        watcher.join()


def measure(mib: int, optimizer: str, strategy: str, steps: int) -> dict[str, float]:
    """Fit, save and load a network of this size."""
    spark = session({"spark.master": f"local[{WORKERS}]", "spark.driver.memory": "1g"})
    rows = spark.range(0, steps * 256, 1, 1).selectExpr("rand(0) features", "id % 2 label")
    with tempfile.TemporaryDirectory() as folder, rises() as risen:
        net = TorchEstimator(model=Network, modelParams={"mib": mib}, loss="cross_entropy")
        net.setParams(epochs=1, batchSize=256, numWorkers=WORKERS, device="cpu", verbose=0)
        net.setParams(optimizer=optimizer, learningRate=1e-6, callbacks=[NoteSteps(folder)])
        net.setParams(**STRATEGIES[strategy]).fit(rows).save(f"{folder}/model")
        TorchModel.load(f"{folder}/model")
        ends = {int(f.name[5:]): f.read_text().split() for f in Path(folder).glob("rank-*")}
    seconds = [float(b) - float(a) for each in ends.values() for a, b in pairwise(each)]
    return {
        "driver": risen.pop(os.getpid()),
        "rank": max(risen.pop(pid) for pid in ends),
        "other": max(risen.values()),
        "step": statistics.median(seconds),
    }


def main() -> None:
    found = in_a_new_process(measure, 2048, "sgd", "fsdp", 2)
    report("2,048 MiB with SGD under fsdp: a rank", found["rank"], "MiB", "under 2,048")
    report("The driver rises by", found["driver"], "MiB", "under 512")
    report("The JVM, or any other process, rises by", found["other"], "MiB", "under 2,048")
    for strategy in STRATEGIES:
        found = in_a_new_process(measure, 512, "adam", strategy, 4)
        report(f"512 MiB with Adam under {strategy}: a rank", found["rank"], "MiB")
        report("A step of 256 rows", found["step"], "s")


if __name__ == "__main__":
    import_module("benchmarks.sharding").main()  # Workers can import its classes by this name.
