"""Tunes a network on scikit-learn's digits with two workers, then saves, reloads and scores it.

An argument names the device: `python examples/digits.py cuda`.
"""

import sys
import tempfile

from pyspark.ml import Pipeline
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.feature import MaxAbsScaler, VectorAssembler
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from pyspark.sql import SparkSession
from sklearn.datasets import load_digits
from torch import nn

from spark_dl_ml import TorchEstimator


class Net(nn.Module):
    # `input_shapes` and `num_classes` are filled in from the data.
    def __init__(self, input_shapes: list[list[int]], num_classes: int, hidden: int) -> None:
        super().__init__()
        width = input_shapes[0][0]
        self.layers = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, num_classes)
        )

    def forward(self, x):
        return self.layers(x)


builder = SparkSession.builder.master("local[2]").config("spark.ui.showConsoleProgress", False)
spark = builder.config("spark.ui.enabled", False).getOrCreate()
spark.sparkContext.setLogLevel("ERROR")

digits = load_digits(as_frame=True)
train, test = spark.createDataFrame(digits.frame).randomSplit([0.8, 0.2], seed=0)

net = TorchEstimator(
    model=Net,
    modelParams={"hidden": 64},
    loss="cross_entropy",
    labelCol="target",
    epochs=15,
    batchSize=64,
    numWorkers=2,
    device=sys.argv[1] if sys.argv[1:] else "auto",
)
assembler = VectorAssembler(inputCols=digits.feature_names, outputCol="pixels")
scaler = MaxAbsScaler(inputCol="pixels", outputCol="features")
accuracy = MulticlassClassificationEvaluator(labelCol="target", metricName="accuracy")
search = CrossValidator(
    estimator=Pipeline(stages=[assembler, scaler, net]),
    estimatorParamMaps=ParamGridBuilder().addGrid(net.learningRate, [1e-3, 1e-2]).build(),
    evaluator=accuracy,
    numFolds=2,
    seed=0,
)

with tempfile.TemporaryDirectory() as folder:
    search.fit(train).save(f"{folder}/digits")
    best = CrossValidatorModel.load(f"{folder}/digits")
    print(f"Test accuracy: {accuracy.evaluate(best.transform(test)):.3f}")
