"""KerasEstimator on workload W, beside plain `model.fit` and `predict_batch_udf`."""

import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise

import keras
import numpy as np
from keras import layers

from benchmarks import workload
from benchmarks.harness import alternate, in_a_new_process, report, session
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
        coresPerWorker=1,
        device="cpu",
        verbose=0,
    )
    models = []

    def epoch(workers: int) -> float:
        """The first epoch includes tracing the step."""
        models.append(net.setNumWorkers(workers).fit(rows))
        return statistics.mean(each["seconds"] for each in models[-1].history[1:])

    one, plain, two = alternate(
        lambda: epoch(1), lambda: in_a_new_process(plain_fit), lambda: epoch(2)
    )
    model = models[-1]
    report("An epoch on one worker", one, "s")
    report("An epoch of plain model.fit", plain, "s")
    report("One worker / plain model.fit", one / plain, "x", "at most 1.1")
    report("An epoch on two workers", two, "s")
    for part in ("data_seconds", "compute_seconds", "communication_seconds"):
        report(f"  {part}", statistics.mean(each[part] for each in model.history[1:]), "s")
    report("Two workers / one worker", two / one, "x", "at most 1.1")
    report("Accuracy", workload.accuracy(model.transform(rows)))

    model.getModel().save(path := f"{folder}/trained.keras")

    def load() -> Callable[[np.ndarray], np.ndarray]:
        loaded = keras.saving.load_model(path, compile=False)
        return lambda x: loaded.predict(x, batch_size=len(x), verbose=0)

    against_predict_batch_udf(rows, model.setDevice("cpu"), load)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
