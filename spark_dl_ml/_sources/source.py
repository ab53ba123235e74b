"""The interface of a source: a schema, a few first rows, and all rows ready for the ranks."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from pyspark.sql import SparkSession

from spark_dl_ml._data.cleaning import CleanedRows
from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._data.selection import Selection
from spark_dl_ml._errors import DataError, warn
from spark_dl_ml._schema.lookup import Schema
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._transport.transport import Rows, Transport


class Source(ABC):
    spark: SparkSession
    schema: Schema
    location: Location | None = None
    """Where the rows are, if we read them and Spark does not."""

    @property
    def identity(self) -> object:
        """A value that is equal for two sources only if one can stand for the other."""
        return self

    @property
    def is_costly(self) -> bool:
        """Whether even its first rows take work that staging would then repeat."""
        return False

    @abstractmethod
    def first_rows(self, selection: Selection) -> CleanedRows | None:
        """Fetch a few valid rows, for a dry run before staging."""

    @abstractmethod
    def open(self, selection: Selection, transport: Transport) -> AbstractContextManager[Rows]:
        """Check and count all rows, and keep them ready for the workers within this block."""


def check_counts(manifest: Manifest, selection: Selection) -> None:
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
