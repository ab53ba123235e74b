"""Runs the `preprocess` Param. What it returns stands in for the feature columns."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import to_arrays
from spark_dl_ml._data.columns import Arrays, Column, Shapes, describe
from spark_dl_ml._errors import ConfigError, DataError, InvalidRows, summarize

# A check keeps no results, but while it runs an image is many times its stored size.
_CHECK_BYTES = 1 << 16


@dataclass(frozen=True)
class Preprocess:
    function: Callable[[dict[str, Any]], Any]
    columns: tuple[Column, ...]
    names: tuple[str, ...]
    """The columns as the Params spell them."""

    def __call__(self, arrays: Arrays) -> Arrays:
        return {_key(place): values for place, values in self._outputs(arrays).items()}

    def try_out(self, sample: Arrays) -> tuple[tuple[Column, ...], Arrays]:
        """Run it on a sample batch. Returns a column for each of its results, and their values."""
        try:
            outputs = self._outputs(sample)
        except (ConfigError, DataError):
            raise
        except Exception as error:
            raise ConfigError(
                f"preprocess failed on a trial batch, a dict with the keys {list(self.names)}. "
                + summarize(error)
            ) from error
        columns = tuple(
            Column(
                name=_key(place),
                key=_key(place),
                kind="made",
                dtype="string" if values.dtype.kind in "OSU" else values.dtype.name,
                keyword=place if isinstance(place, str) else None,
            )
            for place, values in outputs.items()
        )
        return columns, {_key(place): values for place, values in outputs.items()}

    def without_invalid(self, table: pa.Table, shapes: Shapes) -> tuple[np.ndarray, Arrays]:
        """Return the numbers of the rows that it accepts, and what it makes of those."""
        kept = np.arange(len(table))
        while kept.size:
            try:
                return kept, self(to_arrays(table.take(kept), self.columns, shapes))
            except DataError as error:
                cause = error.__cause__
                if not isinstance(cause, InvalidRows) or len(cause.invalid) != len(kept):
                    raise
                kept = kept[~np.array(cause.invalid)]
        return kept, {}

    def valid_rows(self, table: pa.Table, shapes: Shapes) -> Iterator[np.ndarray]:
        """Yield the numbers of the rows that it accepts, a few at a time."""
        step = max(16, min(256, len(table) * _CHECK_BYTES // max(1, table.nbytes)))
        for start in range(0, len(table), step):
            yield start + self.without_invalid(table.slice(start, step), shapes)[0]

    def _outputs(self, arrays: Arrays) -> dict[int | str, np.ndarray]:
        given = [arrays[column.key] for column in self.columns]
        # Copies, which the function is free to overwrite.
        copies = {name: values.copy() for name, values in zip(self.names, given, strict=True)}
        try:
            result = self.function(copies)
        except InvalidRows as error:
            raise DataError(
                f"preprocess met an invalid value in {describe(self.columns)}. {error} Filter "
                "such rows out, or set handleInvalid to 'skip' or 'keep'."
            ) from error
        if not isinstance(result, Mapping):
            result = dict(enumerate(result if isinstance(result, tuple) else [result]))
        if not result:
            raise ConfigError("preprocess returned no input for the model.")
        return {place: _as_array(value, place, len(given[0])) for place, value in result.items()}


def _key(place: int | str) -> str:
    return f"preprocess()[{place}]"


def _as_array(value: Any, place: int | str, rows: int) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        found = "rows of unequal length"
    else:
        first = next(iter(array.flat), "")
        usable = array.dtype.kind in "biuf" or isinstance(first, str | bytes)
        if usable and array.shape[:1] == (rows,):
            return array
        found = f"{type(first).__name__} values in shape {list(array.shape)}"
    raise ConfigError(
        f"For a batch of {rows} rows, {_key(place)} has {found}. Return an array of numbers with a "
        "row for each row, or a tuple or dict of such arrays. spark_dl_ml.preprocess has helpers."
    )
