"""What the tabular stages and `EncodeTable` learn. None of it needs Spark."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

from spark_dl_ml import ConfigError, DataError, TabularClassifier, TabularRegressor
from spark_dl_ml._tasks.tabular import batch_size, epochs_and_steps
from spark_dl_ml.preprocess import EncodeTable
from tests.dataframes import values
from tests.ml.params.changes import Change, Refused
from tests.ml.params.test_every_param import check, names
from tests.tables import table
from tests.tasks.customers import ENOUGH, QUICK, customers

COLUMNS = customers()
NEW = pd.DataFrame(customers(seed=1))
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=400)


@pytest.fixture(scope="module")
def model():
    return TabularClassifier(**ENOUGH).fit(table(**COLUMNS))


def learned(model):
    return {each["name"]: each for each in model.getPreprocess().columns}


def test_strings_nulls_and_a_threshold_are_learned(model):
    scored = model.predict(NEW)
    assert model.labels == ["no", "yes"]
    assert (scored.predictedLabel == NEW.label).mean() > 0.96
    assert scored.predictedLabel.tolist() == [model.labels[int(i)] for i in scored.prediction]
    assert scored.prediction.tolist() == np.argmax(scored.probability.tolist(), 1).tolist()
    expected = values(model.transform(table(**NEW.to_dict("list"))), "probability")
    np.testing.assert_allclose(scored.probability.tolist(), expected, atol=1e-6)


@pytest.mark.heavy
def test_a_regression_with_no_param_set_finds_a_curve_at_any_scale():
    fitted = TabularRegressor(verbose=0).fit(table(x=X * 1e9, label=1e6 + 100 * np.abs(X)))
    found = fitted.predict(pd.DataFrame({"x": [-1e9, 0.1e9, 1.5e9]})).prediction
    assert found.tolist() == pytest.approx([1e6 + 100, 1e6 + 10, 1e6 + 150], abs=8)
    assert "val_loss" in fitted.history[0]


@pytest.mark.parametrize(
    ("column", "cells", "message"),
    [
        ("spend", "much", "'spend' held numbers in fit, but 'much'"),
        ("spend", True, "'spend' was of type"),
        ("plan", 3, "'plan' was of type"),
        ("joined", "03/04/2024", "'joined' held times in fit, but '03/04/2024'"),
    ],
)
def test_a_retyped_cell_is_named(model, column, cells, message):
    with pytest.raises(DataError, match=message):
        model.predict(NEW.assign(**{column: cells}))


def test_a_missing_or_retyped_column_is_named(model):
    with pytest.raises((ConfigError, DataError), match="'spend'"):
        model.transform(table(**NEW.drop(columns="spend").to_dict("list")))
    with pytest.raises((ConfigError, DataError), match="'spend'"):
        model.predict(NEW.drop(columns="spend"))
    with pytest.raises(DataError, match="'plan' was of type string in fit, but is double"):
        model.transform(table(**COLUMNS | {"plan": X}))


def test_useless_columns_are_left_out_in_one_warning():
    useless = {
        "same": [1.5] * 400,
        "nothing": [float("nan")] * 400,
        "number": np.arange(400),
        "uuid": [f"u-{i:x}" for i in range(400)],
        "ragged": [[1.0] * (i % 3) for i in range(400)],
        "nested": [{"a": 1}] * 400,
    }
    kept = {"cents": RANDOM.integers(10**9, size=400), "ticked": [1.0, None] * 200}
    with pytest.warns(UserWarning, match="left out") as caught:
        fitted = TabularClassifier(**QUICK).fit(table(**COLUMNS | useless | kept))
    (message,) = (str(each.message) for each in caught)
    assert [name for name in useless if repr(name) not in message] == []
    assert fitted.getFeaturesCols() == ["plan", "spend", "joined", "cents", "ticked"]
    with pytest.raises(DataError, match="no column to learn from.*'same' .constant"):
        TabularClassifier(**QUICK).fit(table(same=useless["same"], label=COLUMNS["label"]))


def test_an_untyped_csv_gives_the_model_of_the_typed_table():
    untyped = {name: [c and str(c) for c in cells] for name, cells in COLUMNS.items()}
    fitted = TabularClassifier(**QUICK).fit(table(**untyped))
    typed = TabularClassifier(**QUICK).fit(table(**COLUMNS))
    found = values(fitted.transform(table(**untyped)), "probability")
    expected = values(typed.transform(table(**COLUMNS)), "probability")
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_held_out_rows_teach_the_encoding_nothing():
    held = np.arange(400) % 4 == 0
    kind = np.where(held, "new", np.where(X > 0, "a", "b"))
    rows = table(x=np.where(held, 1e6, X), kind=kind, held=held, label=-X)
    columns = learned(TabularRegressor(**QUICK, validationIndicatorCol="held").fit(rows))
    assert sorted(columns["kind"]["values"]) == ["a", "b"]
    assert columns["x"]["center"] == [pytest.approx(np.median(X[~held]), abs=0.02)]
    assert columns["x"]["spread"] == [pytest.approx(X[~held].std(), rel=0.05)]


def test_an_unseen_category_gets_what_the_rare_ones_had():
    shop = [i % 2 if i < 300 else i for i in range(400)]
    rows = table(shop=shop, label=[float(min(each, 2)) for each in shop])
    fitted = TabularRegressor(**ENOUGH, categoricalCols=["shop"]).fit(rows)
    found = fitted.predict(pd.DataFrame({"shop": [0, 1, 399, 10**12]})).prediction
    assert found.tolist() == pytest.approx([0, 1, 2, 2], abs=0.25)
    assert found[2] == pytest.approx(found[3])


def test_a_weekday_is_learned_and_holds_in_later_years():
    days = [date(2020, 1, 1) + timedelta(i) for i in range(800)]
    rows = table(day=days[:400], label=[each.weekday() > 4 for each in days[:400]])
    found = TabularClassifier(**ENOUGH).fit(rows).predict(pd.DataFrame({"day": days[400:]}))
    assert found.predictedLabel.tolist() == [each.weekday() > 4 for each in days[400:]]


@pytest.mark.parametrize(
    ("classes", "labels"),
    [([True, False], [False, True]), ([2, 0], [0, 1, 2]), ([1.0, 0.0], [0.0, 1.0])],
)
def test_booleans_and_whole_numbers_from_0_are_their_own_indices(classes, labels):
    label = [classes[int(each > 0)] for each in X]
    fitted = TabularClassifier(**QUICK).fit(table(x=X, label=label))
    scored = fitted.predict(pd.DataFrame({"x": [-2.0, 2.0]}))
    assert list(map(repr, fitted.labels)) == list(map(repr, labels))
    assert scored.prediction.tolist() == scored.predictedLabel.tolist() == classes


def test_other_whole_numbers_are_predicted_as_themselves():
    fitted = TabularClassifier(**QUICK).fit(table(x=X, label=np.where(X > 0, 2**40, -1)))
    scored = fitted.predict(pd.DataFrame({"x": [-2.0, 2.0]}))
    assert scored.prediction.tolist() == scored.predictedLabel.tolist() == [-1, 2**40]


@pytest.mark.parametrize(
    ("others", "message"),
    [
        (["Yes", "yes ", "YES"], r"\['YES', 'Yes', 'yes', 'yes '\]"),
        (["", "NA"], r"\['', 'NA'\] may mean that it is unknown"),
        (["label"], "'label' is its name, as in a repeated header"),
    ],
)
def test_labels_that_may_be_no_classes_are_quoted(others, message):
    with pytest.raises(DataError, match=message):
        TabularClassifier(**QUICK).fit(table(x=X, label=others + COLUMNS["label"][len(others) :]))


@pytest.mark.parametrize("classes", [["mild", "none", "severe"], ["label", "other"]])
def test_none_and_a_common_namesake_of_the_column_are_classes(classes):
    rows = table(x=X, label=np.resize(classes, 400))
    assert TabularClassifier(**QUICK).fit(rows).labels == classes


@pytest.mark.parametrize(
    ("stage", "copy", "label"),
    [
        (TabularClassifier, np.where(X > 0, "yes", None), X > 0),
        (
            TabularClassifier,
            np.digitize(X, [0, 1]),
            np.array(["c", "a", "b"])[np.digitize(X, [0, 1])],
        ),
        (TabularRegressor, X + 50, X + 50),
        (TabularRegressor, X.astype(str), X),
    ],
)
def test_a_column_that_renames_the_label_is_refused_unless_it_is_chosen(stage, copy, label):
    rows = table(plan=COLUMNS["plan"], copy=copy, label=label)
    with pytest.raises(DataError, match="'copy' is the label 'label' under another name"):
        stage(**QUICK).fit(rows)
    assert list(learned(stage(**QUICK, featuresCols=["copy"]).fit(rows))) == ["copy"]


@pytest.mark.parametrize(
    ("label", "message"), [(X, "use TabularRegressor"), (["a"] * 400, "two classes or more")]
)
def test_a_label_without_classes_is_refused(label, message):
    with pytest.raises(DataError, match=message):
        TabularClassifier(**QUICK).fit(table(x=X, label=label))


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        pytest.param({}, 0.25, marks=pytest.mark.slow),
        ({"classWeight": "balanced"}, 0.5),
        pytest.param({"classWeight": {"b": 9}}, 0.75, marks=pytest.mark.slow),
        ({"weightCol": "w", "excludeCols": []}, 0.75),
    ],
)
def test_weights_move_the_probability_as_they_should(params, expected):
    label = ["a", "a", "a", "b"] * 100
    rows = table(x=np.arange(400) // 200, w=[1.0, 1.0, 1.0, 9.0] * 100, label=label)
    fitted = TabularClassifier(**ENOUGH | {"excludeCols": ["w"]} | params).fit(rows)
    (probability,) = fitted.predict(pd.DataFrame({"x": [1]})).probability
    assert probability[1] == pytest.approx(expected, abs=0.09)


@pytest.mark.heavy
def test_two_workers_learn_the_same_encoding_and_as_well(model):
    fitted = TabularClassifier(**ENOUGH, numWorkers=2).fit(table(**COLUMNS))
    assert learned(fitted) == learned(model)
    assert (fitted.predict(NEW).predictedLabel == NEW.label).mean() > 0.96


def test_a_finished_checkpoint_gives_its_model_and_refuses_other_categories(tmp_path):
    net = TabularClassifier(**QUICK, checkpointPath=tmp_path)
    first, second = (net.fit(table(**COLUMNS)) for _ in range(2))
    assert second.history == first.history  # With the same times, so it did not train again.
    assert second.predict(NEW).equals(first.predict(NEW))
    with pytest.raises(ConfigError, match="holds a checkpoint of another"):
        net.setCategoricalCols(["spend"]).fit(table(**COLUMNS))


@pytest.mark.parametrize("rows", [500, 20_000, 10**6, 10**8])
def test_the_defaults_give_enough_steps_and_no_more_rows_than_needed(rows):
    batch = batch_size(rows, workers=1)
    epochs, steps = epochs_and_steps(rows, batch)
    total = epochs * (steps or -(-rows // batch))
    assert epochs >= 10
    assert 500 <= total <= 50_000
    assert 2 * rows <= total * batch <= max(700_000, 2.01 * rows)


@pytest.mark.slow_on_keras
def test_encode_table_feeds_a_network_of_ones_own(kit, estimator):
    def build(data_summary):
        numbers, categories = data_summary["inputs"]
        assert (numbers["columns"], categories["columns"]) == (["spend"] * 2, ["plan"])
        assert min(categories["counts"][0]) > 0  # Every index is trained.
        return kit.for_a_table(numbers["shape"][0], categories["categories"][0], 2)

    rows = table(**COLUMNS | {"label": [int(each == "yes") for each in COLUMNS["label"]]})
    params = {"featuresCols": ["plan", "spend"], "learningRate": 0.05, "batchSize": 32}
    net = estimator(model=build, preprocess=EncodeTable(), epochs=10, **params)
    found = net.fit(rows).predict(NEW).prediction
    assert (found == (NEW.label == "yes")).mean() > 0.93
    assert net.getPreprocess().columns == []


def test_every_param_has_an_effect():
    def result_of(params):
        key = str(params)
        if key not in seen:
            fitted = TabularClassifier(**QUICK | {"epochs": 1} | params).fit(rows)
            seen[key] = fitted.predict(NEW.assign(odd=1)).to_json(), list(fitted.history[-1])
            seen[key] += (len(fitted.history),)
        return seen[key]

    seen, rows = {}, table(**customers(100), odd=np.arange(100) % 2, other=X[:100] > 0)
    worsening = {"labelCol": "other", "excludeCols": ["label"], "epochs": 12, "learningRate": 0.1}
    usual = {"excludeCols": ["other"]}
    changes = {
        "labelCol": [Change("other", {"featuresCols": ["plan"]}), Refused("")],
        "featuresCols": [Change(["plan"], usual), Refused(["plan", "label"])],
        "excludeCols": [Change(["other", "plan"], usual), Refused(["missing"])],
        "categoricalCols": [Change(["odd"], usual), Refused(["joined"]), Refused(["missing"])],
        "earlyStoppingPatience": [Change(0, worsening)],
        "device": [Refused("cuda")],
        "errorCol": [Change("why", usual | {"handleInvalid": "keep"})],
    }
    for name, value in {
        "modelParams": {"members": 2},
        "epochs": 2,
        "batchSize": 10,
        "learningRate": 0.1,
        "validationFraction": 0.5,
        "validationIndicatorCol": "odd",
        "weightCol": "odd",
        "classWeight": "balanced",
        "metrics": ["accuracy"],
        "seed": 1,
        "threshold": 0.99,
        "thresholds": [0.01, 0.99],
        **dict.fromkeys(["predictionCol", "probabilityCol"], "p"),
        **dict.fromkeys(["rawPredictionCol", "predictedLabelCol"], "p"),
    }.items():
        changes[name] = [Change(value, usual)]
    for name in changes:
        check(name, changes, result_of)
    # test_tabular_outputs.py has these. The others go to the TorchEstimator as they are.
    elsewhere = {"textCols", "contributionsCol", "quantilesCol", "quantileProbabilities"}
    others = set(names(TabularClassifier, TabularRegressor)) - set(changes) - elsewhere
    assert others <= set(names(lambda: TabularClassifier._trainer_class()))


def test_rows_of_weight_zero_do_not_scale_the_label():
    weight = (np.arange(400) % 10 > 0) * 1.0
    rows = table(x=X, weight=weight, label=np.where(weight, X, 999_999))
    fitted = TabularRegressor(**ENOUGH, weightCol="weight").fit(rows)
    found = fitted.predict(pd.DataFrame({"x": [-1.0, 1.0]})).prediction
    assert found.tolist() == pytest.approx([-1, 1], abs=0.2)


@pytest.mark.parametrize(
    "label",
    [
        1.7e12 + 10 * X,
        pytest.param(1_700_000_000_000 + (10 * X).astype(int), marks=pytest.mark.slow),
    ],
)
def test_a_label_with_a_huge_offset_keeps_its_precision(label):
    fitted = TabularRegressor(**ENOUGH, metrics=["rmse"]).fit(table(x=X, label=label))
    found = fitted.predict(pd.DataFrame({"x": [-1.0, 1.0]})).prediction
    assert (found - 1.7e12).tolist() == pytest.approx([-10, 10], abs=1.5)
    assert 0 < fitted.history[-1]["val_rmse"] < 3


def test_a_regression_of_strings_is_refused():
    with pytest.raises(DataError, match="holds strings. Cast it.*TabularClassifier"):
        TabularRegressor(**QUICK).fit(table(**COLUMNS))


def test_a_counter_stays_if_it_is_chosen():
    rows = table(step=np.arange(400), x=X, label=X)
    fitted = TabularRegressor(**QUICK, featuresCols=["step", "x"]).fit(rows)
    assert list(learned(fitted)) == ["step", "x"]
