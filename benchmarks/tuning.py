"""Many trials on W cut to 100,000 rows: `CrossValidator`, and `HalvingSearch`."""

import tempfile
from typing import Any

import numpy as np
from pyspark.ml import Estimator
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import DataFrame

from benchmarks import workload
from benchmarks.harness import report, session, timed
from benchmarks.torch_speed import estimator
from spark_dl_ml import HalvingSearch, TorchEstimator

ROWS = 100_000


class OneByOne(TorchEstimator):
    fitMultiple = Estimator.fitMultiple


def grid(net: TorchEstimator, **values: list[Any]) -> list[dict]:
    builder = ParamGridBuilder()
    for name, options in values.items():
        builder.addGrid(net.getParam(name), options)
    return builder.build()


def cross_validation(rows: DataFrame) -> None:
    def run(net: TorchEstimator) -> tuple[float, int]:
        maps = grid(net, learningRate=[1e-5, 1e-4, 1e-3, 1e-2], optimizer=["adam", "sgd"])
        evaluator = MulticlassClassificationEvaluator(metricName="accuracy")
        validator = CrossValidator(estimator=net, estimatorParamMaps=maps, evaluator=evaluator)
        validator.setParams(numFolds=3, seed=0)
        seconds, model = timed(lambda: validator.fit(rows))
        return seconds, int(np.argmax(model.avgMetrics))

    net = estimator().setNumWorkers(1)
    stock = net._copyValues(OneByOne())
    run(net)  # Warms the JVM and Spark's Python workers.
    (ours, best), (theirs, their_best) = run(net), run(stock)
    report(f"CrossValidator, which picks map {best}", ours, "s")
    report(f"  with Spark's fitMultiple, which picks map {their_best}", theirs, "s")
    report("  Spark's / ours", theirs / ours, "x", "at least 2")


def halving(rows: DataFrame) -> None:
    net = estimator().setParams(numWorkers=1, epochs=27, validationFraction=0.2)
    decays = [{"weight_decay": decay} for decay in (0, 1e-4, 1e-2)]
    rates, batches = [1e-4, 1e-3, 1e-2], [512, 1024, 2048]
    maps = grid(net, learningRate=rates, optimizerParams=decays, batchSize=batches)
    search = HalvingSearch(estimator=net.setMetrics(["accuracy"]), estimatorParamMaps=maps)
    ours, found = timed(lambda: search.fit(rows))
    theirs, models = timed(lambda: net.fit(rows, maps))
    report("HalvingSearch", ours, "s")
    report("The full grid, side by side", theirs, "s")
    report("  full / halving", theirs / ours, "x", "at least 4")
    best = max(model.history[-1]["val_accuracy"] for model in models)
    report("The full grid's best validation accuracy", best)
    report("HalvingSearch's", found.bestModel.history[-1]["val_accuracy"], "", "within 0.005")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        frame = workload.dataframe(session(), f"{temporary}/w", ROWS)
        cross_validation(frame)
        halving(frame)
