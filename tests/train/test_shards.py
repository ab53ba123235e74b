"""Every row once, the same steps on every rank, and a fair mix: in memory and streamed."""

from contextlib import closing
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_dl_ml._data.collator import Collator
from spark_dl_ml._data.columns import Column, TensorSpec
from spark_dl_ml._data.manifest import Manifest, RowGroup, Totals
from spark_dl_ml._train import shard_plan
from spark_dl_ml._train.shard import Shard
from spark_dl_ml._train.shard_plan import PlannedReader

X = Column(name="x", key="x", kind="array", dtype="int64")
Y = Column(name="y", key="y", kind="scalar", dtype="int64")
FEED = Collator(
    inputs=(TensorSpec(columns=(X,), shape=(2,), dtype="int64"),),
    labels=(TensorSpec(columns=(Y,), shape=(), dtype="int64"),),
    weight=None,
    shapes={"x": (2,), "y": ()},
)


def shard(group_rows, rank=0, world=1, shuffle=True, limit=1 << 30, reads=None, device=None):
    """Row i has label i and features [i, -i]."""
    tables = [
        pa.table({"x": [[i, -i] for i in range(end - rows, end)], "y": np.arange(end - rows, end)})
        for rows, end in zip(group_rows, np.cumsum(group_rows), strict=True)
    ]
    groups = [RowGroup("", index, len(t), t.nbytes) for index, t in enumerate(tables)]

    def read(wanted):
        for group in wanted:
            ([] if reads is None else reads).append(group.index)
            table = tables[group.index]
            yield from (table.slice(start, 700) for start in range(0, len(table), 700))

    plan = shard_plan.write(Manifest((), groups), world, 0 if shuffle else None)
    place = {"rank": rank, "world": world, "accelerator": device}
    return closing(
        Shard(
            Totals.of(groups),
            PlannedReader(partial(pa.BufferReader, plan), world, read)(False, rank),
            FEED,
            shuffle=shuffle,
            seed=0,
            memory_limit=limit,
            **place,
        )
    )


def labels(opened, epoch=1, batch_size=100):
    return np.concatenate([batch.labels[0] for batch in opened.batches(epoch, batch_size)])


@given(
    group_rows=st.lists(st.integers(1, 40), min_size=1, max_size=12) | st.just([3] * 400),
    world=st.integers(1, 5),
    batch_size=st.integers(1, 70),
    shuffle=st.booleans(),
    limit=st.sampled_from([1 << 30, 4000, 300]),
)
def test_ranks_take_the_same_steps_and_each_row_once(group_rows, world, batch_size, shuffle, limit):
    total, epochs = sum(group_rows), []
    for rank in range(world):
        with shard(group_rows, rank, world, shuffle, limit) as opened:
            epochs.append(list(opened.batches(1, batch_size)))

    seen = []
    for step, batches in enumerate(zip(*epochs, strict=True)):
        rows = np.concatenate([batch.labels[0] for batch in batches])
        consecutive = range(step * batch_size, min(total, (step + 1) * batch_size))
        assert {batch.total_rows for batch in batches} == {len(rows)} == {len(consecutive)}
        assert np.ptp([batch.rows for batch in batches]) <= 1
        assert shuffle or sorted(rows) == list(consecutive)
        for batch in (batch for batch in batches if batch.rows):
            np.testing.assert_array_equal(batch.inputs[0][:, 1], -batch.labels[0])
        seen += rows.tolist()
    assert sorted(seen) == list(range(total))
    assert np.ptp([sum(batch.rows for batch in epoch) for epoch in epochs]) <= 1


@pytest.mark.parametrize("limit", [1 << 30, 30_000])
@pytest.mark.parametrize("group_rows", [[20_000], [5000] * 4, [50] * 400])
def test_each_batch_is_a_fair_sample_of_sorted_rows(group_rows, limit):
    for rank in range(2):
        with shard(group_rows, rank, 2, limit=limit) as opened:
            for batch in opened.batches(1, 1000):
                tenths = np.bincount(batch.labels[0] // 2000, minlength=10)
                assert tenths.min() >= 25, tenths


@pytest.mark.parametrize("group_rows", [[4000], [10] * 400])
def test_alternating_rows_or_files_do_not_fall_to_one_rank_each(group_rows):
    period = 1 if len(group_rows) == 1 else 10
    with shard(group_rows, 0, 2) as opened:
        assert 0.4 < (labels(opened) // period % 2).mean() < 0.6


@pytest.mark.parametrize("limit", [1 << 30, 2000])
def test_the_store_is_read_once_and_each_epoch_has_its_own_order(limit):
    reads = []
    with shard([100] * 5, limit=limit, reads=reads) as opened:
        first, second, first_again = (labels(opened, epoch) for epoch in (1, 2, 1))
    assert reads == [0, 1, 2, 3, 4]
    assert first.tolist() == first_again.tolist() != second.tolist()


def test_a_rank_reads_only_its_share_of_many_groups():
    reads = []
    with shard([5] * 400, 1, 4, reads=reads):
        assert len(reads) <= 102


def test_a_streamed_shard_holds_no_more_than_its_limit():
    limit, peak = 200_000, 0
    before = pa.total_allocated_bytes()
    with shard([1000] * 100, limit=limit) as opened:
        for _ in opened.batches(1, 100):
            peak = max(peak, pa.total_allocated_bytes() - before)
    assert 0 < peak <= limit


class Device:
    def __init__(self, free):
        self.free, self.received = free, 0

    def free_bytes(self):
        return self.free

    def put(self, array):
        self.received += array.nbytes
        return array.copy()


@pytest.mark.parametrize(
    ("free", "limit", "stays"),
    [(1 << 30, 1 << 30, True), (1000, 1 << 30, False), (1 << 30, 5000, False)],
)
@pytest.mark.parametrize("shuffle", [True, False])
def test_a_shard_that_fits_goes_to_the_device_once_and_keeps_its_order(free, limit, stays, shuffle):
    device, place = Device(free), ([300, 201], 1, 2, shuffle, limit)
    with shard(*place) as on_host, shard(*place, device=device) as on_device:
        for epoch in (1, 2, 3):
            pairs = zip(on_host.batches(epoch, 50), on_device.batches(epoch, 50), strict=True)
            for left, right in pairs:
                np.testing.assert_equal(left.arrays, right.arrays)
    assert device.received == 250 * (24 + 3 * 8 if stays else 3 * 24)


def test_a_ranks_entry_has_only_its_own_files():
    def entry(world):
        groups = [RowGroup(f"{index}", 0, 1000, 1) for index in range(100 * world)]
        plan = shard_plan.write(Manifest((), groups), world, seed=0)
        return PlannedReader(partial(pa.BufferReader, plan), world, None).entry(False, world - 1)

    assert [len(entry(world)[0]) for world in (2, 50)] == [100, 100]
