"""MLlib's gradient-boosted trees at their defaults, with the stages that a raw table needs."""

from collections.abc import Sequence

from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import GBTClassifier
from pyspark.ml.feature import Imputer, StringIndexer, VectorAssembler
from pyspark.ml.regression import GBTRegressor
from pyspark.sql import DataFrame


def fit_gbt(rows: DataFrame, classifies: bool, ids: Sequence[str] = ()) -> PipelineModel:
    kinds = [name for name, kind in rows.dtypes if kind == "string" or name in ids]
    numbers = [name for name in rows.columns if name not in (*kinds, "label")]
    indexed, filled = [f"{name}_index" for name in kinds], [f"{name}_filled" for name in numbers]
    stages = [
        StringIndexer(inputCols=kinds, outputCols=indexed, handleInvalid="keep"),
        Imputer(inputCols=numbers, outputCols=filled),
        VectorAssembler(inputCols=filled + indexed, outputCol="features"),
    ]
    prepared = Pipeline(stages=stages).fit(rows)
    bins = max(32, *(len(labels) + 1 for labels in prepared.stages[0].labelsArray))
    trees = (GBTClassifier if classifies else GBTRegressor)(maxBins=bins, seed=0)
    return PipelineModel([*prepared.stages, trees.fit(prepared.transform(rows))])
