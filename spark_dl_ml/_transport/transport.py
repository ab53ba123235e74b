"""The interface through which rows, weights and checkpoints pass between driver and ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._data.manifest import Manifest
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._loader.shard_plan import RowReader, ShardReader
from spark_dl_ml._storage.store import FileStore
from spark_dl_ml._train.job import Job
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
