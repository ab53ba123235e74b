"""`TabularClassifier` beside MLlib's GBT on a million made-up rows, each in a new application."""

import json
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress

import lightgbm
import numpy as np
import pandas as pd
import psutil
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from sklearn.metrics import log_loss

from benchmarks.boosted_trees import fit_gbt
from benchmarks.harness import report, session, timed
from spark_dl_ml import TabularClassifier

ROWS, TEST_ROWS, FILES = 1_000_000, 100_000, 4
FITS = {
    "ours": lambda rows: TabularClassifier(verbose=0).fit(rows),
    "MLlib GBT": lambda rows: fit_gbt(rows, classifies=True),
}


def make_rows(count: int) -> pd.DataFrame:
    """Make 15 numbers and 5 strings, with nulls, thresholds and interactions behind the label."""
    random = np.random.default_rng(0)
    x = random.normal(size=(15, count))
    codes = [random.integers(size, size=count) for size in (3, 7, 20, 50, 200)]
    effects = [random.normal(size=each.max() + 1)[each] / 2 for each in codes]
    score = x[0] * x[1] + np.sin(3 * x[2]) + (x[3] > 0.5) * (x[4] < 0) * 2 + x[5:10].sum(0) / 4
    score += sum(effects) + effects[1] * x[10]
    x[0, random.random(count) < 0.1] = np.nan
    columns = {f"x{i}": each for i, each in enumerate(x)}
    columns |= {f"s{i}": np.char.add("v", each.astype(str)) for i, each in enumerate(codes)}
    return pd.DataFrame(columns).assign(label=(score > random.logistic(size=count)).astype(int))


def watch_memory(peaks: dict[str, float], done: threading.Event) -> None:
    """Note the most MiB that the JVM, and all Python processes together, ever hold."""
    while not done.wait(0.5):
        held = dict.fromkeys(peaks, 0.0)
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.Error):
                held["JVM" if process.name() == "java" else "Python"] += process.memory_info().rss
        peaks.update({name: max(peaks[name], held[name] / 2**20) for name in peaks})


def measure(name: str, folder: str) -> None:
    spark, peaks, done = session(), {"JVM": 0.0, "Python": 0.0}, threading.Event()
    train, test = (spark.read.parquet(f"{folder}/{part}*") for part in ("train", "test"))
    FITS[name](test.limit(500))  # Warms the JVM and the Python workers.
    threading.Thread(target=watch_memory, args=(peaks, done), daemon=True).start()
    seconds, model = timed(lambda: FITS[name](train))
    done.set()
    loss = MulticlassClassificationEvaluator(metricName="logLoss").evaluate(model.transform(test))
    print(json.dumps({"seconds": seconds, "loss": loss, "peaks": peaks}))


def main(folder: str) -> None:
    rows, seconds = make_rows(ROWS + TEST_ROWS), {}
    for file in range(FILES):
        rows[file:ROWS:FILES].to_parquet(f"{folder}/train{file}", index=False)
    rows[ROWS:].to_parquet(f"{folder}/test", index=False)
    for name in FITS:
        command = [sys.executable, "-m", "benchmarks.large_table", name, folder]
        found = json.loads(subprocess.check_output(command).splitlines()[-1])
        seconds[name] = found["seconds"]
        report(
            f"a million rows: {name}, fitted in {seconds[name]:.1f} s", found["loss"], "log loss"
        )
        for where, peak in found["peaks"].items():
            report(f"a million rows: {name}, peak of {where}", peak, "MiB")
    x = rows.drop(columns="label").astype({f"s{i}": "category" for i in range(5)})
    took, booster = timed(
        lambda: lightgbm.LGBMClassifier(verbose=-1).fit(x[:ROWS], rows.label[:ROWS])
    )
    loss = log_loss(rows.label[ROWS:], booster.predict_proba(x[ROWS:]))
    report(f"a million rows: LightGBM, fitted in {took:.1f} s", loss, "log loss")
    report("time / MLlib GBT's", seconds["ours"] / seconds["MLlib GBT"], "x", "at most 1")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(temporary)
