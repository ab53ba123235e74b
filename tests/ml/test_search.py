import threading
import time

import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import StandardScaler

from spark_dl_ml import ConfigError, HalvingSearch, HalvingSearchModel, TrainingError
from spark_dl_ml._train.trainer import quality_metrics
from tests.dataframes import assert_same_weights, wait_for


@pytest.mark.slow_on_keras
@pytest.mark.parametrize("schedule", [pytest.param("one_cycle", marks=pytest.mark.slow), "plateau"])
def test_the_winner_equals_a_fit_that_was_never_paused(df, kit, estimator, stagings, schedule):
    network = kit.mlp(4, 8, 3, dropout=0.2, batch_norm=True)
    net = estimator(model=network, epochs=5, batchSize=16, lrScheduler=schedule)
    if schedule == "plateau":
        net.setParams(lrSchedulerParams=kit.ALWAYS_ON_A_PLATEAU | {"patience": 1})
        net.setParams(earlyStoppingPatience=3, earlyStoppingMetric="loss")
    maps = [{net.learningRate: rate} for rate in (0, 0.1, 1e-3)]
    found = HalvingSearch(estimator=net, estimatorParamMaps=maps, reductionFactor=2).fit(df)

    assert len(stagings) == 1
    assert found.trials[["learningRate", "epoch", "status"]].to_numpy().tolist() == [
        [0, 1, "dropped"],
        [0.1, 5, "best"],
        [1e-3, 2, "dropped"],
    ]
    whole = net.fit(df, maps[1] | {net.validationFraction: 0.2})
    assert_same_weights(kit.weights(found.bestModel.getModel()), kit.weights(whole.getModel()), 0)
    assert list(map(quality_metrics, found.bestModel.history)) == list(
        map(quality_metrics, whole.history)
    )


@pytest.mark.heavy
@pytest.mark.one_framework
def test_failures_are_recorded_and_the_direction_follows_the_metric(df, estimator, tmp_path):
    net = estimator(epochs=3, batchSize=8, metrics=["accuracy"], storePath=tmp_path, numWorkers=2)
    diverges = {net.optimizer: "sgd", net.learningRate: 1e38}
    maps = [{net.optimizer: "adamm"}, diverges, {net.learningRate: 0}, {net.learningRate: 0.05}]
    search = HalvingSearch(estimator=net, estimatorParamMaps=maps, metric="val_accuracy")
    with pytest.warns(UserWarning, match="2 of 4 trials failed"):
        trials = search.fit(df).trials
    assert list(trials["status"]) == ["failed", "failed", "dropped", "best"]
    assert "Unknown optimizer" in trials["error"][0]
    assert "The loss became" in trials["error"][1]
    assert not list(tmp_path.iterdir())

    search.setParams(estimatorParamMaps=maps[2:], greaterIsBetter=False)
    assert list(search.fit(df).trials["status"]) == ["best", "dropped"]
    with pytest.raises(ConfigError, match="Unknown optimizer"):
        search.setEstimatorParamMaps(maps[:1]).fit(df)


@pytest.mark.heavy
@pytest.mark.any_spark
@pytest.mark.one_framework
def test_cancelling_its_job_group_ends_a_search(spark, df, kit, estimator, tmp_path):
    def stall(**_):
        (tmp_path / "began").touch()
        time.sleep(600)

    def cancel():
        wait_for((tmp_path / "began").exists)
        spark.sparkContext.cancelJobGroup("search")

    net = estimator()
    maps = [{}, {net.callbacks: [kit.after_epoch(stall)]}]
    threading.Thread(target=cancel, daemon=True).start()
    spark.sparkContext.setLocalProperty("spark.jobGroup.id", "search")
    try:
        with pytest.raises(TrainingError, match="was cancelled"):
            HalvingSearch(estimator=net, estimatorParamMaps=maps).fit(df)
    finally:
        spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)


@pytest.mark.heavy
@pytest.mark.one_framework
def test_every_candidate_gets_min_epochs(df, estimator):
    net = estimator(epochs=3)
    maps = [{net.learningRate: rate} for rate in (0, 0.1)]
    found = HalvingSearch(estimator=net, estimatorParamMaps=maps, minEpochs=2).fit(df)
    assert list(found.trials["epoch"]) == [2, 3]


@pytest.mark.heavy
@pytest.mark.one_framework
def test_a_finished_search_is_not_resumed_with_other_weights(df, kit, estimator, tmp_path):
    net = estimator(epochs=2, checkpointPath=tmp_path)
    maps = [{net.learningRate: rate} for rate in (0, 0.1)]
    search = HalvingSearch(estimator=net, estimatorParamMaps=maps)
    assert list(search.fit(df).trials["status"]) == ["dropped", "best"]
    net.setModel(kit.mlp(4, 8, 3, seed=1))
    with pytest.raises(ConfigError, match="other starting weights.*forceResume"):
        search.fit(df)


class CountedScaler(StandardScaler):
    fits = 0

    def _fit(self, dataset):
        CountedScaler.fits += 1
        return super()._fit(dataset)


@pytest.mark.heavy
@pytest.mark.one_framework
def test_earlier_stages_are_fitted_once_for_each_of_their_settings(df, estimator, stagings):
    scaler, net = CountedScaler(inputCol="features", outputCol="x"), estimator(featuresCol="x")
    maps = [
        {scaler.withMean: mean, net.seed: 0, net.epochs: n}
        for mean in (True, False)
        for n in (1, 2)
    ]
    found = HalvingSearch(estimator=Pipeline(stages=[scaler, net]), estimatorParamMaps=maps).fit(df)
    assert CountedScaler.fits == len(stagings) == 2
    (best,) = found.trials.query("status == 'best'").itertuples()
    assert found.bestModel.stages[0].getWithMean() == best.withMean
    assert len(found.bestModel.stages[1].history) == best.epochs


@pytest.mark.heavy
@pytest.mark.one_framework
def test_a_search_and_its_model_are_saved_and_loaded(df, estimator, tmp_path):
    scaler, net = StandardScaler(inputCol="features", outputCol="x"), estimator(featuresCol="x")
    maps = [{net.learningRate: rate} for rate in (0, 0.1)]
    search = HalvingSearch(estimator=Pipeline(stages=[scaler, net]), estimatorParamMaps=maps)
    search.save(tmp_path / "search")
    outer = Pipeline(stages=[HalvingSearch.load(tmp_path / "search")]).fit(df)
    outer.save(str(tmp_path / "model"))
    found, (loaded,) = outer.stages[0], PipelineModel.load(str(tmp_path / "model")).stages
    assert isinstance(loaded, HalvingSearchModel)
    assert list(loaded.trials["status"]) == ["finished", "best"]
    pd.testing.assert_frame_equal(loaded.trials, found.trials)
    assert loaded.transform(df).collect() == found.transform(df).collect()

    pytest.importorskip("matplotlib")
    curves = [list(line.get_ydata()) for line in loaded.plotTrials().lines]
    assert curves == [[each] for each in loaded.trials["val_loss"]]
    model = loaded.bestModel.stages[-1]
    curves = {line.get_label(): list(line.get_ydata()) for line in model.plotHistory().lines}
    assert curves == {name: [model.history[0][name]] for name in ("loss", "val_loss")}


@pytest.mark.one_framework
def test_what_cannot_be_searched_is_refused(df, estimator):
    net, other = estimator(), estimator()
    piped = Pipeline(stages=[net])
    for params, message in [
        ({"estimator": StandardScaler()}, "Pipeline that ends in one"),
        ({"estimatorParamMaps": None}, "estimatorParamMaps is required"),
        ({"estimatorParamMaps": [{other.seed: 1}]}, "seed of .* not in estimator"),
        ({"estimator": piped, "estimatorParamMaps": [{piped.stages: [net]}]}, "replace"),
        ({"estimatorParamMaps": [{}, {net.seed: 1}]}, "changes seed.*validationIndicatorCol"),
        ({"metric": "val_los"}, "Did you mean 'val_loss'"),
        ({"estimatorParamMaps": [{net.storageOptions: {"key": "k"}}]}, "cannot be in a grid"),
    ]:
        with pytest.raises(ConfigError, match=message):
            HalvingSearch(**{"estimator": net, "estimatorParamMaps": [{}]} | params).fit(df)
