"""An MLP 256-128-100 on Fashion-MNIST with two workers, against the published 0.8833."""

import tempfile

from torch import nn

from benchmarks import fashion, workload
from benchmarks.harness import report, session, timed
from spark_dl_ml import TorchEstimator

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


def main(folder: str) -> None:
    spark = session()
    train, test = (fashion.dataframe(spark, folder, split) for split in ("train", "t10k"))
    net = TorchEstimator(model=torch_mlp, loss="cross_entropy", **SETTINGS)
    seconds, model = timed(lambda: net.fit(train))
    report("Torch: fit", seconds, "s")
    report("Torch: test accuracy", workload.accuracy(model.transform(test)), "", "at least 0.8833")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
