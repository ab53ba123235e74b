import gc
import time

import pytest
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.tuning import CrossValidator

from spark_dl_ml import ConfigError, TrainingError
from tests.dataframes import assert_same_weights, wait_for


@pytest.mark.heavy
@pytest.mark.slow_on_keras
def test_trials_share_their_staging_and_equal_single_fits(df, kit, estimator, stagings, tmp_path):
    net = estimator(model=kit.mlp(4, 8, 3, dropout=0.2), batchSize=16, storePath=tmp_path)
    maps = [{net.learningRate: 0.1}, {net.seed: 1}, {net.validationFraction: 0.3}]
    models = net.fit(df, maps)
    assert len(stagings) == 2
    assert not list(tmp_path.iterdir())
    for model, each in zip(models, maps, strict=True):
        alone = net.fit(df, each).getModel()
        assert_same_weights(kit.weights(model.getModel()), kit.weights(alone), 0)
    assert net.fit(df, []) == []


@pytest.mark.any_spark
@pytest.mark.one_framework
def test_trials_run_at_the_same_time(df, kit, estimator, tmp_path):
    def meet(mine):
        def action(**_):
            (tmp_path / mine).touch()
            wait_for(lambda: len(list(tmp_path.iterdir())) == 2)

        return {net.callbacks: [kit.after_epoch(action)]}

    net = estimator()
    assert len(net.fit(df, [meet("a"), meet("b")])) == 2


@pytest.mark.slow
@pytest.mark.one_framework
def test_trials_of_any_width_queue_for_slots(df, estimator):
    net = estimator()
    models = net.fit(df, [{net.numWorkers: n} for n in (2, 1, 2, 2, 1)])
    assert [model.history[0]["rows"] for model in models] == [60] * 5


@pytest.mark.heavy
@pytest.mark.one_framework
def test_an_abandoned_iterator_stops_its_trials_and_cleans_up(spark, df, kit, estimator, tmp_path):
    net = estimator(storePath=tmp_path)
    endless = {net.callbacks: [kit.after_epoch(lambda **_: time.sleep(600))]}
    # The first three race for two slots, so no more than one of them may be endless.
    trials = net.fitMultiple(df, [{}, {}, endless, endless])
    assert next(trials)[0] in (0, 1)
    assert list(tmp_path.iterdir())
    del trials
    gc.collect()
    assert not list(tmp_path.iterdir())
    wait_for(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds())


@pytest.mark.heavy
@pytest.mark.one_framework
def test_a_bad_map_fails_before_any_trial_and_a_failed_one_ends_all(df, kit, estimator, tmp_path):
    store, mark = tmp_path / "store", tmp_path / "trained"
    net = estimator(storePath=store, callbacks=[kit.after_epoch(lambda **_: mark.touch())])
    with pytest.raises(ConfigError, match="Unknown optimizer"):
        net.fit(df, [{}, {net.optimizer: "adamm"}])
    assert not mark.exists()
    with pytest.raises(TrainingError, match="ZeroDivisionError"):
        net.fit(df, [{}, {net.callbacks: [kit.after_epoch(lambda **_: 1 / 0)]}, {}])
    assert not list(store.iterdir())


@pytest.mark.slow
@pytest.mark.one_framework
def test_cross_validation_stages_once_a_fold_and_agrees_with_sparks_way(df, estimator, stagings):
    net = estimator(epochs=3)
    settings = {
        "estimatorParamMaps": [{net.learningRate: rate} for rate in (0, 0.1, 0.01)],
        "evaluator": MulticlassClassificationEvaluator(metricName="logLoss"),
        "numFolds": 2,
        "parallelism": 2,
    }
    bare = CrossValidator(estimator=net, **settings).fit(df)
    assert len(stagings) == 2 + 1
    piped = CrossValidator(estimator=Pipeline(stages=[net]), **settings).fit(df)
    assert bare.avgMetrics == pytest.approx(piped.avgMetrics)
