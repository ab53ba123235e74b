"""`HuggingFaceModel` against transformers' pipeline, and sentence-transformers, in a pandas UDF."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import ArrayType, FloatType

from benchmarks import pillow
from benchmarks.harness import race, report, session
from benchmarks.texts import NAME as EMBEDDER
from benchmarks.texts import paragraphs
from spark_dl_ml import HuggingFaceModel

TEXTS, IMAGES = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "microsoft/resnet-50"


def piped(name: str, task: str, batch_size: int) -> Callable[[np.ndarray], np.ndarray]:
    import torch
    from transformers import pipeline

    torch.set_num_threads(1)
    call = pipeline(task, name, device="cpu", batch_size=batch_size)

    def predict(cells: np.ndarray) -> np.ndarray:
        if task == "text-classification":
            return np.array([[each["score"]] for each in call(list(cells), truncation=True)])
        images = [Image.open(io.BytesIO(each)) for each in cells]
        return np.array([[each[0]["score"]] for each in call(images)])

    return predict


def encoded(batch_size: int) -> Callable[[np.ndarray], np.ndarray]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(1)
    model = SentenceTransformer(EMBEDDER, device="cpu")
    return lambda texts: model.encode(list(texts), batch_size=batch_size)


def compare(what: str, rows: DataFrame, name: str, load: Any, sizes: list[int], aim: str) -> None:
    frames = {"transform": HuggingFaceModel(model=name, device="cpu").transform(rows)}
    for size in sizes:
        kind = ArrayType(FloatType())
        udf = predict_batch_udf(partial(load, size), return_type=kind, batch_size=10_000)
        frames[f"the UDF, in batches of {size}"] = rows.select(udf("features"))
    seconds = race(frames, rounds=3, warm_up=1)
    for label, value in seconds.items():
        report(f"{rows.count()} {what}: {label}", value, "s")
    own, *others = seconds.values()
    report("The best of those / transform", min(others) / own, "x", aim)


def main(spark: SparkSession) -> None:
    texts = spark.createDataFrame(zip(paragraphs()[:400]), ["features"]).cache()
    files = spark.createDataFrame(zip(pillow.jpegs(96)), ["features"]).cache()
    classify = partial(piped, TEXTS, "text-classification")
    compare("texts", texts, TEXTS, classify, [1, 4], "at least 1.5")
    classify = partial(piped, IMAGES, "image-classification")
    compare("JPEGs", files, IMAGES, classify, [1, 8], "at least 1.2")
    compare("embeddings", texts, EMBEDDER, encoded, [8, 32], "above 1")


if __name__ == "__main__":
    main(session())
