"""How rows, weights and checkpoints pass between driver and ranks: usually by a shared folder."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._cluster import jobs
from spark_dl_ml._cluster.launch import launch
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._storage.staging import FOLDERS, read_staged, stage_partition
from spark_dl_ml._storage.store import FileStore
from spark_dl_ml._train import shard_plan
from spark_dl_ml._train.job import Job
from spark_dl_ml._train.shard_plan import RowReader, ShardReader
from spark_dl_ml._worker.channel import Receiver
from spark_dl_ml._worker.rank import Rank

J = TypeVar("J", bound=Job)
T = TypeVar("T")

RankMain = Callable[[J, ShardReader, Rank], T]


@dataclass(frozen=True)
class Rows:
    """A fit's checked rows: where they are, and the function that reads them from there."""

    manifest: Manifest
    read: RowReader


@dataclass(frozen=True)
class Transport(ABC):
    spark: SparkSession
    store: FileStore
    """The driver's folder, for as long as the fit lasts."""
    is_shared: ClassVar[bool]
    """Whether ranks reach `store` too, so that a checkpoint there outlasts a lost rank."""

    @abstractmethod
    def stage(self, selected: DataFrame, selection: Selection) -> AbstractContextManager[Rows]:
        """Check and count the rows, and keep them ready for the ranks within this block."""

    @abstractmethod
    def launch(
        self, main: RankMain[J, T], job: J, rows: Rows, placement: Placement, receive: Receiver
    ) -> list[T]:
        """Call `main` on every rank. Afterwards the files that they wrote are in `job.store`."""


class SharedStore(Transport):
    is_shared = True

    @contextmanager
    def stage(self, selected: DataFrame, selection: Selection) -> Iterator[Rows]:
        for folder in FOLDERS.values():
            self.store.make_folder(folder)
        parts = jobs.run(
            selected, partial(_stage_task, selection, self.store), merge=selection.merge
        )
        yield Rows(Manifest.merged(selection.columns, parts), partial(read_staged, self.store))

    def launch(
        self, main: RankMain[J, T], job: J, rows: Rows, placement: Placement, receive: Receiver
    ) -> list[T]:
        world, name = job.parallelism.replicas(placement.workers), f"shards-{uuid.uuid4().hex}"
        job.store.write({name: shard_plan.write(rows.manifest, world, job.shuffle_seed)})
        read = shard_plan.PlannedReader(partial(_open_plan, job.store, name), world, rows.read)
        return launch(self.spark, placement, partial(main, job, read), receive)


def _open_plan(store: FileStore, name: str) -> AbstractContextManager[pa.NativeFile]:
    store.check_reachable()
    return store.open(name)


def _stage_task(selection: Selection, store: FileStore, task: jobs.Task) -> Manifest:
    return stage_partition(task.batches, task.partition, selection, store)
