"""The stores and staged rows of one fit, or of many that share them."""

from contextlib import ExitStack

from pyspark.sql import SparkSession

from spark_dl_ml._cluster import context, executors
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._frames.sources import Source, check_counts
from spark_dl_ml._frames.through_spark import ThroughSpark
from spark_dl_ml._frames.transport import Rows, SharedStore, Transport
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._storage.store import temporary_store


class Workspace(ExitStack):
    """Holds staged rows. All is removed when it closes, and so is never stale for a later fit."""

    def __init__(self) -> None:
        super().__init__()
        self._transports: dict[str | None, Transport] = {}
        self._rows: dict[object, Rows] = {}
        self._checked: set[object] = set()
        self._fits, self._is_alone = 0, False

    @property
    def fits_that_share_spark(self) -> int:
        """The number of its fits, or 0 if others may be at work too."""
        return self._fits if self._is_alone else 0

    def check(self, spark: SparkSession, placement: Placement, packages: tuple[str, ...]) -> None:
        """Check one more fit's placement."""
        self._fits, self._is_alone = self._fits + 1, executors.has_spark_to_itself(spark)
        if (placement, packages) not in self._checked:
            placement.check(spark, packages)
            self._checked.add((placement, packages))

    def transport(self, spark: SparkSession, parent: Location | None) -> Transport:
        """Choose how rows and weights reach the ranks. `parent` is `storePath`, if that is set."""
        url = parent.url if parent else None
        if url not in self._transports:
            kind = SharedStore if parent or context.shares_machine(spark) else ThroughSpark
            self._transports[url] = kind(spark, self.enter_context(temporary_store(parent)))
        return self._transports[url]

    def rows(self, source: Source, selection: Selection, transport: Transport) -> Rows:
        """Stage the rows, unless another fit in this workspace has staged the same."""
        key = source.identity, selection.cache_key, id(transport)
        if key not in self._rows:
            rows = self.enter_context(source.open(selection, transport))
            check_counts(rows.manifest, selection)
            self._rows[key] = rows
        return self._rows[key]
