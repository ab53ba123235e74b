"""Values that tasks of another library's job hand to the driver."""

import pytest

from spark_dl_ml._cluster import context


@pytest.mark.any_spark
def test_each_partitions_note_reaches_the_driver(spark):
    def write(batches):
        note(context.task().partitionId(), sum(map(len, batches)))
        yield from ()

    with context.notes_by_partition(spark) as (notes, note):
        spark.range(0, 6, 1, 3).mapInArrow(write, "id long").collect()
    assert notes == {0: 2, 1: 2, 2: 2}
