"""How a cell is read: alike in fit, transform and predict, however it is spelled."""

import unicodedata
import warnings
from datetime import datetime

import numpy as np
import pandas as pd
import pytest

from spark_dl_ml import DataError, TabularClassifier, TabularRegressor
from spark_dl_ml._data.encode_table import to_json
from spark_dl_ml._data.table_formats import content_of, to_numbers, to_times
from tests.dataframes import values
from tests.tables import table
from tests.tasks.customers import QUICK

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=400)
MANY = [str(each) for each in range(40)]
CLEAN = {
    "plan": RANDOM.choice(["Plus", "Café d'Or", "none", None], 400).tolist(),
    "paid": RANDOM.choice(["true", "false"], 400).tolist(),
    "open": (RANDOM.random(400) > 0.5).tolist(),
    "sent": RANDOM.integers(2, size=400).tolist(),
    "zip": RANDOM.choice(["00123", "10115", "20095"], 400).tolist(),
    "spend": (RANDOM.integers(300_000, size=400) / 100).tolist(),
    "at": pd.date_range("2023-11-01", periods=400, freq="250min").to_pydatetime().tolist(),
}


def fit(**columns):
    return TabularRegressor(**QUICK).fit(table(**columns, label=X))


def scores(model, **columns):
    """The predictions, on which transform and predict must agree."""
    found = values(model.transform(table(**columns)), "prediction")
    np.testing.assert_allclose(model.predict(pd.DataFrame(columns)).prediction, found, atol=1e-6)
    return found


@pytest.fixture(scope="module")
def model():
    return fit(**CLEAN)


def read(cells):
    content = content_of("x", cells)
    if content.holds == "times":
        return to_times(cells, content.format).tolist()
    return to_numbers(cells, content.format, content.unit).tolist()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " 2.5 ", "-3e4", "1.250"], [1, 2.5, -3e4, 1.25]),
        (["1.250", "3.500"], [1.25, 3.5]),
        (["950", "1,200", "1,234"], [950, 1200, 1234]),
        (["9.5", "1,234"], [9.5, 1234]),
        (["3,5", "1.234", "1,234", "1\u00a0000,5"], [3.5, 1234, 1.234, 1000.5]),
        (["3,5", "2.5"], [3.5, 2.5]),
        (["$1,234", "-$5,000", "($3,000)"], [1234, -5000, -3000]),
        (["1.234,50 €", "\u22127 €", "8"], [1234.5, -7, 8]),
        (["12%", "3,5 %"], [12, 3.5]),
        (["31/12/2023", "1/2/2024"], [datetime(2023, 12, 31), datetime(2024, 2, 1)]),
        (
            ["12/31/2023 12:05 AM", "1/2/2024 1:00:30 pm"],
            [datetime(2023, 12, 31, 0, 5), datetime(2024, 1, 2, 13, 0, 30)],
        ),
        (
            ["4 March 2024", "Mar 4, 2024", "Mon, 04-Mar-2024", "2024/3/4", "2024-03-04T02+02:00"],
            [datetime(2024, 3, 4)] * 5,
        ),
        (
            ["9999-12-31", "2024-03-01 12:00:00.123456789 -0130"],
            [datetime(9999, 12, 31), datetime(2024, 3, 1, 13, 30, 0, 123456)],
        ),
    ],
)
def test_strings_are_read_where_the_column_leaves_one_reading(cells, expected):
    assert read(cells) == expected


@pytest.mark.parametrize(
    ("cells", "quoted"),
    [
        (["1,234", "5,678"], "1,234"),
        (["950", "1.200"], "1.200"),
        (["3,5", "2.5", "1,200"], "1,200"),
        (["03/04/2024", "05/06/2024"], "03/04/2024"),
        (["31/12/2023", "12/31/2023", "1/2/2024"], "1/2/2024"),
        ([*MANY, ">100"], ">100"),
        ([*(f"${each}" for each in MANY), "€5"], "€5"),
        ([*(f"{1980 + int(each)}-03-01" for each in MANY), "2023-02-30"], "2023-02-30"),
        ([f"3/4/{60 + int(each)}" for each in MANY], "3/4/60"),
    ],
)
def test_a_column_in_which_a_value_is_in_doubt_is_refused(cells, quoted):
    with pytest.raises(DataError, match=f"'x' holds .*'{quoted}'.*convert"):
        content_of("x", cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["red", "may", "1"],
        ["", None],
        ["00123", "10115"],
        ["0-5%", "5-10%", "18-24"],
        [*MANY[:12], "12+"],
        [f"555-{each}00-1234" for each in MANY],
    ],
)
def test_codes_and_bands_are_categories(cells):
    assert content_of("x", cells) is None


@pytest.mark.parametrize(
    ("name", "respell"),
    [
        ("plan", lambda cell: cell and cell.upper()),
        ("plan", lambda cell: f" {cell}\u00a0" if cell else ""),
        ("plan", lambda cell: unicodedata.normalize("NFD", cell or "N/A")),
        ("plan", lambda cell: cell and cell.replace("'", "\u2019").replace("P", "\uff30") + "."),
        ("paid", str.upper),
        ("paid", {"true": "Y", "false": "N"}.get),
        ("paid", {"true": "1", "false": "0"}.get),
        ("paid", {"true": 1, "false": 0}.get),
        ("paid", {"true": True, "false": False}.get),
        ("open", {True: "Yes", False: "No"}.get),
        ("open", int),
        ("sent", {1: "TRUE", 0: "FALSE"}.get),
        ("sent", float),
        ("zip", int),
        ("spend", "{:,.2f}".format),
        ("spend", lambda cell: f"{cell:.2f}".replace(".", ",")),
        ("at", "{:%d %b %Y %I:%M %p}".format),
    ],
)
def test_another_spelling_scores_the_same(model, name, respell):
    found = scores(model, **CLEAN | {name: list(map(respell, CLEAN[name]))})
    np.testing.assert_allclose(found, scores(model, **CLEAN), atol=1e-6)


def test_a_table_as_a_german_spreadsheet_saves_it_gives_the_same_model():
    marks = str.maketrans(",.", ".,")
    saved = CLEAN | {
        "spend": [f"{each:,.2f} €".translate(marks) for each in CLEAN["spend"]],
        "at": [f"{each:%d.%m.%Y %H:%M}" for each in CLEAN["at"]],
    }
    plain = CLEAN | {name: list(map(str, CLEAN[name])) for name in ("spend", "at")}
    fitted, expected = fit(**saved), scores(fit(**plain), **plain)
    np.testing.assert_allclose(scores(fitted, **saved), expected, atol=1e-6)
    np.testing.assert_allclose(scores(fitted, **CLEAN), expected, atol=1e-6)
    with pytest.raises(DataError, match=r"'at' held times \(day first\).*'12/31/2023'"):
        fitted.predict(pd.DataFrame(saved).assign(at="12/31/2023"))


def test_case_stays_distinct_only_where_both_spellings_were_common():
    grade = ["a"] * 120 + ["A"] * 120 + ["a "] * 40 + ["b"] * 112 + ["B"] * 8
    encode = fit(grade=grade).getPreprocess()
    _, found = encode({"grade": ["a", " a", "A", " A", "b", "B", "c"]})
    assert pd.factorize(found[:, 0])[0].tolist() == [0, 0, 1, 1, 2, 2, 3]
    assert (found[-1, 0], len(encode.columns[0]["values"])) == (0, 3)


def test_a_word_that_is_no_flag_is_unseen_beside_f_and_m():
    _, found = fit(sex=["F", "M"] * 200).getPreprocess()({"sex": ["N", "0", "false"]})
    assert found.tolist() == [[0]] * 3


def test_a_stray_cell_is_not_kept_or_shown_and_a_recurring_word_is_a_null():
    amount = ["ann@example.com"] * 2 + ["unknown"] * 60 + [f"{each:.2f}" for each in X[62:]]
    amount[1] = "bob7@example.com"
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        fitted = fit(amount=amount, note=["a", "b"] * 199 + amount[:2])
    assert b"example" not in to_json(fitted.getPreprocess())
    found = scores(fitted, amount=["Unknown", None, "NA", "-"], note=["a"] * 4)
    np.testing.assert_allclose(found, found[0], atol=1e-6)
    with pytest.raises(DataError, match="'amount' held numbers in fit, but 'ann@"):
        fitted.transform(table(amount=amount, note=["a"] * 400))


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("spend", "much"),
        ("spend", "1,200"),
        ("spend", "5%"),
        ("at", "3/4/2024"),
        ("open", "2"),
        ("sent", "1.200"),
    ],
)
def test_an_unreadable_cell_costs_its_row(model, name, cell):
    rows = pd.DataFrame(CLEAN).astype({name: object})
    expected, is_bad = model.predict(rows).prediction, np.arange(400) % 10 == 0
    rows.loc[is_bad, name] = cell
    with pytest.raises(DataError, match=f"'{name}' held .* in fit, but '{cell}'"):
        model.predict(rows)
    found = model.copy().setParams(handleInvalid="keep", errorCol="why").predict(rows)
    assert found.prediction.isna().tolist() == found.why.notna().tolist() == is_bad.tolist()
    assert found.prediction[~is_bad].tolist() == pytest.approx(expected[~is_bad].tolist(), abs=1e-6)


def test_the_estimator_hands_its_choice_for_invalid_rows_to_the_model():
    net = TabularClassifier(**QUICK, handleInvalid="keep", errorCol="why")
    found = net.fit(table(x=X, label=X > 0)).predict(pd.DataFrame({"x": ["2", "two"]}))
    assert found.predictedLabel.tolist() == [True, None]
    assert "'two' cannot be read" in found.why[1]


@pytest.mark.heavy
def test_a_huge_cell_has_no_effect_on_the_others():
    shop = [f"s{each % 40}" for each in range(400)]
    huge, short = (fit(shop=[*shop[:-1], cell], x=-X) for cell in ("x" * 20_000_000, "x"))
    assert len(huge.getPreprocess().columns[0]["values"]) == 40
    assert huge.getPreprocess().columns == short.getPreprocess().columns
