"""The batches that `run` gives a user's own loop."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from math import prod
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import to_arrays
from spark_dl_ml._data.columns import Column, Shapes
from spark_dl_ml._data.preprocessing import Preprocess
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._loader.collator import Batch, Collator
from spark_dl_ml._loader.shard import Shard
from spark_dl_ml._loader.shard_plan import ShardReader
from spark_dl_ml._train.job import Job
from spark_dl_ml._worker.rank import Rank


@dataclass(frozen=True, kw_only=True)
class DataJob(Job):
    columns: tuple[Column, ...]
    shapes: Shapes
    batch_size: int
    seed: int
    preprocess: Preprocess | None


@dataclass(frozen=True, kw_only=True)
class _ByColumn(Collator):
    """Leaves the rows as a dict: by column, or as `preprocess` returns them."""

    columns: tuple[Column, ...]

    @property
    def bytes_per_row(self) -> int:
        return sum(prod(self.shapes[each.key]) * each.item_bytes for each in self.columns)

    @property
    def is_by_row(self) -> bool:
        return self.preprocess is None  # Here the size of its results is unknown.

    def defer(self, table: pa.Table, total_rows: int = 0) -> Batch:
        return self.convert(table)

    def convert(self, table: pa.Table) -> Batch:
        arrays = to_arrays(table, self.columns, self.shapes)
        named = {column.name: arrays[column.key] for column in self.columns}
        return Batch(self.preprocess.by_place(arrays) if self.preprocess else named, [], None, 0)


class Batches:
    """This rank's rows. Each pass over it is an epoch, with as many batches on every rank."""

    def __init__(self, job: DataJob, read: ShardReader, rank: Rank, framework: str) -> None:
        collator = _ByColumn(
            inputs=(),
            labels=(),
            weight=None,
            shapes=job.shapes,
            preprocess=job.preprocess,
            columns=job.columns,
        )
        self._shard = Shard(
            job.totals[False],
            read(False, rank.index),
            collator,
            rank=rank.index,
            world=rank.world,
            shuffle=job.shuffle_seed is not None,
            seed=job.seed,
            memory_limit=rank.resources.default_memory_limit(),
            feeds_all=True,
            threads=rank.loader_threads,
        )
        self._batch_size, self._epoch = job.batch_size, 0
        self._tensor = import_module("torch").from_numpy if framework == "torch" else np.asarray

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass the order of this epoch, counted from 0."""
        self._epoch = epoch

    def __len__(self) -> int:
        return self._shard.count_steps(self._batch_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._epoch += 1
        for batch in self._shard.batches(self._epoch, self._batch_size):
            assert isinstance(batch.inputs, dict)
            yield {name: self._as_given(values) for name, values in batch.inputs.items()}

    def __getitem__(self, index: Any) -> NoReturn:
        raise ConfigError(
            "run's batches are a loader that is sharded already, and no data set. For Hugging "
            "Face's Trainer, set trainer.get_train_dataloader = lambda: batches."
        )

    def _as_given(self, values: Any) -> Any:
        if isinstance(values, list):
            if not all(isinstance(each, np.ndarray) for each in values):
                return values
            if len({each.shape for each in values}) > 1:
                return list(map(self._as_given, values))
        values = np.array(values)
        if values.dtype.kind not in "biuf":
            return values
        return self._tensor(
            values.astype({"f": np.float32, "i": np.int64}.get(values.dtype.kind, values.dtype))
        )
