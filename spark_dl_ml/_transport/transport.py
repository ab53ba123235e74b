"""The interface through which rows, weights and checkpoints pass between driver and ranks."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar

from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._loader.shard import RowReader
from spark_dl_ml._storage.store import FileStore
from spark_dl_ml._train.job import TrainJob, TrainResult
from spark_dl_ml._worker.channel import Receiver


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
        self, job: TrainJob, rows: Rows, placement: Placement, receive: Receiver
    ) -> TrainResult:
        """Run one attempt at training. Afterwards the files that it names are in `job.store`."""
