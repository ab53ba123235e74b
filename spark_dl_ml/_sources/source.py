"""Where a fit's rows come from. Each source gives a manifest, and a reader for its row groups."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession

from spark_dl_ml._core.config import TrainConfig
from spark_dl_ml._data.cleaning import CleanedRows
from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import DataError
from spark_dl_ml._loader.shard import RowReader
from spark_dl_ml._schema.lookup import Schema
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._storage.store import FileStore


@dataclass(frozen=True)
class Rows:
    manifest: Manifest
    read: RowReader
    """It is sent to the workers, unless there is `deliver`. Then it gives just a few rows."""
    deliver: Callable[[TrainConfig, int], DataFrame] | None = None
    """For so many ranks, a DataFrame with a partition for each."""


class Source(ABC):
    spark: SparkSession
    schema: Schema
    location: Location | None = None
    """Where the rows are, if we read them and Spark does not."""

    @property
    def identity(self) -> object:
        """Equal for two sources only if one can stand for the other."""
        return self

    @property
    def is_costly(self) -> bool:
        """Whether even its first rows take work that staging would then repeat."""
        return False

    @abstractmethod
    def first_rows(self, selection: Selection) -> CleanedRows | None:
        """A few of them."""

    @abstractmethod
    def open(self, selection: Selection, store: FileStore | None) -> AbstractContextManager[Rows]:
        """Check and count all rows, and keep them ready for the workers within this block.

        There is no `store` where the machines share no folder.
        """


def check_counts(manifest: Manifest, selection: Selection) -> None:
    train, held_out = count_rows(manifest.train), count_rows(manifest.validation)
    counts = f"{train} rows for training, {held_out} held out and {manifest.dropped} invalid"
    if not train:
        raise DataError(f"There is nothing to train on: the data has {counts}.")
    if selection.validates and not held_out:
        param = "validationIndicatorCol" if selection.indicator else "validationFraction"
        raise DataError(
            f"{param} holds out no rows: there are {counts}. Hold out more, or unset it."
        )
    if manifest.dropped:
        warnings.warn(
            f"Dropped {manifest.dropped} of {train + held_out + manifest.dropped} rows, which have "
            "null, NaN, infinite or corrupt values.",
            stacklevel=2,
        )
