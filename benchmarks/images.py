"""Scoring JPEGs with ResNet-18, and a default fit of a convolutional network."""

import io
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import SparkSession
from pyspark.sql.types import ArrayType, FloatType

from benchmarks import networks
from benchmarks.harness import alternate, race, report, session, timed
from spark_dl_ml import TorchEstimator, TorchModel
from spark_dl_ml.preprocess import DecodeImages

PICTURES, SIZE, ROWS, BATCH_SIZE = 256, 224, 2048, 128


def jpeg(seed: int) -> bytes:
    """Smooth shapes under some grain, in a usual size of ImageNet's."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(0, 236, (12, 16, 3), np.uint8)).resize((500, 375))
    pixels = np.asarray(shapes).clip(0, 235) + random.integers(0, 20, (375, 500, 1), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def scoring(spark: SparkSession) -> None:
    network = networks.ResNet18().eval()

    def load() -> Callable[[np.ndarray], np.ndarray]:
        def decode(content: bytes) -> np.ndarray:
            image = Image.open(io.BytesIO(content)).convert("RGB")
            return np.asarray(image.resize((SIZE, SIZE), Image.Resampling.BILINEAR))

        @torch.no_grad()
        def predict(files: np.ndarray) -> np.ndarray:
            pixels = torch.from_numpy(np.stack(list(map(decode, files))))
            return network(pixels.permute(0, 3, 1, 2).contiguous() / 255).numpy()

        torch.set_num_threads(1)
        return predict

    rows = spark.createDataFrame([(jpeg(n),) for n in range(PICTURES)], ["features"]).cache()
    model = TorchModel(model=network, preprocess=DecodeImages(SIZE), device="cpu")
    frames = {"transform": model.transform(rows)}
    for size in (8, 32):
        predict = predict_batch_udf(load, return_type=ArrayType(FloatType()), batch_size=size)
        frames[f"predict_batch_udf of {size}"] = rows.withColumn("prediction", predict("features"))
    ours, theirs, _ = (np.array([r.prediction for r in each.collect()]) for each in frames.values())
    report("Largest difference in the outputs", np.abs(ours - theirs).max())
    seconds = race(frames, rounds=5, warm_up=0)
    for name, value in seconds.items():
        report(f"{PICTURES} JPEGs: {name}", value, "s")
    own, *others = seconds.values()
    report("The better of those / transform", min(others) / own, "x", "at least 1.3")


def fitting(spark: SparkSession) -> None:
    x, y = torch.rand(ROWS, 784), torch.randint(10, (ROWS,))
    rows = spark.createDataFrame(
        list(zip(x.tolist(), y.tolist(), strict=True)), ["features", "label"]
    )
    net = TorchEstimator(model=networks.two_convolutions, loss="cross_entropy", epochs=1)
    net.setParams(batchSize=BATCH_SIZE, device="cpu", verbose=0)

    def plain() -> float:
        network = networks.two_convolutions()
        optimizer = torch.optim.Adam(network.parameters())

        def epoch() -> None:
            for chosen in torch.randperm(ROWS).split(BATCH_SIZE):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(network(x[chosen]), y[chosen]).backward()
                optimizer.step()

        return timed(epoch)[0]

    ours, theirs = alternate(lambda: net.fit(rows.cache()).history[0]["seconds"], plain)
    report("An epoch of a default fit", ours, "s")
    report(f"An epoch of plain torch on {torch.get_num_threads()} threads", theirs, "s")
    report("Plain torch / ours", theirs / ours, "x", "at least 0.9")


if __name__ == "__main__":
    scoring(session())
    fitting(session())
