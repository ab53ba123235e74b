"""One bad row costs one row, and `errorCol` says why."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_dl_ml import DataError, InvalidRow
from spark_dl_ml._data.cleaning import without_invalid
from spark_dl_ml._errors import InvalidRows
from spark_dl_ml.preprocess import DecodeImages
from tests import pictures
from tests.dataframes import blobs, frame, values
from tests.tables import table

KEEP = {"handleInvalid": "keep", "errorCol": "why", "device": "cpu"}


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.booleans())
def test_the_search_finds_just_the_bad_rows_each_with_its_own_reason(bad, names_them):
    def double(rows):
        for row in (each for each in rows if bad[each]):
            mask = np.array(bad)[rows]
            raise InvalidRows(f"row {row}", mask) if names_them else InvalidRow(f"row {row}")
        return 2 * rows

    reasons, good = {}, [row for row, is_bad in enumerate(bad) if not is_bad]
    for wanted in (reasons, None):
        found = list(without_invalid(double, np.arange(len(bad)), wanted))
        assert [value for _, doubled in found for value in doubled] == [2 * row for row in good]
    assert reasons == {row: f"row {row}" for row in np.flatnonzero(bad)}


def parse(columns):
    for text in (each for each in columns["features"] if not each.isdigit()):
        raise InvalidRow(f"{text} is no number")
    return np.array([[float(each)] * 4 for each in columns["features"]], np.float32)


def without_sevens(model, x):
    if 7 in np.asarray(x):
        raise InvalidRow("It is 7.")
    return model(x)


TEXTS = ["7", "1", "x", None, "4", "y", "7", "3"]
WHY = ["It is 7.", None, "x is no number", "Column 'features' holds a null."]
WHY += [None, "y is no number", "It is 7.", None]


def scorer(kit, **params):
    return kit.Model(model=kit.mlp(4, 3), preprocess=parse, predictStep=without_sevens, **params)


def expected(kit):
    return kit.predict(kit.mlp(4, 3), parse({"features": ["1", "4", "3"]}))


def test_a_users_function_loses_only_the_rows_that_it_refuses(kit):
    found = scorer(kit, **KEEP).predict(pd.DataFrame({"features": TEXTS}))
    assert [each if isinstance(each, str) else None for each in found.why] == WHY
    assert found.prediction.isna().tolist() == list(map(bool, WHY))
    np.testing.assert_allclose(found.prediction.dropna().tolist(), expected(kit), atol=1e-5)


@pytest.mark.one_framework
@pytest.mark.any_spark
def test_on_spark_they_are_kept_with_their_reason_or_skipped(spark, kit):
    rows, model = frame(spark, [5, 1, 2], features=TEXTS), scorer(kit, **KEEP)
    kept = model.transform(rows).collect()
    assert [(row.why, row.prediction is None) for row in kept] == [(w, bool(w)) for w in WHY]
    skipped = model.setParams(handleInvalid="skip", errorCol=None).transform(rows)
    np.testing.assert_allclose(values(skipped, "prediction"), expected(kit), atol=1e-5)


@pytest.mark.one_framework
def test_by_default_they_stop_it_and_other_errors_always_do(kit):
    for text, message in {"x": "x is no number. Filter", "7": "It is 7. Filter"}.items():
        with pytest.raises(DataError, match=message):
            scorer(kit).predict(pd.DataFrame({"features": ["1", text]}))
    model = kit.Model(model=kit.mlp(4, 3), preprocess=lambda c: parse(c) + 1 / len(c["x"]), **KEEP)
    with pytest.raises(KeyError):
        model.predict(pd.DataFrame({"features": ["1"]}))


@pytest.mark.one_framework
def test_a_fit_leaves_them_out(estimator):
    rows = table(features=["x", "1", "2", "y", "3"], label=[0, 1, 2, 0, 1])
    assert estimator(preprocess=parse, handleInvalid="skip").fit(rows).history[0]["rows"] == 3


@pytest.mark.one_framework
def test_a_row_of_another_length_is_one_bad_row(kit, estimator, rows):
    model, (x, _) = estimator(**KEEP).fit(rows), blobs(2)
    found = model.predict(pd.DataFrame({"features": [[1.0], x[0], [], [1.0] * 5, x[1]]}))
    assert found.why.dropna().to_dict() == dict.fromkeys(
        [0, 2, 3], "Column 'features' does not have the model's 4 values."
    )
    logits = found.rawPrediction.dropna().tolist()
    np.testing.assert_allclose(logits, kit.predict(model.getModel(), x), atol=1e-5)


@pytest.mark.one_framework
def test_each_broken_image_has_its_own_reason(kit):
    good = pictures.plain((9, 9, 9), (40, 40))
    decode = {"preprocess": DecodeImages(2, channels=1), "inputShapes": [[4]]}
    model = kit.Model(model=kit.mlp(4, 3), **decode | KEEP)
    why = model.predict(pd.DataFrame({"features": [b"text", good, good[:50]]})).why
    assert ("none of PNG" in why[0], pd.isna(why[1]), "truncated" in why[2]) == (True,) * 3
