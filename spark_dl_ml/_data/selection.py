"""Which columns a fit reads, and which rows it trains on, holds out or drops."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import count_by_class, leaf_values, to_arrays
from spark_dl_ml._data.cleaning import clean
from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.digest import Digest
from spark_dl_ml._data.manifest import Manifest, ValueRange, measure
from spark_dl_ml._data.preprocessing import Preprocess


@dataclass(frozen=True, kw_only=True)
class Selection:
    features: tuple[Column, ...]
    preprocess: Preprocess | None
    labels: tuple[Column, ...]
    """The labels that are columns, and take the usual conversion."""
    weight: Column | None
    indicator: Column | None
    validation_fraction: float | None
    drop_invalid: bool
    seed: int
    wants_digest: bool = False
    wants_moments: bool = False
    wants_class_counts: bool = False
    wants_profile: bool = False
    for_preprocess: tuple[Column, ...] = ()
    """The columns beside the features from which `preprocess` makes labels."""

    @property
    def targets(self) -> tuple[Column, ...]:
        return self.labels + ((self.weight,) if self.weight else ())

    @property
    def columns(self) -> tuple[Column, ...]:
        indicator = (self.indicator,) if self.indicator else ()
        return self.features + self.for_preprocess + self.targets + indicator

    @property
    def validates(self) -> bool:
        return self.indicator is not None or self.validation_fraction is not None

    @property
    def cache_key(self) -> "Selection":
        """A value that is equal for two selections that give the same rows."""
        return replace(
            self,
            seed=self.seed if self.validation_fraction else 0,
            preprocess=self.preprocess if self.drop_invalid else None,
        )

    @property
    def without_extras(self) -> "Selection":
        """The same selection without statistics, for a second pass over the rows."""
        return replace(
            self,
            wants_digest=False,
            wants_moments=False,
            wants_class_counts=False,
            wants_profile=False,
        )

    @property
    def merge(self) -> Callable[[Iterable[Manifest]], Manifest] | None:
        """What merges the tasks' manifests on an executor, where they are too large to collect."""
        return partial(Manifest.merged, self.columns) if self.wants_profile else None

    def is_wider_than(self, other: "Selection") -> bool:
        pairs = zip(self.columns, other.columns, strict=True)
        return any((mine.dtype, theirs.dtype) == ("float64", "float32") for mine, theirs in pairs)

    def split(
        self, batches: Iterable[pa.RecordBatch], place: tuple[int, ...], manifest: Manifest
    ) -> Iterator[tuple[bool, pa.Table]]:
        """Yield the valid rows in tables that are held out or not, and describe them in `manifest`.

        The same rows at the same `place` in the data split the same way, in batches of any size.
        """
        random = np.random.default_rng([self.seed, *place])
        for_sample = np.random.default_rng([*place, 0, 1])
        for batch in batches:
            cleaned = clean(batch, self.columns, drop_invalid=self.drop_invalid)
            table = cleaned.table
            if self.preprocess and self.drop_invalid and len(table):
                table = table.take(np.hstack([*self.preprocess.valid_rows(table, cleaned.shapes)]))
            manifest.dropped += len(batch) - len(table)
            if not len(table):
                continue
            manifest.note_shapes(cleaned.shapes)
            if self.wants_digest:
                manifest.digest += Digest.of(table)
            for column in self.targets:
                if not column.encoded_as:
                    manifest.note_range(column.key, ValueRange.of_column(table[column.key]))
                elif self.wants_profile:
                    manifest.profile.note_classes(table, column)
            for held_out, side in self._sides(table, random):
                if self.wants_digest and held_out:
                    manifest.digest = manifest.digest.holding_out(side)
                if self.wants_moments and not held_out:
                    # A raw table's label is scaled by these, so a row counts as its weight does.
                    weight = self.weight if self.wants_profile else None
                    columns = self.features + self.labels
                    manifest.note_moments(measure(side, columns, cleaned.shapes, weight))
                if self.wants_class_counts and not held_out:
                    (label,) = to_arrays(side, self.labels, cleaned.shapes).values()
                    manifest.class_counts += count_by_class(label)
                if self.wants_profile and not held_out:
                    manifest.profile.note(*self._to_profile(side), for_sample.random(len(side)))
                yield held_out, side

    def _to_profile(self, table: pa.Table) -> tuple[pa.Table, tuple[Column, ...]]:
        """Leave out features that are no raw table's. Even a sample of images is large."""
        if self.preprocess is None:
            return table, self.columns
        return table.select([each.key for each in self.labels]), self.labels

    def _sides(self, table: pa.Table, random: np.random.Generator) -> list[tuple[bool, pa.Table]]:
        if not self.validates:
            return [(False, table)]
        if self.indicator:
            held_out = leaf_values(table[self.indicator.key]) != 0
        else:
            held_out = random.random(len(table)) < (self.validation_fraction or 0)
        return [(side, table.filter(held_out == side)) for side in map(bool, np.unique(held_out))]
