"""JPEGs, and the usual ways to feed them to a network: a `DataLoader`, and `predict_batch_udf`."""

import io
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import ArrayType, FloatType
from torch import nn
from torch.utils.data import DataLoader, Dataset

SIZE, CORES = 224, len(os.sched_getaffinity(0))
_DISTINCT = 256


def jpeg(seed: int) -> bytes:
    """Smooth shapes under some grain, in a usual size of ImageNet's."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(0, 236, (12, 16, 3), np.uint8)).resize((500, 375))
    pixels = np.asarray(shapes).clip(0, 235) + random.integers(0, 20, (375, 500, 1), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def jpegs(count: int) -> list[bytes]:
    distinct = list(map(jpeg, range(min(count, _DISTINCT))))
    return [distinct[index % len(distinct)] for index in range(count)]


def dataframe(spark: SparkSession, folder: str, files: list[bytes]) -> DataFrame:
    """With a Parquet file for each core, and two classes."""
    Path(folder).mkdir()
    for part in range(min(CORES, len(files))):
        own = files[part::CORES]
        table = pa.table({"features": own, "label": np.arange(len(own)) % 2})
        pq.write_table(table, f"{folder}/{part}.parquet")
    return spark.read.parquet(folder)


def decode(content: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(content)).convert("RGB")
    return np.array(image.resize((SIZE, SIZE), Image.Resampling.BILINEAR))


class _Files(Dataset):
    def __init__(self, files: list[bytes]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        """As torchvision's `Resize` and `ToTensor`."""
        pixels = torch.from_numpy(decode(self.files[index]))
        return pixels.permute(2, 0, 1).contiguous() / 255, index % 2


def loader(files: list[bytes], batch_size: int, device: str) -> DataLoader:
    workers = {"num_workers": CORES, "persistent_workers": True}
    return DataLoader(_Files(files), batch_size, True, pin_memory=device == "cuda", **workers)


def scored(
    rows: DataFrame, build: Callable[[], nn.Module], batch_size: int, device: str = "cpu"
) -> DataFrame:
    def load() -> Callable[[np.ndarray], np.ndarray]:
        torch.set_num_threads(1)
        network = build().eval().to(device)

        @torch.no_grad()
        def predict(files: np.ndarray) -> np.ndarray:
            pixels = torch.from_numpy(np.stack(list(map(decode, files)))).to(device)
            return network(pixels.permute(0, 3, 1, 2).contiguous() / 255).cpu().numpy()

        return predict

    predict = predict_batch_udf(load, return_type=ArrayType(FloatType()), batch_size=batch_size)
    return rows.withColumn("prediction", predict("features"))
