"""Cleaned rows in the form that Petastorm's batch reader takes, and back through that reader.

It reads by way of pandas, so it takes no nulls and only lists of one length, and it would cut NULs
from the end of a string.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from math import prod

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import list_array, to_arrays, with_leaves
from spark_dl_ml._data.columns import Column, Shapes
from spark_dl_ml._data.manifest import RowGroup
from spark_dl_ml._errors import ConfigError

HELD_OUT = "is_held_out"

_LAST_PYARROW = 14
_BATCH_VALUES = 1 << 22


def check_installed(framework: str) -> None:
    if int(pa.__version__.split(".")[0]) > _LAST_PYARROW:
        problem = (
            f"Petastorm reads only with pyarrow {_LAST_PYARROW} or older, which means Spark 3.5, "
            f"but this is pyarrow {pa.__version__}."
        )
    elif find_spec("petastorm") is None:
        problem = "Petastorm is not installed."
    else:
        return
    raise ConfigError(
        f"dataBackend is 'petastorm'. {problem} Use 'arrow', or make an environment for it with: "
        f'pip install ".[petastorm,{framework}]"'
    )


def stored_schema(columns: Sequence[Column]) -> pa.Schema:
    def leaf(data_type: pa.DataType) -> pa.DataType:
        if pa.types.is_temporal(data_type):
            return pa.int32() if pa.types.is_date(data_type) else pa.int64()
        return pa.binary() if pa.types.is_string(data_type) else data_type

    fields = [(column.key, with_leaves(column.cleaned_type, leaf)) for column in columns]
    return pa.schema([*fields, (HELD_OUT, pa.bool_())])


def to_stored(
    table: pa.Table, held_out: bool, columns: Sequence[Column], shapes: Shapes
) -> Iterator[pa.RecordBatch]:
    """Convert rows for Petastorm, a few at a time, since a sparse Vector becomes dense."""
    schema = stored_schema(columns)
    step = max(1, _BATCH_VALUES // sum(prod(shape) for shape in shapes.values()))
    for start in range(0, len(table), step):
        rows = table.slice(start, step)
        dense = to_arrays(rows, (c for c in columns if c.kind == "vector"), shapes)
        arrays = [_to_arrow(dense[c.key]) if c.key in dense else rows[c.key] for c in columns]
        arrays.append(pa.array(np.full(len(rows), held_out)))
        yield from pa.table(arrays, names=schema.names).cast(schema).to_batches()


@dataclass(frozen=True)
class PetastormReader:
    folder: str
    """The folder's URL."""
    groups_in_file: dict[str, int]
    columns: tuple[Column, ...]

    def __call__(self, groups: Iterable[RowGroup]) -> Iterator[pa.Table]:
        stored = stored_schema(self.columns)
        for group in groups:
            arrays = self._read(group)
            table = pa.table(
                {
                    c.key: _to_arrow(arrays[c.key])
                    .cast(stored.field(c.key).type)
                    .cast(c.cleaned_type)
                    for c in self.columns
                }
            )
            yield table.filter(arrays[HELD_OUT] == group.held_out)

    def _read(self, group: RowGroup) -> dict[str, np.ndarray]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Petastorm uses much that pyarrow has deprecated.
            from petastorm import make_batch_reader

            # With as many shards as the file has row groups, a shard is one row group.
            with make_batch_reader(
                f"{self.folder}{group.path}",
                cur_shard=group.index,
                shard_count=self.groups_in_file[group.path],
                shuffle_row_groups=False,
                reader_pool_type="dummy",
            ) as reader:
                (batch,) = reader
        return batch._asdict()


def _to_arrow(values: np.ndarray) -> pa.Array:
    flat = pa.array(values.ravel())
    return flat if values.ndim == 1 else list_array(flat, np.full(len(values), values.shape[1]))
