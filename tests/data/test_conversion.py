"""Arrow rows to arrays, against a conversion that goes row by row in Python."""

import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_dl_ml import DataError
from spark_dl_ml._data.arrays import to_arrays
from spark_dl_ml._data.cleaning import clean
from spark_dl_ml._data.columns import Column, TensorSpec

FLOATS = st.floats(-1e6, 1e6) | st.sampled_from([math.nan, math.inf, 1e300])
LEAVES = {
    "float32": (pa.float64(), FLOATS),
    "float64": (pa.float64(), FLOATS),
    "int64": (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    "int8": (pa.int8(), st.integers(-128, 127)),
    "bool": (pa.bool_(), st.booleans()),
}


def rarely_null(cells):
    return st.tuples(st.integers(0, 19), cells).map(lambda pair: pair[1] if pair[0] < 19 else None)


def is_valid(cell, dtype):
    if isinstance(cell, list):
        return all(is_valid(each, dtype) for each in cell)
    limit = 3e38 if dtype == "float32" else math.inf
    return cell is not None and abs(cell) < limit


def convert(batch, column, cut):
    """Cleaned in two slices and joined again, so that offsets and chunks come into it."""
    parts = [clean(part, [column], drop_invalid=True) for part in (batch[:cut], batch[cut:])]
    valid = np.concatenate([part.valid for part in parts]).tolist()
    filled = [part for part in parts if part.table.num_rows]
    if not filled:
        return valid, None
    table = pa.concat_tables([part.table for part in filled])
    return valid, to_arrays(table, [column], filled[0].shapes)["x"]


@pytest.mark.any_spark
@given(st.data(), st.sampled_from(list(LEAVES)), st.lists(st.integers(1, 3), max_size=3))
def test_scalars_and_nested_arrays_match_a_naive_conversion(data, dtype, shape):
    arrow_type, cells = LEAVES[dtype]
    for size in reversed(shape):
        arrow_type = pa.list_(arrow_type)
        cells = st.lists(rarely_null(cells), min_size=size, max_size=size)
    rows = data.draw(st.lists(rarely_null(cells), max_size=12))
    skip, cut = data.draw(st.integers(0, len(rows))), data.draw(st.integers(0, len(rows)))
    batch = pa.RecordBatch.from_arrays([pa.array(rows, arrow_type)], names=["x"])[skip:]
    column = Column(name="x", key="x", kind="array" if shape else "scalar", dtype=dtype)

    valid, actual = convert(batch, column, min(cut, len(batch)))

    assert valid == [is_valid(row, dtype) for row in rows[skip:]]
    if any(valid):
        expected = np.array([row for row in rows[skip:] if is_valid(row, dtype)], dtype=dtype)
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(actual, expected)


@given(st.data(), st.integers(1, 6))
def test_dense_and_sparse_vectors_match_a_naive_conversion(data, width):
    dense = st.lists(FLOATS, min_size=width, max_size=width)
    sparse = st.dictionaries(st.integers(0, width - 1), FLOATS).map(
        lambda d: dict(sorted(d.items()))
    )
    rows = data.draw(st.lists(rarely_null(dense | sparse), max_size=10))
    stored = [list(row.values()) if isinstance(row, dict) else row for row in rows]
    batch = pa.RecordBatch.from_pydict(
        {
            "x": pa.array(stored, pa.list_(pa.float64())),
            "x_indices": pa.array(
                [list(row) if isinstance(row, dict) else [] for row in rows], pa.list_(pa.int32())
            ),
            "x_size": pa.array([width if isinstance(r, dict) else None for r in rows], pa.int32()),
        }
    )
    column = Column(name="x", key="x", kind="vector", dtype="float32")

    valid, actual = convert(batch, column, data.draw(st.integers(0, len(rows))))

    assert valid == [is_valid(row, "float32") for row in stored]
    expected = [
        [row.get(index, 0) for index in range(width)] if isinstance(row, dict) else row
        for row, keep in zip(rows, valid, strict=True)
        if keep
    ]
    if expected:
        np.testing.assert_array_equal(actual, np.array(expected, dtype=np.float32))


def test_inner_lists_of_unequal_length_are_refused_though_their_total_is_the_same():
    batch = pa.RecordBatch.from_pydict({"x": [[[1], [2, 3]], [[1, 2], [3]]]})
    with pytest.raises(DataError, match="'grid'.*lengths 1, 2"):
        clean(batch, [Column(name="grid", key="x", kind="array", dtype="int64")], drop_invalid=True)


@pytest.mark.parametrize(("value", "dtype"), [(1.5, "int64"), (2**40, "int32"), (-1, "uint8")])
def test_a_value_is_never_changed_to_fit_an_integer_input(value, dtype):
    column = Column(name="id", key="x", kind="scalar", dtype="float64")
    with pytest.raises(DataError, match=f"'id' holds {value}.*{dtype}"):
        TensorSpec(columns=(column,), shape=(), dtype=dtype).assemble({"x": np.array([1, value])})


def as_python(cell):
    if isinstance(cell, np.ndarray | np.generic):
        return cell.tolist()
    return list(map(as_python, cell)) if isinstance(cell, list) else cell


FREE = {
    pa.string(): st.text(max_size=3),
    pa.binary(): st.binary(max_size=3),
    pa.int64(): LEAVES["int64"][1],
    pa.bool_(): st.booleans(),
    pa.timestamp("us"): st.datetimes(),
    pa.struct([("a", pa.int8()), ("b", pa.binary())]): st.fixed_dictionaries(
        {"a": st.none() | st.integers(0, 9), "b": st.binary(max_size=3)}
    ),
}


@given(st.data(), st.sampled_from(list(FREE)), st.integers(0, 3))
def test_what_preprocess_gets_matches_a_naive_conversion(data, arrow_type, depth):
    def is_whole(cell):
        return all(map(is_whole, cell)) if isinstance(cell, list) else cell is not None

    cells = FREE[arrow_type]
    for _ in range(depth):
        arrow_type, cells = pa.list_(arrow_type), st.lists(rarely_null(cells), max_size=3)
    rows = data.draw(st.lists(rarely_null(cells), max_size=8))
    skip, cut = data.draw(st.integers(0, len(rows))), data.draw(st.integers(0, len(rows)))
    batch = pa.RecordBatch.from_arrays([pa.array(rows, arrow_type)], names=["x"])[skip:]
    column = Column(
        name="x", key="x", kind="free", dtype="object", depth=depth, free_type=arrow_type
    )

    valid, actual = convert(batch, column, min(cut, len(batch)))

    assert valid == [is_whole(row) for row in rows[skip:]]
    if any(valid):
        assert as_python(actual) == [row for row in rows[skip:] if is_whole(row)]
        assert isinstance(actual, list) or not depth


def test_rows_beyond_the_limits_are_refused():
    sparse = {"x": [[1.0]], "x_indices": [[0]], "x_size": [2**31 - 1]}
    vector = Column(name="wide", key="x", kind="vector", dtype="float32")
    with pytest.raises(DataError, match="'wide' has 2,147,483,647 values.*limit is 67,108,864"):
        clean(pa.RecordBatch.from_pydict(sparse), [vector], drop_invalid=True)
    blob = Column(name="blob", key="x", kind="free", dtype="object", free_type=pa.binary())
    with pytest.raises(DataError, match="'blob' has a value of 268,435,457 bytes"):
        clean(pa.RecordBatch.from_pydict({"x": [bytes(2**28 + 1)]}), [blob], drop_invalid=True)
