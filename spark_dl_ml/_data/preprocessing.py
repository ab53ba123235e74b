"""Runs the `preprocess` Param. What it returns stands in for the features, and maybe the labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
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
    load: Callable[[], Any]
    """Returns the Param's value: a function, or a dict of functions by column."""
    columns: tuple[Column, ...]
    """The features, and in a fit also the label columns that it asks for."""
    names: tuple[str, ...]
    """The columns as the Params spell them."""
    entries: tuple[tuple[str, ...], ...] = ()
    """The features' names, as `featuresCols` groups them."""
    dropped: tuple[str, ...] = ()
    """The results that scoring has no use for, such as labels."""
    step_keys: tuple[str, ...] = ()
    """The results that it adds only in scoring, and only for `predictStep`."""

    def __call__(self, arrays: Arrays) -> Arrays:
        return {_key(place): values for place, values in self.by_place(arrays).items()}

    @property
    def encodes_table(self) -> bool:
        """Whether it is an `EncodeTable`, whose result for a row depends on no other row."""
        return bool(self.columns[0].encoded_as)

    @property
    def padded_keys(self) -> list[str]:
        """The results that a helper of ours pads at the end to the batch's longest, mask last."""
        function = self.load()
        return list(map(_key, getattr(function, "_padded", ()) if is_helper(function) else ()))

    def with_labels(self, columns: Mapping[str, Column]) -> "Preprocess":
        return replace(
            self, columns=(*self.columns, *columns.values()), names=(*self.names, *columns)
        )

    def for_scoring(self, labels: Sequence[str], has_step: bool) -> "Preprocess":
        """Leave out the results that are `labels`, and without a step those that are for one."""
        keys = tuple(step_keys(self.load()))
        return replace(self, dropped=(*labels, *keys * (not has_step)), step_keys=keys)

    def check(self, network: Any) -> None:
        """Let a helper of ours object to the network that is to compute a loss from its labels."""
        for function in _functions(self.load()):
            if is_helper(function) and label_columns(function):
                function._check(network)

    def try_out(self, sample: Arrays) -> tuple[tuple[Column, ...], Arrays]:
        """Run it on a sample batch. Returns a column for each of its results, and their values."""
        try:
            outputs = self.by_place(sample)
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

    def by_place(self, arrays: Arrays) -> dict[Any, np.ndarray]:
        """Return its results by their keys, or else by their places."""
        given = [arrays[column.key] for column in self.columns]
        # Copies, which the function is free to overwrite.
        copies = {name: values.copy() for name, values in zip(self.names, given, strict=True)}
        try:
            function = self.load()
            is_one = callable(function)
            result = _by_place(function(copies)) if is_one else self._by_column(function, copies)
        except InvalidRows as error:
            raise DataError(
                f"preprocess met an invalid value in {describe(self.columns)}. {error} Filter "
                "such rows out, or set handleInvalid to 'skip' or 'keep'."
            ) from error
        result = {place: value for place, value in result.items() if place not in self.dropped}
        if not result:
            raise ConfigError("preprocess returned no input for the model.")
        return {place: _as_array(value, place, len(given[0])) for place, value in result.items()}

    def _by_column(self, functions: Mapping[str, Any], given: dict[str, Any]) -> dict[Any, Any]:
        """Convert each column by itself. If one function names its results, all go by name."""
        features, named = {name for entry in self.entries for name in entry}, []
        for entry in self.entries:
            if function := functions.get(name := entry[0]):
                labels = {each: given[each] for each in label_columns(function) if each in given}
                result = function({name: given[name]} | labels if labels else given[name])
            else:
                result = _as_usual([given[each] for each in entry])
            named.append(("_".join(entry), _by_place(result)))
        labels = {
            name: f(given[name]) for name, f in functions.items() if name in given.keys() - features
        }
        parts = [(name, place, value) for name, own in named for place, value in own.items()]
        if not any(isinstance(place, str) for _, place, _ in parts):
            return dict(enumerate(value for *_, value in parts)) | labels
        keywords = [p if isinstance(p, str) else f"{n}_{p}" if p else n for n, p, _ in parts]
        if len(set(keywords)) < len(keywords):
            raise ConfigError(
                f"The functions in preprocess return {keywords}, of which some have one name. "
                "Write a single function that tells them apart."
            )
        return dict(zip(keywords, (value for *_, value in parts), strict=True)) | labels


def is_helper(function: Any) -> bool:
    """Whether it is one of ours, which would take a further column for a feature."""
    return type(function).__module__ == "spark_dl_ml.preprocess"


def label_columns(preprocess: Any) -> list[str]:
    """Name the columns that a function, or a dict of them, asks for in a fit alone."""
    return _declared(preprocess, "labelCols")


def step_keys(preprocess: Any) -> list[str]:
    return _declared(preprocess, "_step_keys")


def _declared(preprocess: Any, attribute: str) -> list[str]:
    return [name for each in _functions(preprocess) for name in getattr(each, attribute, ())]


def _functions(preprocess: Any) -> list[Any]:
    return list(preprocess.values()) if isinstance(preprocess, Mapping) else [preprocess]


def _by_place(result: Any) -> Mapping[Any, Any]:
    if isinstance(result, Mapping):
        return result
    return dict(enumerate(result if isinstance(result, tuple) else [result]))


def _as_usual(columns: list[np.ndarray]) -> np.ndarray:
    """Make one input of columns without a function, as if there were no `preprocess`."""
    flat = [each.reshape(len(each), -1) for each in columns]
    joined = columns[0] if len(columns) == 1 and columns[0].ndim > 1 else np.hstack(flat)
    return joined.astype({"i": np.int64, "b": np.float32}.get(joined.dtype.kind, joined.dtype))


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
