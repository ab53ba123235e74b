"""A table's text, and each prediction's contributions and quantiles."""

import json
import unicodedata
import uuid

import numpy as np
import pandas as pd
import pytest
import torch
from pyspark.ml.linalg import VectorUDT

import spark_dl_ml
from spark_dl_ml import (
    ConfigError,
    DataError,
    TabularClassifier,
    TabularClassifierModel,
    TabularRegressor,
    TabularRegressorModel,
)
from spark_dl_ml._data.table_text import AsText, holds_sentences
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._predict import pyfunc
from spark_dl_ml.models import Quantiles
from tests.ml.test_saving import FIXTURES
from tests.tables import table
from tests.tasks.customers import ENOUGH, QUICK, customers

RANDOM = np.random.default_rng(5)
LEVELS = [0.1, 0.5, 0.9]
SCRIPTS = {
    "latin": (["the", "café", "called", "about", "their", "bill", "again", "today"], "cancel", " "),
    "devanagari": (["ग्राहक", "ने", "आज", "फिर", "बिल", "के", "बारे", "में", "पूछा"], "रद्द", " "),
    "han": (["客户", "今天", "再次", "询问", "账单", "问题", "电话"], "取消", ""),
}


def notes(script="latin", rows=300):
    words, telling, space = SCRIPTS[script]
    leaves = RANDOM.random(rows) < 0.5
    drawn = (RANDOM.permutation([*RANDOM.choice(words, 6), *[telling] * int(x)]) for x in leaves)
    return {"note": list(map(space.join, drawn)), "label": leaves.tolist()}


def sales(rows):
    """Three columns move the label, one widens its noise, and one does nothing."""
    frame = pd.DataFrame({"a": RANDOM.uniform(-2, 2, rows), "b": RANDOM.uniform(-2, 2, rows)})
    frame = frame.assign(idle=RANDOM.normal(size=rows), shop=RANDOM.choice([*"xyz"], rows))
    effects = {"a": 3 * frame.a, "b": frame.b**2, "shop": frame.shop.map({"x": -2, "y": 0, "z": 2})}
    frame["noise"] = RANDOM.choice(["calm", "wild"], rows)
    noise = frame.noise.map({"calm": 0.25, "wild": 1}) * RANDOM.normal(size=rows)
    return frame.assign(label=sum(effects.values()) + noise), pd.DataFrame(effects)


def rows_of(frame):
    return table(**frame.to_dict("list"))


TRAIN, (NEW, EFFECTS) = sales(3000)[0], sales(2000)
OUTPUTS = {"contributionsCol": "why", "quantilesCol": "range", "quantileProbabilities": LEVELS}
SETTINGS = {"epochs": 15, "batchSize": 128, "validationFraction": 0.3, "verbose": 0}


@pytest.fixture(scope="module")
def model():
    return TabularRegressor(**SETTINGS, **OUTPUTS).fit(rows_of(TRAIN))


@pytest.fixture(scope="module")
def reader():
    ids = [str(uuid.UUID(int=int(each) ** 2)) for each in RANDOM.integers(2**62, size=300)]
    with pytest.warns(UserWarning, match=r"'id' \(id-like\).*textCols"):
        return TabularClassifier(**ENOUGH).fit(table(**notes(), id=ids, x=RANDOM.random(300)))


def test_sentences_are_read_and_ids_are_left_out(reader):
    new = pd.DataFrame(notes()).assign(x=0.5)
    assert reader.getFeaturesCols() == ["note", "x"]
    assert (reader.predict(new).predictedLabel == new.label).mean() > 0.97
    assert "cancel" not in json.dumps(reader.getPreprocess().columns)


@pytest.mark.parametrize("script", ["han", pytest.param("devanagari", marks=pytest.mark.slow)])
def test_a_table_of_text_alone_is_read_in_any_script(script):
    fitted, new = TabularClassifier(**ENOUGH).fit(table(**notes(script))), notes(script)
    assert (fitted.predict(pd.DataFrame(new)).predictedLabel == new["label"]).mean() > 0.97


def test_a_text_gives_the_same_terms_however_it_is_typed():
    text = AsText.learn("note", ["the café will cancel", "na the café", "na will cancel"])
    typed = [" The  CAFÉ will cancel!", unicodedata.normalize("NFD", "the café, will cancel")]
    clean = text(["the café will cancel"])
    assert np.count_nonzero(clean) == 6  # Four words, and the two pairs that recur.
    np.testing.assert_array_equal(
        text([*typed, "the café will cancel" + " " * 10**7]), [*clean] * 3
    )
    assert not text([None, "", "NA", "unheard of"]).any()


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("asked about invoice {} twice", True),
        ("客户询问第{}号账单", True),
        ("user{}@example.com", False),
        ("Phone S21 128GB A{}", True),
        ("red,large,wool,no{}", True),
        ("GB29 NWBK 6016 {}", False),
        ("Ann Lee{}", False),
    ],
)
def test_sentences_are_told_from_codes(pattern, expected):
    assert holds_sentences([pattern.format(i) for i in range(100)]) == expected
    assert not holds_sentences([pattern.format(i % 5) for i in range(100)])


def test_text_cols_names_exactly_the_columns_to_read():
    columns = notes() | {"title": [f"part{i} {'ab'[i % 2]}" for i in range(300)]}
    with pytest.warns(UserWarning, match=r"'note' \(id-like\)"):
        fitted = TabularClassifier(textCols=["TITLE"], **QUICK).fit(table(**columns))
    (title,) = fitted.getPreprocess().columns
    assert sum(title["shares"]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"textCols": ["spend"]}, "'spend', of type double"),
        ({"textCols": ["plna"]}, "does not exist"),
        ({"textCols": ["plan"], "categoricalCols": ["plan"]}, "is a category"),
        ({"textCols": ["plan"], "featuresCols": ["spend"]}, "no feature"),
    ],
)
def test_text_cols_that_cannot_be_read_are_refused(params, message):
    with pytest.raises((ConfigError, DataError), match=message):
        TabularClassifier(**params).fit(table(**customers()))


def test_contributions_find_known_effects_and_add_up(model):
    scored = model.predict(NEW)
    shares = pd.DataFrame(scored.why.tolist())
    assert list(shares) == ["a", "b", "idle", "shop", "noise", "(base)"]
    np.testing.assert_allclose(shares.sum(axis=1), scored.prediction, atol=1e-9)
    errors = shares.drop(columns="(base)").sub(EFFECTS, fill_value=0)
    assert errors.abs().mean().max() < 0.3
    assert shares["(base)"].nunique() == 1
    assert model.predict(NEW[7:8]).why[7] == pytest.approx(scored.why[7], abs=1e-4)
    assert model.predict(NEW.iloc[7].to_dict()) == pytest.approx(scored.prediction[7], abs=1e-5)


def test_contributions_equal_plain_integrated_gradients(model):
    network = model.getModel().point.eval()
    weights = network.weights_in_use()
    inputs = map(torch.as_tensor, model.getPreprocess()(NEW[:1].to_dict("list") | numbers(NEW[:1])))
    typical, own = network.typical(weights), network.embed(weights, *inputs)
    path = typical.lerp(own, torch.linspace(0, 1, 2000)[:, None]).detach().requires_grad_()
    network.later_layers(weights, network.first_layer(weights, path))[0].sum().backward()
    expected = (path.grad.mean(0) * (own - typical)).view(5, -1).sum(1).tolist()
    found = model.predict(NEW[:1]).why[0]
    in_order = [found[name] for name in ("a", "b", "idle", "shop", "noise")]
    assert in_order == pytest.approx(expected, abs=0.05)


def numbers(frame):
    return {name: cells.to_numpy() for name, cells in frame.select_dtypes("number").items()}


@pytest.mark.parametrize("params", [{}, {"threshold": 0.9999}, {"thresholds": [1, 0.0001]}])
def test_a_classifiers_contributions_add_up_to_the_predicted_classs_score(reader, params):
    new = pd.DataFrame(notes()).assign(x=0.5)
    scored = reader.copy().setParams(contributionsCol="why", **params).predict(new)
    scores = [row.rawPrediction[int(row.prediction)] for row in scored.itertuples()]
    shares = pd.DataFrame(scored.why.tolist())
    np.testing.assert_allclose(shares.sum(axis=1), scores, atol=1e-9)
    assert shares.note.abs().mean() > 10 * shares.x.abs().mean()


def test_plot_contributions_draws_the_largest_and_the_rest(model):
    row = NEW.iloc[0].to_dict() | {"a": 2.0, "b": 0.0, "shop": "x"}
    shares, ax = model.predict(pd.DataFrame([row])).why[0], model.plotContributions(row, top=2)
    assert [each.get_text() for each in ax.get_yticklabels()] == ["the other 3", "shop", "a"]
    assert [bar.get_width() for bar in ax.patches][1:] == [shares["shop"], shares["a"]]
    with pytest.raises(DataError, match="one row"):
        model.plotContributions(NEW)


def test_quantiles_cover_what_they_claim_and_follow_the_noise(model):
    ranges = np.array(model.predict(NEW).range.tolist())
    assert (NEW.label.to_numpy()[:, None] <= ranges).mean(0) == pytest.approx(LEVELS, abs=0.03)
    widths = pd.Series(ranges[:, 2] - ranges[:, 0]).groupby(NEW.noise).mean()
    errors = (NEW.label - model.predict(NEW).prediction).groupby(NEW.noise)
    needed = errors.quantile(0.9) - errors.quantile(0.1)
    assert widths.tolist() == pytest.approx(needed.tolist(), rel=0.25)
    assert widths["wild"] > 2.5 * widths["calm"]
    chosen = model.copy().setQuantileProbabilities([0.9, 0.1]).predict(NEW).range
    np.testing.assert_array_equal(chosen.tolist(), ranges[:, [2, 0]])
    with pytest.raises(ConfigError, match=r"the fit learned \[0.1, 0.5, 0.9\]"):
        model.copy().setQuantileProbabilities([0.2]).predict(NEW)


def test_quantiles_leave_the_prediction_as_it_is_and_count_every_workers_rows():
    rows = rows_of(TRAIN[:500].assign(held=np.arange(500) % 5 == 0, weight=2.0))
    stage = TabularRegressor(validationIndicatorCol="held", weightCol="weight", numWorkers=2)
    plain = stage.setParams(**QUICK).fit(rows)
    ranged = stage.setQuantilesCol("range").fit(rows)
    np.testing.assert_allclose(
        ranged.predict(NEW).prediction, plain.predict(NEW).prediction, 0, 1e-4
    )
    assert ranged.getModel().quantiles.histogram.sum(1).tolist() == [200] * 9
    with pytest.raises(ConfigError, match="the fit learned none"):
        plain.setQuantilesCol("range").predict(NEW)


def test_calibration_finds_the_errors_own_quantiles():
    quantiles, errors = Quantiles(LEVELS).eval(), RANDOM.exponential(size=20_000) - 1
    quantiles.observe(torch.tensor(errors)[:, None, None].expand(-1, 1, 3), torch.ones(20_000, 1))
    assert quantiles.shifts().tolist() == pytest.approx(np.quantile(errors, LEVELS), abs=0.01)


def test_text_contributions_and_quantiles_are_served(model, reader, tmp_path):
    texts = pd.DataFrame(notes()).assign(x=0.5)
    for fitted, frame in ((model, NEW[:9]), (reader.copy().setContributionsCol("why"), texts)):
        schema = Schema.of_pandas(frame, fitted._feature_names(), fitted._fields)
        pyfunc.write(fitted._plan(schema), folder := tmp_path / fitted.uid)
        assert b"spark_dl_ml.models._" not in (folder / "predict_step.pkl").read_bytes()
        served = spark_dl_ml._load_pyfunc(folder).predict(frame)
        pd.testing.assert_frame_equal(served, fitted.predict(frame))


@pytest.mark.any_spark
def test_spark_gets_a_map_and_a_vector_from_a_loaded_model(spark, model, tmp_path):
    model.save(tmp_path / "model")
    loaded = TabularRegressorModel.load(tmp_path / "model").setHandleInvalid("keep")
    frame = NEW[:4].assign(a=["0.5", "-1", "unreadable", "2"])
    scored = loaded.transform(spark.createDataFrame(frame).repartition(4))
    assert scored.schema["why"].dataType.simpleString() == "map<string,double>"
    assert scored.schema["range"].dataType == VectorUDT()
    found = {row.a: row for row in scored.collect()}
    assert (found["unreadable"].why, found["unreadable"].range) == (None, None)
    expected = model.predict(frame[:1])
    assert found["0.5"].why == pytest.approx(expected.why[0], abs=1e-4)
    assert found["0.5"].range.toArray() == pytest.approx(expected.range[0], abs=1e-4)


@pytest.mark.heavy
def test_importances_shuffle_a_text_as_a_whole(spark, reader):
    rows = spark.createDataFrame(pd.DataFrame(notes()).assign(x=RANDOM.random(300)))
    found = reader.featureImportances(rows).set_index("feature").importance
    assert found["note"] > 0.5 > 0.05 > abs(found["x"])


@pytest.mark.usefixtures("spark")
def test_a_model_of_format_2_explains_itself():
    stored = TabularClassifierModel.load(FIXTURES / "tabular_model_v2").setContributionsCol("why")
    names = stored.getFeaturesCols()
    (row,) = stored.predict(pd.DataFrame(dict.fromkeys(names, (None,)))).itertuples()
    assert list(row.why) == [*names, "(base)"]
    assert sum(row.why.values()) == pytest.approx(max(row.rawPrediction))


@pytest.mark.slow
@pytest.mark.gpu
def test_a_gpu_reads_text_and_explains_as_the_cpu_does(spark):
    frame = TRAIN[:300].assign(note=notes()["note"])
    rows = spark.createDataFrame(frame)
    fitted = TabularRegressor(**QUICK, **OUTPUTS).setDevice("cuda").fit(rows)
    on_gpu = fitted.setDevice("cuda").transform(rows).first()
    (on_cpu,) = fitted.setDevice("cpu").predict(frame[:1]).itertuples()
    assert on_gpu.why == pytest.approx(on_cpu.why, abs=1e-2)
    assert on_gpu.range.toArray() == pytest.approx(on_cpu.range, abs=1e-2)
