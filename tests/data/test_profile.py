"""What staging gathers of a raw table, and how it is scaled."""

import pickle
from collections import Counter
from datetime import timezone

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.encode_table import standardize
from spark_dl_ml._data.profile import MOST_CATEGORIES, Profile
from spark_dl_ml._data.table_formats import Content, read

COLUMN = Column(name="x", key="x", kind="free", dtype="int64", encoded_as="categories")


def profile_of(values, draws):
    profile = Profile()
    profile.note(pa.table({"x": pa.array(values, pa.int64())}), [COLUMN], draws)
    return profile


def counts_in(profile):
    return dict(zip(*profile.counts["x"].to_pydict().values(), strict=True))


@given(st.lists(st.lists(st.none() | st.integers(-5, 5), min_size=1), min_size=1, max_size=4))
def test_the_parts_add_up_to_the_whole(parts):
    total, cells = Profile(), [cell for part in parts for cell in part]
    for part in parts:
        total.add(profile_of(part, np.zeros(len(part))))
    present = [cell for cell in cells if cell is not None]
    assert counts_in(total) == Counter(present)
    assert total.extents["x"].nulls == len(cells) - len(present)
    ends = [min(present, default=None), max(present, default=None)]
    assert total.extents["x"].extremes.to_pylist() == ends
    assert total.sample["x"].to_pylist() == cells


def test_millions_of_categories_take_little_room_and_keep_the_common_ones():
    total, random = Profile(), np.random.default_rng(0)
    for start in range(0, 2_000_000, 100_000):
        values = np.r_[start : start + 100_000, [-1] * 10, [-2] * 3]
        total.add(profile_of(values, random.random(len(values))))
    counts = counts_in(total)
    assert (counts[-1], counts[-2]) == (200, 60)
    assert len(counts) <= 2 * MOST_CATEGORIES
    assert len(pickle.dumps(total)) < 3 << 20
    assert np.mean(total.sample["x"]) == pytest.approx(1e6, rel=0.02)  # It favours no part.


@given(st.datetimes(timezones=st.just(timezone.utc)))
def test_the_calendar_is_pythons(time):
    parts = read([time.isoformat()], "at", "string", Content("times"))[0]
    days = [time.timetuple().tm_yday - 1, time.day - 1, time.weekday()]
    assert parts[:4].tolist() == pytest.approx([time.timestamp() / 86_400, *days])
    assert parts[4] == pytest.approx(time.hour + time.minute / 60, abs=1 / 59)


@given(st.lists(st.floats(allow_nan=False), min_size=2))
def test_standardizing_keeps_the_order_and_stays_small(values):
    scaled = standardize(np.sort(values), 3.0, 1e-3)
    assert (np.diff(scaled) >= 0).all()
    assert np.abs(scaled).max() < 100
