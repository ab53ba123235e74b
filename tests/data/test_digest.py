import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from spark_dl_ml._data.digest import Digest

SCHEMA = pa.schema(
    {"x": pa.list_(pa.float32()), "s": pa.struct({"t": pa.string()}), "y": pa.bool_()}
)
ROWS = st.fixed_dictionaries(
    {
        "x": st.lists(st.integers(-3, 3), max_size=3),
        "s": st.fixed_dictionaries({"t": st.sampled_from(["", "a", "é"])}),
        "y": st.booleans(),
    }
)


def digest(rows):
    return Digest.of(pa.Table.from_pylist(rows, SCHEMA))


@given(st.lists(ROWS, min_size=2, max_size=6), ROWS)
def test_the_content_follows_the_rows_and_not_their_order_or_batches(rows, other):
    whole = digest(rows)
    assert (digest(rows[1:]) + digest(rows[:1])).content == whole.content
    assert (digest(rows[::-1]).order == whole.order) == (rows[::-1] == rows)
    assert (digest([other, *rows[1:]]).content == whole.content) == (other == rows[0])
