"""The first fit of W in a new Spark application, beside the hand-built way."""

import tempfile
from functools import partial

from benchmarks import hand_built, workload
from benchmarks.harness import alternate, in_a_new_process, report, session, timed
from benchmarks.torch_speed import estimator, network


def first_fit(ours: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        rows = workload.dataframe(session(), f"{folder}/w")
        if ours:
            return timed(lambda: estimator().fit(rows))[0]
        settings = {"epochs": workload.EPOCHS, "batch_size": workload.BATCH_SIZE, "device": "cpu"}
        return timed(lambda: hand_built.fit(rows, workers=2, network=network, **settings))[0]


if __name__ == "__main__":
    ours, theirs = alternate(
        *(partial(in_a_new_process, first_fit, each) for each in (True, False))
    )
    report("First fit", ours, "s")
    report("First fit, hand-built", theirs, "s")
    report("Hand-built / ours", theirs / ours, "x", "at least 2")
