"""A session, a stopwatch, a memory gauge and a line of output."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pyspark.sql import DataFrame, SparkSession

T = TypeVar("T")


def session(settings: dict[str, Any] | None = None) -> SparkSession:
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    spark = (
        SparkSession.builder.master("local[2]")
        .config("spark.driver.memory", "3g")
        .config("spark.ui.enabled", False)
        .config("spark.ui.showConsoleProgress", False)
        .config(map=settings or {})
        .getOrCreate()
    )
    spark.sparkContext.setLogLevel("ERROR")
    return spark


def timed(action: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = action()
    return time.perf_counter() - started, result


def peak_megabytes(pid: str = "self") -> float:
    """The most memory that a process has held."""
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def reset_peak(pid: str = "self") -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def alternate(*runs: Callable[[], float], rounds: int = 5) -> list[float]:
    """The median of the seconds that each function returns, as they take turns."""
    return list(
        map(statistics.median, zip(*([run() for run in runs] for _ in range(rounds)), strict=True))
    )


def in_a_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        return fresh.apply(function, arguments)


def race(frames: dict[str, DataFrame], rounds: int = 9, warm_up: int = 3) -> dict[str, float]:
    """Median seconds to compute every column of each frame, taking turns after a warm-up."""
    seconds: dict[str, list[float]] = {name: [] for name in frames}
    for _ in range(warm_up + rounds):
        for name, frame in frames.items():
            seconds[name].append(timed(frame.write.format("noop").mode("overwrite").save)[0])
    return {name: statistics.median(each[warm_up:]) for name, each in seconds.items()}


def report(what: str, value: float, unit: str = "", target: str = "") -> None:
    print(
        f"{what:<62}{value:>10.4g} {unit:<7}{f'(target: {target})' if target else ''}", flush=True
    )
