"""A driver for `test_chaos.py`: it fits once for each line of input, and answers with a line."""

import json
import os
import signal
import sys
import warnings
from pathlib import Path

from tests.dataframes import blobs, frame, wait_for
from tests.deployed.hosts import SETTINGS
from tests.deployed.sessions import session
from tests.kits import torch_kit as kit

EPOCHS, STEPS = 4, 8


def fit(rows, folder, store, victim):
    def wait_for_the_fault(rank, steps):
        if [rank, steps] == victim and not (folder / "victim").exists():
            (folder / "pid").write_text(str(os.getpid()))
            (folder / "pid").rename(folder / "victim")
            wait_for((folder / "struck").exists)

    return kit.Estimator(
        model=kit.mlp(4, 8, 3, dropout=0.2, batch_norm=True),
        loss="cross_entropy",
        lrScheduler="cosine",
        epochs=EPOCHS,
        batchSize=rows.count() // STEPS,
        numWorkers=2,
        storePath=folder if store else None,
        checkpointPath=folder / "checkpoints",
        callbacks=[kit.before_step(wait_for_the_fault)],
        timeout=20,
        verbose=0,
    ).fit(rows)


def main():
    with session(SETTINGS | {"spark.dlml.checkpointSeconds": "0"}) as spark:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # As in a notebook.
        x, y = blobs(16 * STEPS)
        rows = frame(spark, partitions=[100, 28], features=x, label=y)
        for order in map(json.loads, sys.stdin):
            try:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    model = fit(rows, Path(order["folder"]), order["store"], order["victim"])
                answer = {
                    "weights": [each.tolist() for each in kit.weights(model.getModel())],
                    "rows": [each["rows"] for each in model.history],
                    "warnings": [str(each.message) for each in caught],
                }
            except KeyboardInterrupt:
                answer = "interrupted"
            print("answer", json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
