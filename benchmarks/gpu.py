"""Training and scoring on one GPU: `python -m benchmarks.gpu [PART...] [--tiny]`.

`--tiny` takes so few rows that it shows only that a part runs.
"""

import statistics
import sys
import tempfile
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from pyspark.sql import SparkSession, functions
from torch import nn

from benchmarks import fashion, gpu_networks, hand_built, networks, torch_speed, workload
from benchmarks.harness import report, session, timed
from spark_dl_ml import Callback, TorchEstimator, TrainingError

DEVICE = "cuda"
TINY = "--tiny" in sys.argv
ROWS = 4000 if TINY else workload.ROWS
IMAGE_SHAPE = (3, 64, 64)
IMAGES, IMAGE_BATCH = (8, 4) if TINY else (100_000, 512)
PUBLISHED_ACCURACY = 0.916
GPU_BYTES = 2 << 30

estimator = partial(TorchEstimator, loss="cross_entropy", device=DEVICE, verbose=0)


def small_network(spark: SparkSession, folder: str) -> None:
    rows = workload.dataframe(spark, f"{folder}/w", ROWS)
    network, epochs, batch = torch_speed.network, workload.EPOCHS, workload.BATCH_SIZE
    net = estimator(model=network, epochs=epochs, batchSize=batch)
    settings = {"network": network, "epochs": epochs, "batch_size": batch, "device": DEVICE}
    for _ in range(2):
        ours, model = timed(lambda: net.fit(rows))
        theirs, result = timed(lambda: hand_built.fit(rows, workers=1, **settings))
    epoch, their_epoch = model.history[-1]["seconds"], result["seconds"][-1]
    report(f"W, compile={model.history[-1]['compile']}", ROWS / epoch, "rows/s")
    report("W, a DataLoader loop", ROWS / their_epoch, "rows/s")
    report("  ours / theirs", their_epoch / epoch, "x", "at least 25")
    report("W, second fit", ours, "s")
    report("W, second fit, hand-built", theirs, "s")
    report("  hand-built / ours", theirs / ours, "x", "at least 8")


def bare_step_rate() -> float:
    """Rows per second on one batch that is already on the GPU."""
    network = networks.ResNet18().to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    x = torch.randint(-128, 128, (IMAGE_BATCH, *IMAGE_SHAPE), dtype=torch.int8, device=DEVICE)
    y, steps = torch.randint(10, (IMAGE_BATCH,), device=DEVICE), IMAGES // IMAGE_BATCH

    def epoch() -> float:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = nn.functional.cross_entropy(network(x), y)
            loss.backward()
            optimizer.step()
        return loss.item()

    return steps * IMAGE_BATCH / statistics.median(timed(epoch)[0] for _ in range(3))


def streamed_images(spark: SparkSession, folder: str) -> None:
    random, size = np.random.default_rng(0), int(np.prod(IMAGE_SHAPE))
    pixels = random.integers(-128, 128, IMAGES * size, dtype=np.int8)
    images = pa.FixedSizeListArray.from_arrays(pixels, size)
    table = pa.table({"features": images, "label": random.integers(10, size=IMAGES)})
    pq.write_table(table, path := f"{folder}/images.parquet", row_group_size=1024)
    net = estimator(model=networks.ResNet18, inputShapes=[IMAGE_SHAPE], inputTypes=["int8"])
    net.setParams(precision="bf16", batchSize=IMAGE_BATCH, epochs=3, memoryLimit=IMAGES * size // 4)
    ours = IMAGES / statistics.median(each["seconds"] for each in net.fitOnParquet(path).history)
    report("ResNet-18, streamed", ours, "rows/s")
    report("ResNet-18, one batch on the GPU", bare := bare_step_rate(), "rows/s")
    report("  streamed / on the GPU", 100 * ours / bare, "%", "at least 90")


def time_to_accuracy(spark: SparkSession, folder: str) -> None:
    if not fashion.FOLDER.exists():
        return print(f"Skipped. {fashion.MISSING}")
    goal = 0.2 if TINY else PUBLISHED_ACCURACY

    class StopAtGoal(Callback):
        def onEpochEnd(self, state: Any) -> None:
            if state.history[-1]["val_accuracy"] >= goal:
                state.stop()

    train, test = (fashion.dataframe(spark, folder, split) for split in ("train", "t10k"))
    if TINY:
        train, test = train.limit(512), test.limit(256)
    both = train.withColumn("test", functions.lit(0)).union(
        test.withColumn("test", functions.lit(1))
    )
    net = estimator(model=networks.two_convolutions, epochs=30, batchSize=256, metrics=["accuracy"])
    net.setParams(validationIndicatorCol="test", callbacks=[StopAtGoal()])
    ours, model = timed(lambda: net.fit(both))
    settings = {"network": net.getModel(), "epochs": 30, "batch_size": 256, "device": DEVICE}
    theirs, result = timed(lambda: hand_built.fit(train, test, workers=1, goal=goal, **settings))
    report(f"Fashion-MNIST to {model.history[-1]['val_accuracy']:.4f}", ours, "s")
    report(f"Fashion-MNIST to {result['accuracy']:.4f}, hand-built", theirs, "s")
    report("  hand-built / ours", theirs / ours, "x", f"at least 3, with both at {goal}")


def wide_network(layers: int, width: int) -> nn.Module:
    blocks = [nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(layers)]
    return nn.Sequential(nn.Linear(1, width), *blocks, nn.Linear(width, 2))


class Cap(Callback):
    def onTrainBegin(self, state: Any) -> None:
        torch.cuda.set_per_process_memory_fraction(GPU_BYTES / torch.cuda.mem_get_info()[1])


def offloading(spark: SparkSession, folder: str) -> None:
    rows = spark.range(0, 32, 1, 1).selectExpr("id / 32 features", "id % 2 label")
    net = estimator(model=wide_network, epochs=2, batchSize=16, callbacks=[Cap()])
    depths, width = ((2,), 8) if TINY else ((2, 4, 6, 8, 16, 32), 4096)

    def most_layers() -> int:
        for fitted, layers in pairwise((0, *depths)):
            try:
                net.setModelParams({"layers": layers, "width": width}).fit(rows)
            except TrainingError as error:
                if "out of memory" not in str(error):
                    raise
                return fitted
        return depths[-1]

    report("Layers that train in 2 GiB of a GPU", plain := most_layers())
    if TINY:
        return print("  with cpuOffload: left out, since the simulated GPU has no FSDP")
    net.setParams(strategy="fsdp", cpuOffload=True)
    report("  with cpuOffload, of at most 32 tried", most_layers(), "", f"at least {4 * plain}")


PARTS = {
    "w": small_network,
    "jpegs": partial(gpu_networks.images, tiny=TINY),
    "texts": partial(gpu_networks.texts, tiny=TINY),
    "generation": partial(gpu_networks.language_model, tiny=TINY),
    "resnet": streamed_images,
    "fashion": time_to_accuracy,
    "offload": offloading,  # Last, since its cap stays on the warm process.
}

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(print("Skipped: there is no GPU."))
    with tempfile.TemporaryDirectory() as temporary:
        for name in [each for each in sys.argv[1:] if each != "--tiny"] or PARTS:
            PARTS[name](
                session(
                    {
                        "spark.master": "local[*]",
                        "spark.driver.memory": "8g",
                        "spark.dlml.gpuFastPaths": True,
                    }
                ),
                temporary,
            )
