"""What checkpoints cost on workload W."""

import statistics
import tempfile
import time
from itertools import pairwise
from typing import Any

from benchmarks import workload
from benchmarks.harness import report, session, timed
from benchmarks.torch_speed import estimator
from spark_dl_ml import Callback

ROUNDS = 3


class Clock(Callback):
    def onEpochEnd(self, state: Any) -> None:
        state.history[-1]["clock"] = time.perf_counter()


def main(folder: str) -> None:
    rows, net = workload.dataframe(session(), f"{folder}/w"), estimator()
    # Whole fits vary by more than the target, so the pause between two epochs is timed by itself.
    history = net.fit(rows, {net.callbacks: [Clock()]}).history
    pause = statistics.mean(
        later["clock"] - earlier["clock"] - later["seconds"] for earlier, later in pairwise(history)
    )
    report("A checkpoint", 1000 * pause, "ms")
    report("  of an epoch", 100 * pause / history[-1]["seconds"], "%", "at most 3")

    seconds: dict[str, list[float]] = {"none": [], "for restarts": [], "at checkpointPath": []}
    for number in range(ROUNDS):
        maps = [{net.maxRestarts: 0}, {}, {net.checkpointPath: f"{folder}/{number}"}]
        for times, params in zip(seconds.values(), maps, strict=True):
            times.append(timed(lambda params=params: net.fit(rows, params))[0])
    for name, times in seconds.items():
        report(f"A fit with checkpoints: {name}", statistics.median(times), "s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
