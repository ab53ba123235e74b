"""Time and peak memory of fit and transform, with one size of the input at 1 and 10 times.

Memory is the rise above a tiny input's peak, so that the imports are left out. Needs Linux.
"""

import gc
import io
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import psutil
from PIL import Image
from pyspark.ml.feature import HashingTF
from pyspark.sql import DataFrame, SparkSession
from torch import nn

from benchmarks.harness import peak_megabytes, report, reset_peak, session, timed
from spark_dl_ml import DataError, TorchEstimator
from spark_dl_ml.preprocess import DecodeImages


@dataclass(frozen=True)
class Input:
    rows: int = 2000
    columns: int = 1
    row_size: int = 16
    classes: int = 2
    sparse_width: int = 0
    batch: int = 64

    def frame(self, spark: SparkSession, folder: str) -> DataFrame:
        ids, label = spark.range(0, self.rows, 1, 4), f"id % {self.classes} label"
        if self.sparse_width:
            words = ids.selectExpr("array(string(id), string(id % 7)) words", label)
            hashing = HashingTF(numFeatures=self.sparse_width, inputCol="words", outputCol="x0")
            rows = hashing.transform(words)
        elif self.columns > 1:
            rows = ids.selectExpr(
                *(f"float(rand({n})) {x}" for n, x in enumerate(self.names)), label
            )
        else:
            values = f"transform(sequence(1, {self.row_size}), n -> float(sin(n + id))) x0"
            rows = ids.selectExpr(values, label)
        rows.write.mode("overwrite").parquet(folder)
        return spark.read.parquet(folder)

    @property
    def names(self) -> list[str]:
        return [f"x{number}" for number in range(self.columns)]

    def estimator(self) -> TorchEstimator:
        return TorchEstimator(
            model=nn.Sequential(nn.LazyLinear(2), nn.Linear(2, self.classes)),
            loss="cross_entropy",
            optimizer="sgd",
            metrics=["f1"],
            featuresCols=[self.names],
            batchSize=self.batch,
            memoryLimit="64m",
            probabilityCol="",
            rawPredictionCol="",
            epochs=1,
            verbose=0,
        )


SMALL = {
    "rows": Input(rows=400_000, row_size=64, batch=1024),
    "columns": Input(columns=100),
    "classes": Input(classes=5000, rows=50_000),
    "sparse_width": Input(sparse_width=100_000, batch=8),
    "row_size": Input(row_size=10_000, batch=8),
}


def workers() -> list[str]:
    children = psutil.Process().children(recursive=True)
    return [str(each.pid) for each in children if "pyspark.daemon" in each.cmdline()]


def measured(action: Callable[[], Any]) -> tuple[Any, list[float]]:
    """Its result; and the seconds, and the peaks of the driver and of the largest Python worker."""
    gc.collect()
    for pid in ("self", *workers()):
        reset_peak(pid)
    seconds, result = timed(action)
    return result, [seconds, peak_megabytes(), max(map(peak_megabytes, workers()))]


def fit_and_transform(spark: SparkSession, folder: str, size: Input) -> dict[str, list[float]]:
    rows, net = size.frame(spark, folder), size.estimator()
    model, of_fit = measured(lambda: net.fit(rows))
    scored = model.transform(rows).select("prediction")
    return {
        "fit": of_fit,
        "transform": measured(scored.write.format("noop").mode("append").save)[1],
    }


def grow(name: str, small: Input, folder: str) -> None:
    spark = session({"spark.driver.memory": "6g"})  # A new one, with workers that hold nothing.
    fit_and_transform(spark, folder, Input())
    floor = fit_and_transform(spark, folder, Input())
    sizes = [small, replace(small, **{name: 10 * getattr(small, name)})]
    results = [fit_and_transform(spark, folder, size) for size in sizes]
    for phase, (_, driver, worker) in floor.items():
        for size, result in zip(sizes, results, strict=True):
            what, (seconds, on_driver, on_worker) = f"{name} {getattr(size, name):,}", result[phase]
            print(
                f"{what:<24}{phase:<10}{seconds:>7.1f} s   driver {on_driver - driver:>+5.0f} MiB"
                f"   worker {on_worker - worker:>+5.0f} MiB"
            )
        ratio = results[1][phase][0] / results[0][phase][0]
        report(f"  {phase}: time at 10 times / at 1", ratio, "x", "at most 12")
    spark.stop()


def refusals() -> None:
    spark, net = session(), Input().estimator()
    one = spark.range(1).selectExpr("array('a') words", "0 label")
    Image.new("1", (1, 79_000_000)).save(image := io.BytesIO(), "PNG")
    beyond = {
        "a Vector of 2^27 values": (
            HashingTF(numFeatures=1 << 27, inputCol="words", outputCol="x0").transform(one),
            {},
        ),
        "a PNG of 1 x 79,000,000": (
            spark.createDataFrame([(image.getvalue(), 0)], ["x0", "label"]),
            {net.preprocess: DecodeImages(8)},
        ),
        "a label of 2,000,000,000": (
            spark.range(99).selectExpr("1.0 x0", "if(id = 0, 2000000000, id % 2) label"),
            {net.model: lambda num_classes: nn.Linear(1, num_classes)},
        ),
    }
    for what, (rows, params) in beyond.items():
        report(f"Refusing {what}", timed(partial(refuse, net, rows, params))[0], "s")


def refuse(net: TorchEstimator, rows: DataFrame, params: dict[Any, Any]) -> None:
    with suppress(DataError):
        net.fit(rows, params)
        raise AssertionError("It was not refused.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for name, small in SMALL.items():
            grow(name, small, temporary)
    refusals()
