"""How rows, weights and checkpoints pass between the driver and the ranks."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, TypeVar

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, functions

from spark_dl_ml._cluster import broadcast, context, jobs
from spark_dl_ml._cluster.launch import launch
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._cluster.results import Failure
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import ConfigError, DataError, summarize
from spark_dl_ml._frames.spark_types import select
from spark_dl_ml._ml.engine import Engine
from spark_dl_ml._network.inputs import SAMPLE_ROWS
from spark_dl_ml._storage import delivery
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._storage.staging import FOLDERS, read_staged, stage_partition
from spark_dl_ml._storage.store import FileStore, temporary_store
from spark_dl_ml._train import shard_plan
from spark_dl_ml._train.job import Job, TrainJob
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
    engine: Engine
    store: FileStore
    """The driver's folder, for as long as the fit lasts."""
    is_shared: ClassVar[bool]
    """Whether ranks reach `store` too, so that a checkpoint there outlasts a lost rank."""

    @abstractmethod
    def stage(self, dataset: DataFrame, selection: Selection) -> AbstractContextManager[Rows]:
        """Check and count the rows, and keep them ready for the ranks within this block."""

    @abstractmethod
    def launch(
        self, main: RankMain[J, T], job: J, rows: Rows, placement: Placement, receive: Receiver
    ) -> list[T]:
        """Call `main` on every rank. Afterwards the files that they wrote are in `job.store`."""


class SharedStore(Transport):
    """Uses a folder that the driver and all ranks reach."""

    is_shared = True

    @contextmanager
    def stage(self, dataset: DataFrame, selection: Selection) -> Iterator[Rows]:
        for folder in FOLDERS.values():
            self.store.make_folder(folder)
        write = partial(stage_partition, selection=selection, store=self.store)
        parts = self.engine.map_partitions(dataset, selection.columns, write, selection.merge)
        yield Rows(Manifest.merged(selection.columns, parts), partial(read_staged, self.store))

    def launch(
        self, main: RankMain[J, T], job: J, rows: Rows, placement: Placement, receive: Receiver
    ) -> list[T]:
        world, name = job.parallelism.replicas(placement.workers), f"shards-{uuid.uuid4().hex}"
        job.store.write({name: shard_plan.write(rows.manifest, world, job.shuffle_seed)})
        read = shard_plan.PlannedReader(partial(_open_plan, job.store, name), world, rows.read)
        return self.engine.launch(placement, partial(main, job, read), receive)


def _open_plan(store: FileStore, name: str) -> AbstractContextManager[pa.NativeFile]:
    store.check_reachable()
    return store.open(name)


# Of the weights' size: they, Adam's two moments, and the best epoch's weights.
_CHECKPOINT_COPIES = 4


class ThroughSpark(Transport):
    """For a cluster without `storePath`, whose machines share no folder.

    Rows travel through Spark's shuffle. Weights go out as a broadcast, and come back as the ranks'
    results.
    """

    is_shared = False

    @contextmanager
    def stage(self, dataset: DataFrame, selection: Selection) -> Iterator[Rows]:
        # Both passes must see the same partitions, which a sort, for one, draws anew each time.
        # Spark caches by query plan, so a column of its own keeps these rows from another fit's.
        mark = f"fit_{uuid.uuid4().hex}", functions.lit(uuid.uuid4().hex[:12])
        own = select(dataset, selection.columns).withColumn(*mark)
        try:
            cached = own.persist(StorageLevel.DISK_ONLY)
        except PySparkException as error:
            raise ConfigError(
                "Without storePath a fit keeps its rows in Spark's cache, which this session "
                "refuses, as serverless ones do. Set storePath to a folder that all machines "
                f"reach, such as one under /Volumes. {summarize(error)}"
            ) from None
        try:
            parts = jobs.run(cached, partial(_survey_task, selection), merge=selection.merge)
            manifest = Manifest.merged(selection.columns, parts)
            samples = [manifest.first_rows]
            yield _CachedRows(manifest, lambda _: iter(samples), cached, selection.without_extras)
        finally:
            with suppress(Exception):  # Spark may have stopped.
                cached.unpersist()

    def launch(
        self, main: RankMain[J, T], job: J, rows: Rows, placement: Placement, receive: Receiver
    ) -> list[T]:
        # The rows of `fitOnParquet` are read where they are.
        inbox = rows.shuffled(job, placement.workers) if isinstance(rows, _CachedRows) else None
        read = None
        if inbox is None:
            world = job.parallelism.replicas(placement.workers)
            plan = shard_plan.write(rows.manifest, world, job.shuffle_seed)
            read = shard_plan.PlannedReader(partial(pa.BufferReader, plan), world, rows.read)
        spark, names = self.engine.spark, {name: name for name in job.files}
        with closing(broadcast.share(spark, job.store.get(names))) as shared:
            local = partial(_from_local_disk, main, job, read, shared)
            results = launch(spark, placement, local, receive, inbox, _bytes_to_return(job))
        for _, added in results:
            job.store.write(added)
        return [result for result, _ in results]


@dataclass(frozen=True)
class _CachedRows(Rows):
    """Rows in Spark's cache. Their `read` gives only a few, for the driver's dry run."""

    cached: DataFrame
    selection: Selection

    def shuffled(self, job: Job, workers: int) -> DataFrame:
        """Return a DataFrame with a partition for each rank, which holds that rank's files."""
        numbers = self.cached.sparkSession.range(0, 64 * workers, 1, 1)
        keys = {
            r[0]: r[1] for r in numbers.selectExpr(f"pmod(hash(id), {workers})", "id").collect()
        }
        size = job.parallelism.ranks_per_replica(workers)
        by_replica = [[keys[first + i] for i in range(size)] for first in range(0, workers, size)]
        shards = delivery.ShardAssignment.of(
            self.selection, self.manifest, by_replica, job.shuffle_seed
        )
        chunks = self.cached.mapInArrow(partial(_send_task, shards), delivery.CHUNKS)
        return chunks.repartition(workers, "key")


def _survey_task(selection: Selection, task: jobs.Task) -> Manifest:
    return delivery.survey(task.batches, task.partition, selection, SAMPLE_ROWS)


def _send_task(
    shards: delivery.ShardAssignment, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    try:
        yield from shards.chunks(batches, context.task().partitionId())
    except DataError as error:
        raise Failure.of(error).for_spark() from None


def _bytes_to_return(job: Job) -> int:
    if not isinstance(job, TrainJob):
        return 0
    weights = sum(map(len, job.store.get(job.network).values()))
    returns_a_checkpoint = job.pause_after and job.checkpoints.store == job.store
    return weights * (_CHECKPOINT_COPIES if returns_a_checkpoint else 1)


def _from_local_disk(
    main: RankMain[J, T],
    job: J,
    read: ShardReader | None,
    shared: broadcast.SharedFiles,
    rank: Rank,
) -> tuple[T, Files]:
    """Fill a local store, run the rank on it, and return the files that it added."""
    with temporary_store(None) as store:
        for name in shared.parts:
            with store.create(name) as stream:
                stream.writelines(shared.read(name))
        if read is None:
            delivery.receive(rank.inbox, store)
            read = partial(delivery.read_received, store)
        given = set(store.names())
        result = main(job.moved_to(store, rank.world), read, rank)
        added = store.get({name: name for name in store.names() if name not in given})
        return result, {name: bytes(content) for name, content in added.items()}
