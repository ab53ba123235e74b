"""KerasEstimator on workload W, beside plain `model.fit` and `predict_batch_udf`."""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise

import keras
import numpy as np
from keras import layers

from benchmarks import workload
from benchmarks.harness import report, session
from benchmarks.scoring import against_predict_batch_udf
from spark_dl_ml import KerasEstimator


def network() -> keras.Model:
    hidden = [layers.Dense(256, "relu"), layers.Dense(128, "relu")]
    model = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(2, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def plain_fit() -> float:
    """Seconds per epoch on arrays in memory, with one thread as a worker has."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    else:
        import torch

        torch.set_num_threads(1)
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    x, y = workload.arrays()
    network().fit(x, y, workload.BATCH_SIZE, workload.EPOCHS, verbose=0, callbacks=[clock])
    return statistics.mean(end - start for start, end in pairwise(ends))


def main(folder: str) -> None:
    spark = session()
    rows = workload.dataframe(spark, f"{folder}/w")
    net = KerasEstimator(
        model=network,
        epochs=workload.EPOCHS,
        batchSize=workload.BATCH_SIZE,
        device="cpu",
        verbose=0,
    )
    # The first epoch includes tracing the step.
    pair = net.setNumWorkers(2).fit(rows).history[1:]
    for part in ("seconds", "data_seconds", "compute_seconds", "communication_seconds"):
        report(f"An epoch on two workers: {part}", statistics.mean(e[part] for e in pair), "s")
    ours, theirs = [], []
    for _ in range(3):
        model = net.setNumWorkers(1).fit(rows)
        ours.append(statistics.mean(each["seconds"] for each in model.history[1:]))
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            theirs.append(fresh.apply(plain_fit))
    seconds = {1: statistics.median(ours), 2: statistics.mean(each["seconds"] for each in pair)}
    plain = statistics.median(theirs)
    report("An epoch on one worker", seconds[1], "s")
    report("An epoch of plain model.fit", plain, "s")
    report("One worker / plain model.fit", seconds[1] / plain, "x", "at most 1.1")
    report("One worker / two workers", seconds[1] / seconds[2], "x", "above 1")
    report("Accuracy", workload.accuracy(model.transform(rows)))

    model.getModel().save(path := f"{folder}/trained.keras")

    def load() -> Callable[[np.ndarray], np.ndarray]:
        loaded = keras.saving.load_model(path, compile=False)
        return lambda x: loaded.predict(x, batch_size=len(x), verbose=0)

    against_predict_batch_udf(rows, model.setDevice("cpu"), load)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
