"""The first fit of W in a new Spark application, beside the hand-built way."""

import multiprocessing
import tempfile

from benchmarks import hand_built, workload
from benchmarks.harness import report, session, timed
from benchmarks.torch_speed import estimator, network


def first_fit(ours: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        rows = workload.dataframe(session(), f"{folder}/w")
        if ours:
            return timed(lambda: estimator().fit(rows))[0]
        settings = {"epochs": workload.EPOCHS, "batch_size": workload.BATCH_SIZE, "device": "cpu"}
        return timed(lambda: hand_built.fit(rows, workers=2, network=network, **settings))[0]


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        ours, theirs = fresh.map(first_fit, [True, False], chunksize=1)
    report("First fit", ours, "s")
    report("First fit, hand-built", theirs, "s")
    report("Hand-built / ours", theirs / ours, "x", "at least 1.5")
