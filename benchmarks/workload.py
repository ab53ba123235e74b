"""Workload W: 400,000 rows of 64 float columns in four Parquet files, in two classes."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import DataFrame, SparkSession

ROWS, WIDTH, EPOCHS, BATCH_SIZE = 400_000, 64, 3, 512
NAMES = [f"f{index}" for index in range(WIDTH)]


def arrays(rows: int = ROWS, seed: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The classes come from a fixed random two-layer network."""
    teacher = np.random.default_rng(0)
    first, second = teacher.normal(size=(WIDTH, 32)) / 8, teacher.normal(size=32)
    x = np.random.default_rng(seed).standard_normal((rows, WIDTH), dtype=np.float32)
    return x, (np.tanh(x @ first) @ second > 0).astype(np.int64)


def dataframe(spark: SparkSession, folder: str, rows: int = ROWS) -> DataFrame:
    """Read from Parquet and assembled on every use: nothing is cached."""
    Path(folder).mkdir(exist_ok=True)
    for block in range(0, rows, ROWS):
        x, y = arrays(min(ROWS, rows - block), seed=1 + block)
        for part, chosen in enumerate(np.array_split(np.arange(len(x)), 4)):
            columns = dict(zip(NAMES, x[chosen].T, strict=True)) | {"label": y[chosen]}
            pq.write_table(pa.table(columns), Path(folder, f"{block}-{part}.parquet"))
    assembler = VectorAssembler(inputCols=NAMES, outputCol="features")
    return assembler.transform(spark.read.parquet(folder)).select("features", "label")


def accuracy(scored: DataFrame) -> float:
    return scored.selectExpr("avg(double(prediction = label))").first()[0]
