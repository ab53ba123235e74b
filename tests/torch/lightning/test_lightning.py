"""`LightningEstimator` on two workers, against Lightning's Trainer in one process."""

import numpy as np
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.feature import StandardScaler

from spark_dl_ml import Callback, ConfigError, HalvingSearch, LightningEstimator, TrainingError
from tests.dataframes import assert_same_weights, blobs, frame, softmax, values
from tests.faults import Diary, assert_same_fit
from tests.tables import table

pl, torch = pytest.importorskip("lightning.pytorch"), pytest.importorskip("torch")
kit = pytest.importorskip("tests.kits.torch_kit")
modules = pytest.importorskip("tests.torch.lightning.modules")

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.imports("spark_dl_ml._torch.lightning.framework"),
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]

X, Y = blobs(56)
ROWS = table(features=X, label=Y, held=np.arange(56) >= 43)
TRAIN, HELD = ([torch.tensor(X[part]), torch.tensor(Y[part]).long()] for part in np.s_[:43, 43:])
USUAL = {"batchSize": 10, "shuffle": False, "numWorkers": 2, "verbose": 0, "device": "cpu"}


def classifier(**params):
    return LightningEstimator(
        model=modules.Classifier, validationIndicatorCol="held", **USUAL | params
    )


@pytest.mark.parametrize("schedule", [pytest.param("cycle", marks=pytest.mark.slow), "plateau"])
def test_a_module_trains_and_logs_as_under_its_own_trainer(schedule):
    clipped = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 1 + (schedule == "plateau")}
    net = classifier(modelParams={"schedule": schedule}, trainerParams=clipped, epochs=3)
    model = net.setTask("classification").fit(ROWS)

    plain = modules.Classifier(schedule)
    logged = modules.plainly(plain, TRAIN, HELD, max_epochs=3, **clipped)
    assert_same_weights(kit.weights(model.getModel()), kit.weights(plain))
    last = model.history[-1]
    for name in ("val_loss", "val_accuracy", "mean_label"):
        assert last[name] == pytest.approx(logged[name], abs=1e-5)
    assert last["loss"] == pytest.approx(last["train_loss"])
    assert [(each["epoch"], each["rows"]) for each in model.history] == [(1, 43), (2, 43), (3, 43)]
    expected = softmax(kit.predict(plain, X))
    np.testing.assert_allclose(values(model.transform(ROWS), "probability"), expected, atol=1e-5)


@pytest.mark.parametrize(
    "schedule",
    [
        pytest.param("step", marks=pytest.mark.slow),
        "cycle",
        pytest.param("plateau", marks=pytest.mark.slow),
    ],
)
def test_a_restart_changes_nothing(tmp_path, schedule):
    diary = Diary(tmp_path, rank=1)
    net = classifier(
        modelParams={"schedule": schedule, "dropout": 0.3}, callbacks=[modules.Notes(diary)]
    )
    whole = net.setParams(epochs=4, shuffle=True, stepsPerEpoch=3).fit(ROWS)
    diary.read()
    diary.at = 3
    with pytest.warns(UserWarning, match="restarts"):
        assert_same_fit(kit, net.fit(ROWS), whole)
    assert diary.read().count(1) == 1


@pytest.mark.parametrize("schedule", ["plateau", pytest.param("step", marks=pytest.mark.slow)])
def test_a_finished_fit_trains_on_as_if_it_had_never_ended(tmp_path, schedule):
    net = classifier(modelParams={"schedule": schedule}, numWorkers=1, epochs=4)
    whole = net.fit(ROWS)
    net.setParams(checkpointPath=tmp_path, epochs=2).fit(ROWS)
    assert_same_fit(kit, net.setEpochs(4).fit(ROWS), whole)


@pytest.mark.filterwarnings("ignore:validation_step is not called")
def test_workers_may_log_different_names_by_step_but_not_by_epoch():
    rows, module = table(features=X, label=np.where(np.arange(56), Y % 2, 2)), modules.Chatty()
    module.by_epoch, params = False, USUAL | {"epochs": 1, "timeout": 30}
    (record,) = LightningEstimator(model=module, **params).fit(rows).history
    assert (record["epoch"], record["rare"]) == (1, 1)
    assert record["accuracy"] == pytest.approx(record["hits"])
    module.by_epoch = True
    with pytest.raises(TrainingError, match="logged different names.*rare"):
        LightningEstimator(model=module, **params).fit(rows)


def test_layers_train_in_the_mode_that_they_were_given_unless_all_is_in_eval_mode():
    def trained(module):
        net = LightningEstimator(model=module, **USUAL | {"numWorkers": 1, "epochs": 1})
        return kit.weights(net.fit(ROWS).getModel())

    without, dropping = trained(modules.Classifier()), trained(modules.Classifier(dropout=0.5))
    assert not np.allclose(without[0], dropping[0])
    assert_same_weights(trained(modules.Classifier(dropout=0.5).eval()), dropping)
    held = modules.Classifier(dropout=0.5)
    held.layers.eval()
    assert_same_weights(trained(held), without)


def test_its_callbacks_stop_it_and_write_once_and_a_finished_fit_is_found_again(tmp_path):
    stop = pl.callbacks.EarlyStopping("val_loss", mode="max", patience=1)
    keep = pl.callbacks.ModelCheckpoint(tmp_path / "own", monitor="val_loss")
    net = classifier(callbacks=[stop, keep], epochs=9, checkpointPath=tmp_path / "ours")
    model = net.fit(ROWS)
    assert len(model.history) == 2
    (file,) = (tmp_path / "own").iterdir()
    assert_same_weights(
        kit.weights(modules.Classifier.load_from_checkpoint(file)), kit.weights(model.getModel())
    )
    with pytest.warns(UserWarning, match="trains no epoch"):
        assert_same_fit(kit, net.fit(ROWS), model)


def test_our_early_stopping_returns_the_best_epoch_and_max_steps_ends_a_fit():
    best = classifier(earlyStoppingPatience=1, greaterIsBetter=True, epochs=9).fit(ROWS)
    first = classifier(trainerParams={"max_steps": 5}, epochs=9).fit(ROWS)
    assert (len(best.history), len(first.history)) == (2, 1)
    assert_same_weights(kit.weights(best.getModel()), kit.weights(first.getModel()), 0)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_averaged_weights_get_their_statistics_and_are_found_again(tmp_path, workers):
    def averaging():
        return [pl.callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2)]

    # With each row twice, every worker's half of a batch has the statistics of the whole.
    x, y = (np.concatenate([each[:20].reshape(4, 5, -1)] * 2, 1).reshape(40, -1) for each in (X, Y))
    rows = table(features=x, label=y[:, 0])
    net = LightningEstimator(model=modules.Normalized, callbacks=averaging(), epochs=4, **USUAL)
    with pytest.warns(UserWarning, match="validation_step is not called"):
        model = net.setParams(numWorkers=workers, checkpointPath=tmp_path).fit(rows)
    plain = modules.Normalized()
    train = [torch.tensor(x), torch.tensor(y[:, 0]).long()]
    modules.plainly(plain, train, max_epochs=4, callbacks=averaging())
    assert [each["rows"] for each in model.history] == [40] * 4
    expected = plain.state_dict()
    for name, actual in model.getModel().state_dict().items():
        if workers == 1 or "running_var" not in name:  # Its correction for bias goes by the rows.
            np.testing.assert_allclose(actual, expected[name], atol=1e-4, err_msg=name)
    with pytest.warns(UserWarning, match="all 4 epochs already"):
        assert_same_fit(kit, net.fit(rows), model)
    with pytest.raises((ConfigError, TrainingError), match="ended in an extra pass"):
        net.setEpochs(6).fit(rows)


@pytest.mark.filterwarnings("ignore:validation_step is not called")
def test_gather_has_the_rows_of_all_workers():
    net = LightningEstimator(model=modules.Contrasting(), epochs=1, **USUAL)
    model, plain = net.fit(table(features=X[:43], label=Y[:43])), modules.Contrasting()
    modules.plainly(plain, TRAIN, max_epochs=1)
    assert_same_weights(kit.weights(model.getModel()), kit.weights(plain), 1e-4)


def test_a_gan_with_manual_optimization():
    rows = table(features=X[:43])
    model, plain = (
        LightningEstimator(model=modules.Gan(), epochs=2, **USUAL).fit(rows),
        modules.Gan(),
    )
    logged = modules.plainly(plain, TRAIN[:1], max_epochs=2)
    assert_same_weights(kit.weights(model.getModel()), kit.weights(plain))
    assert model.history[-1]["loss"] == pytest.approx(logged["g_loss"] + logged["d_loss"], abs=1e-5)
    assert model.history[-1]["g_loss"] == pytest.approx(logged["g_loss"], abs=1e-5)
    with pytest.raises(TrainingError, match="manual_backward"):
        LightningEstimator(model=modules.Gan("plainly"), epochs=1, **USUAL).fit(rows)


def test_a_last_row_joins_the_step_before_so_that_every_rank_has_one():
    net = LightningEstimator(model=modules.Gan(), epochs=1, **USUAL | {"batchSize": 20})
    model, plain = net.fit(table(features=X[:21])), modules.Gan()
    modules.plainly(plain, [TRAIN[0][:21]], batch=21, max_epochs=1)
    assert_same_weights(kit.weights(model.getModel()), kit.weights(plain))


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"model": kit.mlp(4, 3)}, "must be a LightningModule"),
        ({"trainerParams": {"max_epochs": 3}}, "Set epochs"),
        ({"trainerParams": {"gradient_clip": 3}}, "Did you mean 'gradient_clip_val'"),
        ({"callbacks": [Callback()]}, "lightning.pytorch.Callback"),
        ({"labelCol": ""}, "own step failed on a trial batch.*too many values"),
        ({"model": modules.Gan(), "labelCol": ""}, "no validation_step"),
        ({"batchSize": 1}, "needs a row"),
        ({"loss": "mse"}, "no Param 'loss'"),
    ],
)
def test_what_cannot_work_is_refused_on_the_driver(no_staging, params, words):
    with pytest.raises(ConfigError, match=words):
        classifier(inputShapes=[[4]]).setParams(**params).fit(ROWS)


def test_a_missing_extra_is_named(monkeypatch):
    from spark_dl_ml._network import framework

    monkeypatch.setattr(framework, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"\[lightning\] extra"):
        framework.load_framework.__wrapped__("lightning")


@pytest.mark.slow
def test_it_is_searched_in_a_pipeline_and_saved(spark, tmp_path):
    net = classifier(epochs=2, task="classification", featuresCol="x", numWorkers=1)
    pipeline = Pipeline(stages=[StandardScaler(inputCol="features", outputCol="x"), net])
    grid = [{net.trainerParams: {"gradient_clip_val": each}} for each in (1e-6, 9.0)]
    HalvingSearch(estimator=pipeline, estimatorParamMaps=grid).save(tmp_path / "search")
    rows = frame(spark, features=X, label=Y, held=np.arange(56) >= 43)
    found = HalvingSearch.load(tmp_path / "search").fit(rows)
    assert found.trials["status"].tolist() == ["dropped", "best"]
    assert found.transform(rows).where("prediction = label").count() > 40
