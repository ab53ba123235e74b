"""A checkpoint serves the fit that wrote it, and no other."""

import threading
import warnings
from functools import partial
from importlib import import_module
from types import ModuleType

import numpy as np
import pandas as pd
import pytest

from spark_dl_ml import ConfigError, TrainingError
from spark_dl_ml._ml.fit import identity, recovery
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._storage.store import FileStore
from spark_dl_ml._train import fingerprints
from spark_dl_ml._train.fingerprints import Fingerprint
from spark_dl_ml.preprocess import DecodeImages
from tests.dataframes import blobs, run_script, wait_for
from tests.faults import Diary, assert_same_fit
from tests.tables import table


def scaled_by(factor):
    return lambda columns: columns["features"] * factor


PAIRS = {
    "loss": lambda kit: [kit.class_weighted([1.0, w, 1.0]) for w in (2.0, 2.0, 3.0)],
    "optimizer": lambda kit: [kit.sgd(momentum) for momentum in (0.5, 0.5, 0.9)],
    "preprocess": lambda _: [scaled_by(np.full(4, factor)) for factor in (2, 2, 3)],
    "preprocess body": lambda _: [
        lambda c: c["features"] + 1,
        lambda c: c["features"] + 1,
        lambda c: c["features"] - 1,
    ],
    "model frozen": lambda kit: [kit.with_frozen_first_layer(seed, 1) for seed in (0, 0, 3)],
    "model mean": lambda kit: [partial(kit.normalizing, mean) for mean in (0.5, 0.5, 0.4)],
    "model body": lambda kit: [
        kit.linear_then(4, 3, f)
        for f in (lambda _, x: x * 2, lambda _, x: x * 2, lambda _, x: x / 2)
    ],
    "shuffle": lambda _: [True, True, False],
}


@pytest.mark.parametrize("change", PAIRS)
def test_an_equal_object_resumes_and_a_changed_one_is_refused(
    rows, kit, estimator, tmp_path, change
):
    name = change.split()[0]
    first, equal, other = (
        estimator(checkpointPath=tmp_path, **{name: each}) for each in PAIRS[change](kit)
    )
    model = first.fit(rows)
    with pytest.raises(ConfigError, match=f"another fit: its {name.replace('model', 'network')}"):
        other.fit(rows)
    with pytest.warns(UserWarning, match="all 1 epochs already"):
        assert_same_fit(kit, equal.fit(rows), model)


@pytest.mark.one_framework
def test_other_code_is_refused_under_any_version_unless_forced(
    rows, kit, estimator, tmp_path, monkeypatch
):
    net = estimator(checkpointPath=tmp_path, loss=kit.nn.CrossEntropyLoss())
    first = net.fit(rows)
    with pytest.raises(ConfigError, match="its callbacks has other code.*forceResume"):
        net.setParams(epochs=2, callbacks=[kit.after_epoch(lambda **_: None)]).fit(rows)
    monkeypatch.setattr(f"{kit.NAME}.__version__", "99")
    with pytest.raises(ConfigError, match="its loss has .* other versions.*forceResume"):
        net.setParams(callbacks=[], loss=kit.nn.CrossEntropyLoss(label_smoothing=0.1)).fit(rows)
    assert net.setForceResume(True).fit(rows).history[0] == first.history[0]


@pytest.mark.one_framework
@pytest.mark.parametrize("change", [{"threshold": 0.9}, {"stepsPerEpoch": 2}, {"shuffle": False}])
def test_other_settings_cannot_be_forced(rows, kit, estimator, tmp_path, change):
    net = estimator(checkpointPath=tmp_path, metrics=["f1"], stepsPerEpoch=1, forceResume=True)
    net.fit(rows)
    with pytest.raises(ConfigError, match=f"its {next(iter(change))}") as caught:
        net.setParams(**change).fit(rows)
    assert "forceResume" not in str(caught.value)


@pytest.mark.slow_on_keras
@pytest.mark.filterwarnings("ignore:checkpointPath holds all")
def test_other_starting_weights_resume_only_a_fit_that_died(rows, kit, estimator, tmp_path):
    def drawn(seed):
        return net.setModel(kit.mlp(4, 8, 3, seed=seed))

    net = estimator(epochs=3, maxRestarts=0, callbacks=[kit.after_epoch(Diary(tmp_path, at=2))])
    with pytest.raises(TrainingError):
        drawn(0).setCheckpointPath(tmp_path / "checkpoints").fit(rows)
    model = drawn(1).fit(rows)
    assert_same_fit(kit, model, estimator(epochs=3).fit(rows))
    for epochs in (3, 4):
        with pytest.raises(ConfigError, match="other starting weights.*forceResume"):
            drawn(2).setEpochs(epochs).fit(rows)
    assert_same_fit(kit, drawn(2).setParams(epochs=3, forceResume=True).fit(rows), model)


@pytest.mark.one_framework
@pytest.mark.filterwarnings("ignore:checkpointPath holds all")
def test_a_search_that_died_keeps_its_finished_trials(rows, kit, estimator, tmp_path):
    def search(seed):
        net.setModel(kit.mlp(4, 8, 3, seed=seed))
        return [net.fit(rows, {net.epochs: epochs}) for epochs in (1, 3)]

    diary = Diary(tmp_path, at=2)
    net = estimator(checkpointPath=tmp_path / "checkpoints", maxRestarts=0)
    net.setCallbacks([kit.after_epoch(diary)])
    with pytest.raises(TrainingError):
        search(0)
    assert diary.read() == [1, 1]
    assert_same_fit(kit, search(1)[1], estimator(epochs=3).fit(rows))
    assert diary.read() == [2, 3]
    with pytest.raises(ConfigError, match="other starting weights.*forceResume"):
        search(2)


@pytest.mark.heavy
@pytest.mark.one_framework
def test_a_pretrained_models_name_counts_also_after_a_failure(kit, tmp_path):
    def net(name):
        sizes = {"dim": 4, "hidden_dim": 4, "n_heads": 1, "n_layers": 1, "vocab_size": 9}
        config = transformers.DistilBertConfig(name_or_path=name, **sizes)
        network = transformers.DistilBertForSequenceClassification(config)
        return kit.Estimator(model=network, loss="cross_entropy", epochs=2, **usual)

    transformers = pytest.importorskip("transformers")
    usual = {"checkpointPath": tmp_path / "checkpoints", "maxRestarts": 0, "verbose": 0}
    usual |= {"callbacks": [kit.after_epoch(Diary(tmp_path, at=2))], "device": "cpu"}
    rows = table(features=np.arange(24).reshape(8, 3) % 9, label=np.arange(8) % 2)
    with pytest.raises(TrainingError):
        net("cased").fit(rows)
    with pytest.raises(ConfigError, match="its network.*forceResume"):
        net("uncased").fit(rows)
    assert len(net("cased").fit(rows).history) == 2


@pytest.mark.one_framework
@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_a_fit_resumes_only_with_the_rows_that_it_held_out(
    kit, estimator, tmp_path, monkeypatch, is_from_an_earlier_release
):
    x, y = blobs()
    rows, backwards = table(features=x, label=y), table(features=x[::-1], label=y[::-1])
    net = estimator(validationFraction=0.3, epochs=2)
    whole = net.fit(rows)
    with monkeypatch.context() as patch:
        if is_from_an_earlier_release:
            patch.setattr(identity, "_HELD_OUT", "unknown to this release")
        net.setParams(checkpointPath=tmp_path, epochs=1).fit(rows)
    with pytest.raises(ConfigError, match="validationFraction would now hold out"):
        net.setParams(epochs=2, forceResume=True).fit(backwards)
    assert_same_fit(kit, net.fit(rows), whole)


@pytest.mark.one_framework
def test_marked_rows_resume_in_any_order(estimator, tmp_path):
    columns = dict(zip(("features", "label"), blobs(), strict=True), held=np.arange(60) < 9)
    net = estimator(validationIndicatorCol="held", checkpointPath=tmp_path)
    first = net.fit(table(**columns))
    backwards = table(**{name: each[::-1] for name, each in columns.items()})
    assert net.setEpochs(2).fit(backwards).history[0] == first.history[0]


@pytest.mark.heavy
@pytest.mark.slow_on_keras
def test_a_fingerprint_is_the_same_in_another_process(kit, tmp_path):
    code = f"""
        import random, sys
        from spark_dl_ml._train.fingerprints import Fingerprint
        from spark_dl_ml._train.framework import load_training
        from spark_dl_ml.preprocess import DecodeImages
        from tests.kits import {kit.NAME}_kit as kit

        WORDS, unused = {{"a", "b", "c"}}, [kit.mlp(4, 3) for _ in range(int(sys.argv[1]))]
        def function(x, limit={{"x", "y"}}):
            return x in WORDS or x in {{"p", "q"}} or random.random()

        seed = int(sys.argv[1])
        networks = kit.with_frozen_first_layer(0, seed), kit.with_code_by_value(seed), kit.bag()
        for each in (*networks, function, kit.sgd(0.5), kit.share_right(), DecodeImages(8)):
            print(Fingerprint.of(each, load_training({kit.NAME!r}).settings_of))
    """
    assert run_script(tmp_path, code, 1) == run_script(tmp_path, code, 2)


def test_an_image_helper_counts_by_its_settings():
    found = [Fingerprint.of(DecodeImages(8, mean=mean), lambda _: None) for mean in (0.5, 0.5, 0.4)]
    assert found[0] == found[1] != found[2]


def test_a_function_counts_by_what_it_reads_from_a_module_or_a_series():
    settings = ModuleType("settings")

    def of(scale, words):
        settings.SCALE, ids = scale, pd.Series([0, 1], index=words)
        return Fingerprint.of(lambda word: ids[word] / settings.SCALE, lambda _: None)

    assert of(1, ["a", "b"]) == of(1, ["a", "b"])
    assert len({of(1, ["a", "b"]), of(255, ["a", "b"]), of(1, ["b", "a"])}) == 3


def test_an_installed_function_counts_by_its_file(tmp_path, monkeypatch):
    for name in ("_PACKAGES", "_LIBRARIES"):
        monkeypatch.setattr(fingerprints, name, (str(tmp_path), *getattr(fingerprints, name)))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_wheel.py").write_text("def scale(x): return x")
    before = Fingerprint.of(function := import_module("own_wheel").scale, lambda _: None)
    (tmp_path / "own_wheel.py").write_text("def scale(x): return x / 255")
    assert Fingerprint.of(function, lambda _: None) != before


@pytest.mark.one_framework
def test_a_checkpoint_of_a_stopped_fit_is_warned_of(rows, estimator, tmp_path):
    stops = {"earlyStoppingPatience": 1, "earlyStoppingMetric": "loss", "greaterIsBetter": True}
    net = estimator(checkpointPath=tmp_path, epochs=5, **stops)
    assert len(net.fit(rows).history) == 2
    with pytest.warns(UserWarning, match="that early stopping or a callback ended"):
        assert len(net.setEpochs(9).fit(rows).history) == 2


@pytest.mark.one_framework
def test_a_second_fit_is_refused_while_the_first_runs(rows, kit, estimator, tmp_path):
    def hold(**_):
        (tmp_path / "held").touch()
        wait_for((tmp_path / "released").exists)

    folder = tmp_path / "checkpoints"
    net = estimator(checkpointPath=folder, callbacks=[kit.after_epoch(hold)])
    first = threading.Thread(target=net.fit, args=[rows])
    first.start()
    try:
        wait_for((tmp_path / "held").exists)
        with pytest.raises(ConfigError, match="in use by another fit"):
            estimator(checkpointPath=folder).fit(rows)
    finally:
        (tmp_path / "released").touch()
        first.join()
    assert not list(folder.glob("_running*"))


def test_a_lease_holds_against_a_driver_whose_clock_is_behind(tmp_path, monkeypatch):
    store = FileStore(Location.of(str(tmp_path), {}))
    with recovery.lease(store):
        monkeypatch.setattr(recovery.time, "time_ns", lambda: 10**18)
        with pytest.raises(ConfigError, match="in use by another fit"), recovery.lease(store):
            pass


@pytest.mark.one_framework
def test_a_dead_drivers_folder_is_taken_over(rows, estimator, tmp_path, monkeypatch):
    monkeypatch.setattr(recovery, "_PATIENCE_SECONDS", 0.5)
    (tmp_path / "_running-1-dead").write_text("7")
    assert estimator(checkpointPath=tmp_path).fit(rows).history
    assert not list(tmp_path.glob("_running*"))


@pytest.mark.one_framework
def test_a_restart_passes_over_what_another_fit_wrote_meanwhile(rows, kit, estimator, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    whole = estimator(epochs=4).fit(rows)
    estimator(epochs=4, model=kit.mlp(4, 8, 3, seed=1), checkpointPath=theirs).fit(rows)

    def intrude(**_):
        for file in theirs.glob("*.checkpoint"):
            (ours / file.name).write_bytes(file.read_bytes())

    callbacks = [kit.after_epoch(intrude), kit.after_epoch(Diary(tmp_path, at=2))]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Training restarts")
        model = estimator(epochs=4, checkpointPath=ours, callbacks=callbacks).fit(rows)
    assert (tmp_path / "victim").exists()
    assert_same_fit(kit, model, whole)
