"""An MLP 256-128-100 on Fashion-MNIST with two workers, against the published 0.8833."""

import tempfile
from functools import partial

import keras
from torch import nn

from benchmarks import fashion, workload
from benchmarks.harness import report, session, timed
from spark_dl_ml import KerasEstimator, TorchEstimator

SETTINGS = {
    "epochs": 15,
    "lrScheduler": "cosine",
    "learningRate": 2e-3,
    "numWorkers": 2,
    "verbose": 0,
}


def torch_mlp() -> nn.Module:
    hidden = [layer for width in (256, 128, 100) for layer in (nn.LazyLinear(width), nn.ReLU())]
    return nn.Sequential(*hidden, nn.LazyLinear(10))


def keras_mlp() -> keras.Model:
    hidden = [keras.layers.Dense(width, "relu") for width in (256, 128, 100)]
    return keras.Sequential([*hidden, keras.layers.Dense(10, "softmax")])


def main(folder: str) -> None:
    spark = session()
    train, test = (fashion.dataframe(spark, folder, split) for split in ("train", "t10k"))
    nets = {
        "Torch": TorchEstimator(model=torch_mlp, loss="cross_entropy"),
        "Keras": KerasEstimator(model=keras_mlp, loss="sparse_categorical_crossentropy"),
    }
    for name, net in nets.items():
        seconds, model = timed(partial(net.setParams(**SETTINGS).fit, train))
        report(f"{name}: fit", seconds, "s")
        accuracy = workload.accuracy(model.transform(test))
        report(f"{name}: test accuracy", accuracy, "", "at least 0.8833")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
