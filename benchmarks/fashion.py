"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research), from Debian's package."""

import gzip
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
MISSING = "Install Debian's dataset-fashion-mnist, or set FASHION_MNIST to its folder."


def arrays(split: str) -> tuple[np.ndarray, np.ndarray]:
    """The pixels and the labels of "train" or "t10k"."""
    if not FOLDER.exists():
        raise SystemExit(MISSING)

    def read(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((FOLDER / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 784), read("labels-idx1", 8)


def dataframe(spark: SparkSession, folder: str, split: str, sort: bool = False) -> DataFrame:
    pixels, labels = arrays(split)
    order = np.argsort(labels, kind="stable") if sort else np.arange(len(labels))
    target = Path(folder, f"{split}-{'sorted' if sort else 'mixed'}")
    target.mkdir()
    for part, rows in enumerate(np.array_split(order, 4)):
        images = pa.array(list(pixels[rows] / np.float32(255)))
        table = pa.table({"features": images, "label": labels[rows].astype(np.int32)})
        pq.write_table(table, target / f"{part}.parquet")
    return spark.read.parquet(str(target))
