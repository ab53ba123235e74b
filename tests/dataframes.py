"""Small DataFrames from arrays and back, and scripts in fresh processes."""

import subprocess
import sys
import textwrap
import time

import numpy as np
from pyspark.ml.linalg import Vector, Vectors


def frame(spark, partitions=None, **columns):
    """A 2-D float array becomes a Vector column. `partitions` gives each partition's row count."""

    def cells(values):
        if isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype.kind == "f":
            return [Vectors.dense(row) for row in values]
        return values.tolist() if isinstance(values, np.ndarray) else values

    rows = list(zip(*map(cells, columns.values()), strict=True))
    whole = spark.createDataFrame(rows, list(columns))
    if partitions is None:
        return whole
    ends = np.cumsum(partitions)
    parts = [rows[end - size : end] for size, end in zip(partitions, ends, strict=True)]
    rdd = spark.sparkContext.parallelize(parts, len(parts)).flatMap(lambda part: part)
    return spark.createDataFrame(rdd, whole.schema)


def values(df, name):
    cells = [row[name] for row in df.collect()]
    return np.array([cell.toArray() if isinstance(cell, Vector) else cell for cell in cells])


def blobs(rows=60, width=4, classes=3, seed=0):
    """Classes that a small network tells apart."""
    random = np.random.default_rng(seed)
    labels = np.arange(rows) % classes
    centres = 3 * np.eye(classes, width)
    features = centres[labels] + random.normal(size=(rows, width))
    return features.astype(np.float32), labels.astype(float)


def softmax(logits):
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def assert_same_weights(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for left, right in zip(actual, expected, strict=True):
        np.testing.assert_allclose(left, right, atol=tolerance, rtol=0)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def run_script(folder, code, *arguments):
    """What the code prints, when it runs as a user's script in a fresh process."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(code))
    command = [sys.executable, str(script), *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
