"""The transport for `storePath` and for local mode: all passes through a folder that all reach."""

import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame

from spark_dl_ml._cluster import jobs
from spark_dl_ml._cluster.launch import launch
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._loader import shard_plan
from spark_dl_ml._storage.staging import FOLDERS, read_staged, stage_partition
from spark_dl_ml._storage.store import FileStore
from spark_dl_ml._transport.transport import J, RankMain, Rows, T, Transport
from spark_dl_ml._worker.channel import Receiver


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
