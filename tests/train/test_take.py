import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from spark_dl_ml._train.shuffle_buffer import taker


@given(st.data(), st.sampled_from(["int16", "float32", "bool"]), st.integers(0, 3), st.booleans())
def test_rows_are_those_that_arrow_takes(data, dtype, width, ragged):
    cell = st.lists(st.integers(0, 9), min_size=0 if ragged else width, max_size=width)
    cells = data.draw(st.lists(cell, min_size=2, max_size=9))
    lists = pa.array(cells, pa.large_list(pa.int64())).cast(pa.large_list(pa.type_for_alias(dtype)))
    table = pa.table({"x": lists, "y": np.arange(len(cells))}).slice(1)
    rows = np.array(data.draw(st.lists(st.integers(0, len(table) - 1), min_size=1)))
    assert taker(table)(rows).equals(table.take(rows))
