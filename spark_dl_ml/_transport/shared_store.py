"""The transport for `storePath` and for local mode: all passes through a folder that all reach."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from pyspark.sql import DataFrame

from spark_dl_ml._cluster import jobs
from spark_dl_ml._cluster.launch import launch
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._loader.shard import read_shard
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
        return launch(
            self.spark, placement, partial(main, job, partial(read_shard, rows.read)), receive
        )


def _stage_task(selection: Selection, store: FileStore, task: jobs.Task) -> Manifest:
    return stage_partition(task.batches, task.partition, selection, store)
