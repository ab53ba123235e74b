"""`transform` beside the way that Spark's docs give to score with a network."""

from collections.abc import Callable

import numpy as np
from pyspark.ml import Model
from pyspark.ml.functions import predict_batch_udf, vector_to_array
from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, FloatType

from benchmarks.harness import race, report
from benchmarks.workload import WIDTH

Load = Callable[[], Callable[[np.ndarray], np.ndarray]]


def with_predict_batch_udf(rows: DataFrame, load: Load, batch_size: int) -> DataFrame:
    predict = predict_batch_udf(
        load,
        return_type=ArrayType(FloatType()),
        batch_size=batch_size,
        input_tensor_shapes=[[WIDTH]],
    )
    return rows.withColumn("probability", predict(vector_to_array("features", "float32")))


def against_predict_batch_udf(rows: DataFrame, model: Model, load: Load) -> None:
    """The baseline gets the better of two batch sizes."""
    rows = rows.cache()
    frames = {size: with_predict_batch_udf(rows, load, size) for size in (1024, 10_000)}
    theirs = {f"predict_batch_udf, {size} rows a call": each for size, each in frames.items()}
    seconds = race({"transform": model.transform(rows), **theirs})
    for name, value in seconds.items():
        report(f"Scoring cached rows: {name}", value, "s")
    ratio = min(seconds[name] for name in theirs) / seconds["transform"]
    report("predict_batch_udf / transform", ratio, "x", "at least 1.4")
    rows.unpersist(blocking=True)
