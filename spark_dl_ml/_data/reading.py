"""Reads row groups back from the staged Parquet files."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq

from spark_dl_ml._data.manifest import RowGroup
from spark_dl_ml._data.store import Store


def read_groups(store: Store, groups: Iterable[RowGroup]) -> Iterator[pa.Table]:
    """One table for each row group, in order."""
    for path, same_file in groupby(groups, key=lambda group: group.path):
        with store.filesystem.open_input_file(path) as stream:
            file = pq.ParquetFile(stream)
            for group in same_file:
                # A rank has only the cores that Spark gave it.
                yield file.read_row_group(group.index, use_threads=False)
