"""`transform` beside the way that Spark's docs give to score with a network."""

import statistics
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
from pyspark.ml import Model
from pyspark.ml.functions import predict_batch_udf, vector_to_array
from pyspark.sql import DataFrame, functions
from pyspark.sql.types import ArrayType, DoubleType, FloatType

from benchmarks import workload
from benchmarks.harness import race, report, timed

Load = Callable[[], Callable[[np.ndarray], np.ndarray]]


def with_predict_batch_udf(rows: DataFrame, load: Load, batch_size: int) -> DataFrame:
    predict = predict_batch_udf(
        load,
        return_type=ArrayType(FloatType()),
        batch_size=batch_size,
        input_tensor_shapes=[[workload.WIDTH]],
    )
    return rows.withColumn("probability", predict(vector_to_array("features", "float32")))


def against_predict_batch_udf(rows: DataFrame, model: Model, load: Load) -> None:
    """The baseline gets the better of two batch sizes."""
    rows = rows.cache()
    frames = {size: with_predict_batch_udf(rows, load, size) for size in (1024, 10_000)}
    trials = race({str(size): each for size, each in frames.items()}, rounds=1, warm_up=1)
    size = int(min(trials, key=trials.__getitem__))
    ours, theirs = race({"ours": model.transform(rows), "theirs": frames[size]}).values()
    report("Scoring cached rows: transform", ours, "s")
    report(f"Scoring cached rows: predict_batch_udf, {size} rows a call", theirs, "s")
    report("predict_batch_udf / transform", theirs / ours, "x", "at least 1.6")
    rows.unpersist(blocking=True)


def against_the_floor(rows: DataFrame, model: Model, load: Load) -> None:
    """The floor is a UDF that takes the features and returns zeros, plus the network alone."""

    @functions.arrow_udf(DoubleType())
    def nothing(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        return (pa.array(np.zeros(len(batch))) for batch in batches)

    rows = rows.cache()
    one_column = model.copy().setParams(probabilityCol="", rawPredictionCol="")
    idle = rows.withColumn("prediction", nothing(vector_to_array("features", "float32")))
    seconds = race({"idle": idle, "one": one_column.transform(rows), "all": model.transform(rows)})
    predict, x = load(), workload.arrays()[0]
    half = np.array_split(x[: len(x) // 2], len(x) // 2 // 1024)  # Each of two cores gets half.
    own = statistics.median(timed(lambda: [predict(each) for each in half])[0] for _ in range(5))
    report("A UDF that does nothing", seconds["idle"], "s")
    report("The network alone", own, "s")
    for name, what in (("one", "prediction alone"), ("all", "all three columns")):
        report(f"transform, {what}", seconds[name], "s")
        report(
            "  over the sum of those", seconds[name] / (seconds["idle"] + own), "x", "at most 1.15"
        )
    rows.unpersist(blocking=True)
