"""The public base class of a `preprocess`, and the running of any value of that Param."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import to_arrays
from spark_dl_ml._data.cleaning import REMEDY, Reasons, without_invalid
from spark_dl_ml._data.columns import Arrays, Column, Scaled, Shapes, describe, expanded
from spark_dl_ml._errors import ConfigError, DataError, InvalidRow, InvalidRows, summarize

T = TypeVar("T")

Cells = Sequence[Any] | Mapping[str, Sequence[Any]]

# A check keeps no results, but while it runs an image is many times its stored size.
_CHECK_BYTES = 1 << 16

_one_at_a_time = threading.RLock()


class Preprocessor:
    """A `preprocess` that tells a fit and a transform how it may be run, and so runs faster.

    Write `__call__`, or else `unscaled` and `scaling`, and set the attributes that hold for it. A
    subclass that replaces either method must set `threadSafe`, `rowWise` and `paddedResults` again.

    >>> class Spectrum(Preprocessor):
    ...     threadSafe = rowWise = True
    ...
    ...     def __call__(self, columns):
    ...         return np.abs(np.fft.rfft(columns["signal"]))
    """

    __module__ = "spark_dl_ml.preprocess"

    threadSafe: bool = False
    """Whether several threads may call it at once. It must then draw no random numbers."""
    rowWise: bool = False
    """Whether a row always gives the same results, whatever rows are beside it.

    It may then get any number of rows at once, and what it returns may be kept for later epochs.
    """
    mayPad: bool = True
    """Whether rows may be padded to each other. If not, it gets each alone, and only to score."""
    makesLabels: bool = False
    """Whether it returns the labels of `loss="model"`, under the key "labels"."""

    def __call__(self, columns: Any) -> Any:
        """Turn one batch into an array, or a tuple or dict of arrays."""
        return expanded(_as_scaled(self, columns))

    def unscaled(self, columns: Any) -> Any:
        """Return its one result as uint8, of which `scaling` makes floats on the device."""
        raise ConfigError(f"{type(self).__name__} needs a method __call__, or unscaled.")

    def forNetwork(self, network: Any) -> "Preprocessor":
        """Return what is to run in its place for this network: itself, or a changed copy."""
        return self

    def checkNetwork(self, network: Any) -> None:
        """Raise a `ConfigError` if this network cannot compute its loss from the labels made."""
        return None

    scaling: tuple[Any, Any] = (1, 0)
    """`(factor, offset)` for `unscaled`. Each is a number, or an array that broadcasts to a row."""
    labelCols: Sequence[str] = ()
    """The columns that it gets beside the features, in `fit` alone."""
    paddedResults: Sequence[int | str] = ()
    """The results that it pads at their end to the batch's longest row. The last is their mask."""
    stepResults: Sequence[str] = ()
    """The results that it adds only in scoring, and only for `predictStep`."""


@dataclass(frozen=True)
class Preprocess:
    """Runs the Param. What it returns stands in for the features, and maybe for the labels."""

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
        """Return its results, of which some may be `Scaled`."""
        return _by_key(self._refusing_invalid(arrays))

    @property
    def encodes_table(self) -> bool:
        """Whether it is an `EncodeTable`, which a fit learns."""
        return bool(self.columns[0].encoded_as)

    @property
    def padded_keys(self) -> list[str]:
        return list(map(_key, _declared(self.load(), "paddedResults")))

    @property
    def is_thread_safe(self) -> bool:
        return all(_declared(each, "threadSafe") for each in _functions(self.load()))

    @property
    def is_row_wise(self) -> bool:
        return all(_declared(each, "rowWise") for each in _functions(self.load()))

    @property
    def may_pad(self) -> bool:
        return all(getattr(each, "mayPad", True) for each in _functions(self.load()))

    def with_labels(self, columns: Mapping[str, Column]) -> "Preprocess":
        return replace(
            self, columns=(*self.columns, *columns.values()), names=(*self.names, *columns)
        )

    def for_scoring(self, labels: Sequence[str], has_step: bool) -> "Preprocess":
        """Leave out the results that are `labels`, and without a step those that are for one."""
        keys = tuple(_names_in(self.load(), "stepResults"))
        return replace(self, dropped=(*labels, *keys * (not has_step)), step_keys=keys)

    def check(self, network: Any) -> None:
        for function in _functions(self.load()):
            if isinstance(function, Preprocessor):
                function.checkNetwork(network)

    def try_out(self, sample: Arrays) -> tuple[tuple[Column, ...], Arrays]:
        """Run it on a sample batch. Returns a column for each of its results, and their values."""
        try:
            outputs = self.by_place(sample)
        except (ConfigError, DataError):
            raise
        except Exception as error:
            given = f"a dict with the keys {list(self.names)}"
            if not callable(self.load()):
                given = "of which each function gets its own column, and no dict"
            raise ConfigError(
                f"preprocess failed on a trial batch, {given}. {summarize(error)}"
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
        return columns, _by_key(outputs)

    def without_invalid(
        self, table: pa.Table, shapes: Shapes, reasons: Reasons | None = None
    ) -> Iterator[tuple[np.ndarray, Arrays]]:
        """Yield the numbers of the rows that it accepts, in groups, and what it makes of them."""

        def results(rows: np.ndarray) -> Arrays:
            some = table if len(rows) == len(table) else table.take(rows)
            return _by_key(self._run(to_arrays(some, self.columns, shapes)))

        return without_invalid(results, np.arange(len(table)), reasons)

    def valid_rows(self, table: pa.Table, shapes: Shapes) -> Iterator[np.ndarray]:
        """Yield the numbers of the rows that it accepts, a few at a time."""
        step = max(16, min(256, len(table) * _CHECK_BYTES // max(1, table.nbytes)))
        for start in range(0, len(table), step):
            groups = [rows for rows, _ in self.without_invalid(table.slice(start, step), shapes)]
            yield start + np.concatenate([np.arange(0), *groups])

    def by_place(self, arrays: Arrays) -> dict[Any, np.ndarray]:
        """Return its results by their keys, or else by their places."""
        return {place: expanded(values) for place, values in self._refusing_invalid(arrays).items()}

    def _refusing_invalid(self, arrays: Arrays) -> dict[Any, Any]:
        try:
            return self._run(arrays)
        except InvalidRow as error:
            where = f"preprocess met an invalid value in {describe(self.columns)}. "
            where = "" if self.encodes_table else where  # That names the one column itself.
            raise DataError(f"{where}{str(error).rstrip('.')}. {REMEDY}") from error

    def _run(self, arrays: Arrays) -> dict[Any, Any]:
        given = [arrays[column.key] for column in self.columns]
        # Copies, which the function is free to overwrite.
        copies = {name: values.copy() for name, values in zip(self.names, given, strict=True)}
        function = self.load()
        with nullcontext() if self.is_thread_safe else _one_at_a_time:
            result = (_results if callable(function) else self._by_column)(function, copies)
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
                result = _results(function, {name: given[name]} | labels if labels else given[name])
            else:
                result = {0: _joined_as_input([given[each] for each in entry])}
            named.append(("_".join(entry), result))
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


def only_column(given: Cells, helper: Preprocessor) -> Sequence[Any]:
    """Return the one column that a helper works on, which it may be given bare or in a dict."""
    if not isinstance(given, Mapping):
        return given
    if len(given) != 1:
        raise ConfigError(
            f"{type(helper).__name__} takes one column, but the features are {list(given)}. Call "
            "it from a function of yours, as helper(columns[name])."
        )
    return next(iter(given.values()))


def decode_each(decode: Callable[[Any], T], files: Sequence[Any], what: str) -> Iterator[T]:
    """Yield what each file holds. If some are damaged, say at the end which rows those are."""
    problems = {}
    for row, file in enumerate(files):
        try:
            yield decode(file)
        except (ConfigError, DataError):
            raise
        except Exception as error:  # A decoder has many kinds for a damaged file.
            problems[row] = error
    if problems:
        raise InvalidRows(
            f"{what} cannot be decoded. {str(next(iter(problems.values()))).rstrip('.')}.",
            [row in problems for row in range(len(files))],
        )


def label_columns(preprocess: Any) -> list[str]:
    """Name the columns that a function, or a dict of them, asks for in a fit alone."""
    return _names_in(preprocess, "labelCols")


def _names_in(preprocess: Any, attribute: str) -> list[str]:
    return [name for each in _functions(preprocess) for name in getattr(each, attribute, ())]


def _functions(preprocess: Any) -> list[Any]:
    return list(preprocess.values()) if isinstance(preprocess, Mapping) else [preprocess]


def _declared(function: Any, name: str) -> Any:
    """Read an attribute such as `rowWise`, unless `__call__` was replaced after it was set."""
    for owner in (function, *type(function).__mro__) if isinstance(function, Preprocessor) else ():
        if name in vars(owner):
            return getattr(function, name)
        if vars(owner).keys() & {"__call__", "unscaled"}:
            break
    return getattr(Preprocessor, name)


def _results(function: Any, given: Any) -> Mapping[Any, Any]:
    if type(function).__call__ is Preprocessor.__call__:
        return {0: _as_scaled(function, given)}
    if isinstance(result := function(given), Mapping):
        return result
    return dict(enumerate(result if isinstance(result, tuple) else [result]))


def _as_scaled(function: Preprocessor, columns: Any) -> Scaled:
    values = np.ascontiguousarray(function.unscaled(columns))
    if values.dtype != np.uint8:
        raise ConfigError(f"unscaled must return an array of uint8, not of {values.dtype}.")
    try:
        factor, offset = (np.array(each, np.float32, ndmin=1) for each in function.scaling)
        for each in (factor, offset):
            np.broadcast_to(each, values.shape[1:])
    except (TypeError, ValueError):
        raise ConfigError(
            f"scaling is {function.scaling!r}, but must be (factor, offset): numbers, or arrays "
            f"that broadcast to a row's shape {list(values.shape[1:])}."
        ) from None
    return Scaled(values, factor, offset)


def _joined_as_input(columns: list[np.ndarray]) -> np.ndarray:
    """Make one input of columns without a function, as if there were no `preprocess`."""
    flat = [each.reshape(len(each), -1) for each in columns]
    joined = columns[0] if len(columns) == 1 and columns[0].ndim > 1 else np.hstack(flat)
    return joined.astype({"i": np.int64, "b": np.float32}.get(joined.dtype.kind, joined.dtype))


def _by_key(by_place: Mapping[Any, Any]) -> Arrays:
    return {_key(place): values for place, values in by_place.items()}


def _key(place: int | str) -> str:
    return f"preprocess()[{place}]"


def _as_array(value: Any, place: int | str, rows: int) -> Any:
    try:
        array = np.asarray(value.values if isinstance(value, Scaled) else value)
    except ValueError:
        found = "rows of unequal length"
    else:
        first = next(iter(array.flat), "")
        usable = array.dtype.kind in "biuf" or isinstance(first, str | bytes)
        if usable and array.shape[:1] == (rows,):
            return value if isinstance(value, Scaled) else array
        found = f"{type(first).__name__} values in shape {list(array.shape)}"
    raise ConfigError(
        f"For a batch of {rows} rows, {_key(place)} has {found}. Return an array of numbers with a "
        "row for each row, or a tuple or dict of such arrays. spark_dl_ml.preprocess has helpers."
    )
