"""Runs a user's own training function as one rank, and gives it its batches."""

import json
import os
import socket
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from math import prod
from typing import Any, NoReturn

import cloudpickle
import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import to_arrays
from spark_dl_ml._data.collator import Batch, Collator
from spark_dl_ml._data.columns import Column, Shapes
from spark_dl_ml._data.preprocessing import Preprocess
from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._network.pickling import Unpickler
from spark_dl_ml._train.job import Job
from spark_dl_ml._train.shard import Shard
from spark_dl_ml._train.shard_plan import ShardReader
from spark_dl_ml._worker.processes import run_in_a_fresh_process
from spark_dl_ml._worker.rank import LOOPBACK, Rank

_MOST_UNSENT_LINES = 1000

_servers: list[Any] = []


@dataclass(frozen=True, kw_only=True)
class DataJob(Job):
    """How to make batches of the rows in `run`'s `data`."""

    columns: tuple[Column, ...]
    shapes: Shapes
    batch_size: int
    seed: int
    preprocess: Preprocess | None


@dataclass(frozen=True, kw_only=True)
class Program:
    call: bytes = field(repr=False)
    """The pickled function, with its arguments. It is opened only once the environment is set."""
    framework: str


def run_rank(
    program: Program, job: DataJob | None, read: ShardReader | None, rank: Rank
) -> tuple[bytes, list[str]]:
    """Run the function. Returns its pickled result, and the output that missed the driver."""
    unsent = deque[str](maxlen=_MOST_UNSENT_LINES)

    def show(line: str) -> None:
        line = f"[rank {rank.index}] {line}"
        if not rank.send({"output": line}):
            unsent.append(line)

    return run_in_a_fresh_process(partial(_call, program, job, read), rank, show), list(unsent)


def _call(program: Program, job: DataJob | None, read: ShardReader | None, rank: Rank) -> bytes:
    if rank.listener is None:  # The same function is to work on one worker.
        listener = socket.create_server((LOOPBACK, 0))
        rank = replace(rank, listener=listener, addresses=(listener.getsockname(),))
    os.environ.update(rank.network_settings())
    if rank.threads != rank.resources.cores or "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(rank.threads)
    {"torch": _as_torchrun, "tensorflow": _with_tf_config}[program.framework](rank)
    function, args, kwargs = Unpickler.loads(program.call)
    batches = [Batches(job, read, rank, program.framework)] if job and read else []
    result = function(*batches, *args, **kwargs)
    try:
        return cloudpickle.dumps(result)
    except Exception as error:
        raise ConfigError(
            f"What fn returned cannot be sent to the driver. {summarize(error)}"
        ) from None


def _as_torchrun(rank: Rank) -> None:
    """Set torchrun's environment, in which each rank is a node with one process and one GPU."""
    from spark_dl_ml._worker.torch_store import open_store

    host, port = rank.addresses[0]
    settings = {
        **dict.fromkeys(("RANK", "GROUP_RANK", "NODE_RANK", "ROLE_RANK"), rank.index),
        **dict.fromkeys(("WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"), rank.world),
        **dict.fromkeys(
            ("LOCAL_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), 0
        ),
        "LOCAL_WORLD_SIZE": 1,
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": f"spark-dl-ml-{port}",
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    os.environ.update({name: str(value) for name, value in settings.items()})
    # As torchrun's agent does, this serves the store for as long as the process lives.
    _servers.append(open_store(rank))


def _with_tf_config(rank: Rank) -> None:
    assert rank.listener is not None
    rank.listener.close()
    cluster = {"worker": [f"{host}:{port}" for host, port in rank.addresses]}
    task = {"type": "worker", "index": rank.index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})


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
