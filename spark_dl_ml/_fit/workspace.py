"""The stores and staged rows of one fit, or of many that share them."""

from contextlib import ExitStack

from pyspark.sql import SparkSession

from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._sources.source import Rows, Source, check_counts
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._storage.store import FileStore, temporary_store


class Workspace(ExitStack):
    """All in it is removed when it closes, and so is never stale for a later fit."""

    def __init__(self) -> None:
        super().__init__()
        self._stores: dict[str | None, FileStore] = {}
        self._rows: dict[object, Rows] = {}
        self._checked: set[object] = set()

    def check(self, spark: SparkSession, placement: Placement, packages: tuple[str, ...]) -> None:
        if (placement, packages) not in self._checked:
            placement.check(spark, packages)
            self._checked.add((placement, packages))

    def store(self, parent: Location | None) -> FileStore:
        url = parent.url if parent else None
        if url not in self._stores:
            self._stores[url] = self.enter_context(temporary_store(parent))
        return self._stores[url]

    def rows(self, source: Source, selection: Selection, store: FileStore | None) -> Rows:
        key = source.identity, selection.cache_key, store and store.location.url
        if key not in self._rows:
            rows = self.enter_context(source.open(selection, store))
            check_counts(rows.manifest, selection)
            self._rows[key] = rows
        return self._rows[key]
