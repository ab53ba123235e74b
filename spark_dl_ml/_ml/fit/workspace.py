"""The stores and staged rows of one fit, or of many that share them."""

from contextlib import ExitStack

from spark_dl_ml._cluster import executors
from spark_dl_ml._cluster.placement import Placement
from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import DataError, warn
from spark_dl_ml._ml.engine import Engine
from spark_dl_ml._ml.fit.sources import Source
from spark_dl_ml._ml.fit.transport import Rows, SharedStore, ThroughSpark, Transport
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._storage.store import temporary_store


class Workspace(ExitStack):
    """Holds staged rows. It removes them when it closes, so a later fit sees no stale ones."""

    def __init__(self) -> None:
        super().__init__()
        self._transports: dict[str | None, Transport] = {}
        self._rows: dict[tuple[object, Selection, int], Rows] = {}
        self._checked: set[object] = set()
        self._fits, self._is_alone = 0, False

    @property
    def fits_that_share_spark(self) -> int:
        """The number of its fits, or 0 if others may be at work too."""
        return self._fits if self._is_alone else 0

    def check(self, engine: Engine, placement: Placement, packages: tuple[str, ...]) -> None:
        """Check one more fit's placement."""
        self._fits, self._is_alone = self._fits + 1, executors.has_spark_to_itself(engine.spark)
        if (placement, packages) not in self._checked:
            engine.check(placement, packages)
            self._checked.add((placement, packages))

    def transport(self, engine: Engine, parent: Location | None) -> Transport:
        """Choose how rows and weights reach the ranks. `parent` is `storePath`, if that is set."""
        url = parent.url if parent else None
        if url not in self._transports:
            kind = SharedStore if parent or engine.shares_machine else ThroughSpark
            self._transports[url] = kind(engine, self.enter_context(temporary_store(parent)))
        return self._transports[url]

    def has_staged(self, source: Source, selection: Selection) -> bool:
        return any(key[:2] == (source.identity, selection.cache_key) for key in self._rows)

    def rows(self, source: Source, selection: Selection, transport: Transport) -> Rows:
        """Stage the rows, unless another fit in this workspace has staged the same."""
        key = source.identity, selection.cache_key, id(transport)
        if key not in self._rows:
            rows = self.enter_context(source.open(selection, transport))
            _check_counts(rows.manifest, selection)
            self._rows[key] = rows
        return self._rows[key]


def _check_counts(manifest: Manifest, selection: Selection) -> None:
    train, held_out = count_rows(manifest.train), count_rows(manifest.validation)
    counts = f"{train} rows for training, {held_out} held out and {manifest.dropped} invalid"
    if not train:
        raise DataError(f"There is nothing to train on: the data has {counts}.")
    if selection.validates and not held_out:
        param = "validationIndicatorCol" if selection.indicator else "validationFraction"
        raise DataError(
            f"{param} holds out no rows: there are {counts}. Hold out more, or use more rows."
        )
    if manifest.dropped:
        warn(
            f"Dropped {manifest.dropped} of {train + held_out + manifest.dropped} rows, which have "
            "null, NaN, infinite or corrupt values."
        )
