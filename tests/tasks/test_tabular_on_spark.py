"""The tabular stages on real DataFrames, and among Spark ML's own classes."""

import re

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import FeatureHasher, StringIndexer
from pyspark.ml.tuning import CrossValidator
from pyspark.sql import functions

from spark_dl_ml import (
    DataError,
    HalvingSearch,
    TabularClassifier,
    TabularClassifierModel,
    TabularRegressor,
)
from spark_dl_ml._data.table_formats import content_of
from tests.dataframes import frame, values
from tests.ml.test_saving import FIXTURES
from tests.tasks.customers import ENOUGH, QUICK, customers

ZONE = "spark.sql.session.timeZone"
TYPES = {
    "a.b `c`": "tinyint(id % 5)",
    "price": "cast(rand(1) * 100 as decimal(9, 2))",
    "huge": "array(double('inf'), double('nan'), rand(2), 1e300)[id % 4]",
    "flag": "id % 2 = 0",
    "word": "chr(97 + id % 3)",
    "day": "date_add(date'1890-01-01', int(id))",
    "at": "timestamp_seconds(1700000000 + id * 4000)",
    "local": "timestamp_ntz'2024-03-30 00:00:00' + make_dt_interval(0, int(id))",
    "pair": "array(rand(3), if(id % 6 = 0, null, 1))",
}


@pytest.fixture(scope="module")
def raw(spark):
    return frame(spark, **customers()).cache()


@pytest.fixture(scope="module")
def model(raw):
    return TabularClassifier(**ENOUGH).fit(raw)


@pytest.fixture
def zone(spark):
    yield lambda name: spark.conf.set(ZONE, name)
    spark.conf.unset(ZONE)


@pytest.mark.heavy
@pytest.mark.any_spark
def test_all_types_with_nulls_score_alike_in_any_time_zone(spark, zone):
    zone("Asia/Tokyo")
    cells = [functions.expr(f"if(id % 7 = 0, null, {e})").alias(n) for n, e in TYPES.items()]
    rows = spark.range(0, 200, 1, 2).select(*cells, functions.expr("id % 4 = 0 label"))
    rows = FeatureHasher(inputCols=["word"], outputCol="sparse", numFeatures=8).transform(rows)
    fitted = TabularClassifier(**QUICK).fit(rows)
    assert fitted.getFeaturesCols() == [*TYPES, "sparse"]
    expected = values(fitted.transform(rows), "probability")
    assert np.isfinite(expected).all()

    zone("America/Los_Angeles")
    np.testing.assert_array_equal(values(fitted.transform(rows), "probability"), expected)
    local = rows.toPandas()
    np.testing.assert_allclose(fitted.predict(local).probability.tolist(), expected, atol=1e-6)
    local["at"] = pd.to_datetime(values(rows.selectExpr("double(at) s"), "s"), unit="s", utc=True)
    np.testing.assert_allclose(fitted.predict(local).probability.tolist(), expected, atol=1e-6)


@pytest.mark.heavy
@pytest.mark.any_spark
def test_a_void_column_scores_as_a_typed_column_of_nulls(spark):
    cells = [functions.expr(f"if(id % 7 = 0, null, {e})").alias(n) for n, e in TYPES.items()]
    rows = spark.range(0, 200, 1, 2).select(*cells, functions.rand(4).alias("label"))
    rows = FeatureHasher(inputCols=["word"], outputCol="sparse", numFeatures=8).transform(rows)
    fitted, null = TabularRegressor(**QUICK).fit(rows), functions.lit(None)
    names = [name for name in fitted.getFeaturesCols() if name != "price"]
    void = rows.withColumns(dict.fromkeys(names, null))
    typed = rows.withColumns({name: null.cast(rows.schema[name].dataType) for name in names})
    found, expected = (values(fitted.transform(each), "prediction") for each in (void, typed))
    np.testing.assert_array_equal(found, expected)
    assert np.isfinite(found).all()
    importances = fitted.featureImportances(void, repeats=1).set_index("feature").importance
    assert (importances[names] == 0).all()


def test_the_source_is_computed_once_and_rows_without_a_label_are_dropped(spark):
    calls = spark.sparkContext.accumulator(0)
    noted = functions.udf(lambda n: calls.add(1) or float(n), "double").asNondeterministic()
    label = functions.expr("if(id < 10, null, id % 2 = 0)")
    rows = spark.range(0, 100, 1, 2).select(noted("id").alias("x"), label.alias("label"))
    with pytest.warns(UserWarning, match="10 "):
        fitted = TabularClassifier(**QUICK).fit(rows)
    assert (calls.value, fitted.labels) == (100, [False, True])


@pytest.mark.heavy
def test_importances_are_those_of_shuffling_in_pandas(model, raw, capsys):
    def loss(rows):
        no, yes = np.stack(model.predict(rows).probability).T
        return -np.log(np.where(rows.label == "yes", yes, no)).mean()

    found = model.featureImportances(raw.orderBy("plan"), repeats=10)
    assert "importances 100%" in capsys.readouterr().err
    assert found.feature.tolist() in (["plan", "spend", "joined"], ["spend", "plan", "joined"])
    rows, random = pd.DataFrame(customers()), np.random.default_rng(0)
    for name, importance in zip(found.feature, found.importance, strict=True):
        shuffled = (rows.assign(**{name: random.permutation(rows[name])}) for _ in range(10))
        expected = np.mean(list(map(loss, shuffled))) - loss(rows)
        assert importance == pytest.approx(expected, rel=0.15, abs=0.01)
    shown = [each.get_text() for each in model.plotImportances(found, top=2).get_yticklabels()]
    assert sorted(shown) == ["plan", "spend"]
    with pytest.raises(DataError, match="'label' was of type string"):
        model.featureImportances(raw.withColumn("label", functions.lit(1)))


def test_a_save_holds_the_encoding_as_data(model, raw, tmp_path):
    PipelineModel([model]).save(str(tmp_path / "model"))
    (loaded,) = PipelineModel.load(str(tmp_path / "model")).stages
    files = {file.name for file in tmp_path.rglob("*")}
    assert "encoding.json" in files
    assert "preprocess.pkl" not in files
    assert loaded.labels == model.labels
    assert loaded.transform(raw).collect() == model.transform(raw).collect()
    TabularRegressor(excludeCols=["a"]).save(tmp_path / "estimator")
    assert TabularRegressor.load(tmp_path / "estimator").getExcludeCols() == ["a"]


@pytest.mark.usefixtures("spark")
def test_format_version_2_loads():
    rows = pd.DataFrame({"plan": ["plus", "plus", None], "spend": [50, None, 50]})
    scored = TabularClassifierModel.load(FIXTURES / "tabular_model_v2").predict(rows)
    assert scored.predictedLabel.tolist() == ["no", "yes", "yes"]
    expected = [0.0003, 1.0, 0.9999]
    assert [each[1] for each in scored.probability] == pytest.approx(expected, abs=1e-4)


@pytest.mark.heavy
def test_cross_validation_on_string_labels(raw):
    net = TabularClassifier(**ENOUGH, labelIndexCol="index")
    best = CrossValidator(
        estimator=net,
        estimatorParamMaps=[{net.featuresCols: ["joined"]}, {}],
        evaluator=MulticlassClassificationEvaluator(labelCol="index", metricName="accuracy"),
        numFolds=2,
        seed=0,
        collectSubModels=True,
    ).fit(raw)
    assert best.avgMetrics[0] < 0.7 < 0.9 < best.avgMetrics[1]
    # A fold's rows also have the random numbers that chose them.
    assert best.subModels[0][1].getFeaturesCols() == best.bestModel.getFeaturesCols()


@pytest.mark.parametrize(
    "label", [pytest.param("int(x * 5) + 1", marks=pytest.mark.slow), "if(x < 0.5, -1.0d, 1.0d)"]
)
def test_the_stock_evaluator_takes_classes_that_do_not_start_at_0(spark, label):
    rows = spark.range(0, 400, 1, 2).selectExpr("rand(0) x").selectExpr("x", f"{label} label")
    scored = TabularClassifier(**ENOUGH).fit(rows).transform(rows)
    assert MulticlassClassificationEvaluator(metricName="accuracy").evaluate(scored) > 0.9


def test_the_source_of_an_indexed_label_is_refused(raw):
    stages = [StringIndexer(inputCol="churn", outputCol="label"), TabularClassifier(**QUICK)]
    with pytest.raises(DataError, match="'churn' is the label 'label' under another name"):
        Pipeline(stages=stages).fit(raw.withColumnRenamed("label", "churn"))


def test_strings_are_read_for_typed_columns_and_a_bad_one_costs_its_row(model, raw):
    spend = functions.expr("if(spend > 90, 'much', string(spend))")
    texts = raw.withColumns({"spend": spend, "joined": functions.date_format("joined", "d MMM y")})
    keeping = model.copy().setParams(handleInvalid="keep", errorCol="why")
    pairs = zip(keeping.transform(texts).collect(), model.transform(raw).collect(), strict=True)
    for found, expected in pairs:
        if found.spend == "much":
            assert (found.probability, "'much'" in found.why) == (None, True)
        else:
            assert list(found.probability) == pytest.approx(list(expected.probability), abs=1e-5)
    assert keeping.featureImportances(texts).feature.tolist()[-1] == "joined"


@pytest.mark.parametrize(
    ("cell", "choice", "expected"),
    [("1,234", 0, 1234), ("1,234", 1, 1.234), ("03/04/2024", 0, "2024-04-03")],
)
def test_the_conversions_that_an_error_offers_work(spark, cell, choice, expected):
    with pytest.raises(DataError, match="do not settle") as refused:
        content_of("a `b`", [cell])
    offered = re.findall(r"try_cast.*? AS double\)|regexp_replace.*?'\$3.*?'\)", str(refused.value))
    (found,) = frame(spark, **{"a `b`": [cell]}).selectExpr(offered[choice]).first()
    assert found == expected


@pytest.mark.slow
def test_a_huge_offset_survives_staging_and_scoring_and_importances_are_in_its_unit(spark):
    rows = spark.range(0, 400, 1, 2).selectExpr("rand(0) x", "rand(1) noise")
    rows = rows.selectExpr("*", "1.7e12 + x * 100 label")
    fitted = TabularRegressor(**ENOUGH).fit(rows)
    assert RegressionEvaluator().evaluate(fitted.transform(rows)) < 3
    # Two uniform draws from 0 to 100 differ by this much, as a root mean square.
    expected = [100 / np.sqrt(6), 0]
    assert fitted.featureImportances(rows).importance.tolist() == pytest.approx(expected, abs=5)


@pytest.mark.slow
def test_a_halving_search(raw):
    net = TabularClassifier(**QUICK | {"epochs": 3})
    maps = [{net.learningRate: 1e-6}, {net.learningRate: 0.02}]
    found = HalvingSearch(estimator=net, estimatorParamMaps=maps).fit(raw)
    assert list(found.trials["status"]) == ["dropped", "best"]
    assert found.bestModel.labels == ["no", "yes"]


@pytest.mark.slow
def test_existing_parquet(raw, tmp_path):
    raw.write.partitionBy("joined").parquet(str(tmp_path / "rows"))
    fitted = TabularClassifier(**ENOUGH).fitOnParquet(tmp_path / "rows")
    assert fitted.transform(raw).where("label = predictedLabel").count() > 385


@pytest.mark.heavy
def test_indices_of_another_indexer_are_refused(raw):
    def indexed(order):
        indexer = StringIndexer(inputCol="label", outputCol="index", stringOrderType=order)
        return indexer.fit(raw).transform(raw).select("index", "label")

    fitted = TabularClassifier(**QUICK, featuresCols=["index"]).fit(indexed("alphabetAsc"))
    assert "prediction" in fitted.transform(indexed("alphabetAsc")).columns
    with pytest.raises(DataError, match="'index' comes from a StringIndexer with other labels"):
        fitted.transform(indexed("alphabetDesc"))
