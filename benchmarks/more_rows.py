"""A fit of ten times W's rows beside one of W. Needs Linux."""

import tempfile

from pyspark.sql import SparkSession

from benchmarks import workload
from benchmarks.harness import peak_megabytes, report, reset_peak, session, timed
from benchmarks.torch_speed import estimator


def live_heap_megabytes(spark: SparkSession) -> float:
    runtime = spark._jvm.Runtime.getRuntime()
    runtime.gc()
    return (runtime.totalMemory() - runtime.freeMemory()) / 2**20


def main(folder: str) -> None:
    spark, net, seconds = session(), estimator(), {}
    frames = {n: workload.dataframe(spark, f"{folder}/{n}", n * workload.ROWS) for n in (1, 10)}
    net.fit(frames[1])
    for times, rows in frames.items():
        reset_peak()
        seconds[times], _ = timed(lambda rows=rows: net.fit(rows))
        report(f"{times} x W: fit", seconds[times], "s")
        report(f"{times} x W: the driver's Python process at its peak", peak_megabytes(), "MiB")
        report(f"{times} x W: the JVM's live heap afterwards", live_heap_megabytes(spark), "MiB")
    report("10 x W / W", seconds[10] / seconds[1], "x", "at most 11")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
