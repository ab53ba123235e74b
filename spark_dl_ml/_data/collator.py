"""The `Batch` that a step is given: how it is made from cleaned rows, and how it is cut."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import to_arrays, weigh_by_class
from spark_dl_ml._data.columns import (
    Arrays,
    Inputs,
    Shapes,
    TensorSpec,
    assemble_inputs,
    concatenated,
    expanded,
    map_inputs,
    numpy_type,
)
from spark_dl_ml._data.preprocessing import Preprocess

# A smaller piece of a batch is not worth a thread.
_PIECE_BYTES = 1 << 22


@dataclass(frozen=True)
class Batch:
    """One rank's part of a step. It may have no rows, and may hold an accelerator's tensors."""

    inputs: Inputs
    labels: list[np.ndarray]
    weight: np.ndarray | None
    total_rows: int
    """The step's rows over all ranks."""

    @property
    def rows(self) -> int:
        return len(self.labels[0] if self.labels else next(iter(self.arrays), ()))

    @property
    def arrays(self) -> list[np.ndarray]:
        inputs = self.inputs.values() if isinstance(self.inputs, dict) else self.inputs
        return [*inputs, *self.labels, *([] if self.weight is None else [self.weight])]

    def ready(self) -> "Batch":
        """Return the batch with its inputs made. Call this just before the network gets it."""
        return self

    def with_inputs(self, change: Callable[[Inputs], Inputs]) -> "Batch":
        return replace(self, inputs=change(self.inputs))

    def map(self, change: Callable[[Any], Any], total_rows: int | None = None) -> "Batch":
        return Batch(
            map_inputs(change, self.inputs),
            [change(array) for array in self.labels],
            None if self.weight is None else change(self.weight),
            self.total_rows if total_rows is None else total_rows,
        )

    def slice(self, start: int, stop: int, total_rows: int) -> "Batch":
        return self.map(lambda array: array[start:stop], total_rows)

    def split(self, parts: int) -> list["Batch"]:
        """Cut it into at most `parts` micro-batches of nearly equal size, none of them empty."""
        parts = min(parts, self.rows)
        if parts == 1:
            return [self]
        return [
            self.slice(self.rows * part // parts, self.rows * (part + 1) // parts, self.total_rows)
            for part in range(parts)
        ]


@dataclass(frozen=True)
class _Deferred(Batch):
    """A batch whose inputs are too large to make all at once, as those of sparse rows may be."""

    collator: "Collator"
    table: pa.Table
    change: Callable[[Inputs], Inputs] = lambda inputs: inputs

    @property
    def rows(self) -> int:
        return len(self.table)

    @property
    def arrays(self) -> list[np.ndarray]:
        return self.ready().arrays

    def ready(self) -> Batch:
        batch = self.collator.convert(self.table).map(expanded).with_inputs(self.change)
        return replace(batch, total_rows=self.total_rows)

    def with_inputs(self, change: Callable[[Inputs], Inputs]) -> Batch:
        return replace(self, change=change)

    def map(self, change: Callable[[Any], Any], total_rows: int | None = None) -> Batch:
        return self.ready().map(change, total_rows)

    def slice(self, start: int, stop: int, total_rows: int) -> Batch:
        part = self.collator.defer(self.table.slice(start, stop - start), total_rows)
        return part.with_inputs(self.change)


@dataclass(frozen=True, kw_only=True)
class Collator:
    """Turns cleaned rows into the arrays that the network and its loss take."""

    inputs: tuple[TensorSpec, ...]
    labels: tuple[TensorSpec, ...]
    weight: TensorSpec | None
    shapes: Shapes
    preprocess: Preprocess | None = None
    class_weights: np.ndarray | None = None
    """By class, what multiplies a row's weight."""
    pool: Executor | None = None
    """Threads that convert the pieces of a large batch."""

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return self.inputs + self.labels + ((self.weight,) if self.weight else ())

    @property
    def is_by_row(self) -> bool:
        """Whether rows can be converted in other groups than their batches."""
        return self.preprocess is None or self.preprocess.is_row_wise

    @property
    def bytes_per_row(self) -> int:
        """A dense row's size: the larger of what `preprocess` gets and what the step does."""
        given = self.preprocess.columns if self.preprocess else ()
        return max(
            1,
            sum(prod(spec.shape) * numpy_type(spec.dtype).itemsize for spec in self.specs),
            sum(prod(self.shapes[column.key]) * column.item_bytes for column in given),
        )

    def defer(self, table: pa.Table, total_rows: int = 0) -> Batch:
        """Convert the labels now, and leave the inputs to `Batch.ready`."""
        targets = [column for spec in self.specs[len(self.inputs) :] for column in spec.columns]
        if not table.num_rows or any(column.kind == "made" for column in targets):
            return self.convert(table).map(expanded, total_rows)
        arrays = to_arrays(table, targets, self.shapes)
        return _Deferred([], *self._targets(arrays), total_rows, self, table)

    def convert(self, table: pa.Table) -> Batch:
        """Make a batch, whose arrays may still be `Scaled`."""
        rows = max(1, _PIECE_BYTES // self.bytes_per_row)
        if not (self.preprocess and self.is_by_row) or len(table) <= rows:
            return self._convert(table)
        pieces = (table.slice(start, rows) for start in range(0, len(table), rows))
        batches = list((self.pool.map if self.pool else map)(self._convert, pieces))
        by_array = zip(*(each.arrays for each in batches), strict=True)
        return batches[0].map(lambda _: concatenated(next(by_array)), len(table))

    def _convert(self, table: pa.Table) -> Batch:
        if not table.num_rows:
            labels = [np.empty((0, *spec.shape), numpy_type(spec.dtype)) for spec in self.labels]
            return Batch([], labels, np.empty(0) if self.weight else None, 0)
        columns = [c for spec in self.specs for c in spec.columns if c.kind != "made"]
        columns += self.preprocess.columns if self.preprocess else ()
        return self._assemble(to_arrays(table, columns, self.shapes))

    def assemble(self, arrays: Arrays) -> Batch:
        return self._assemble(arrays).map(expanded)

    def _assemble(self, arrays: Arrays) -> Batch:
        rows = len(next(iter(arrays.values())))
        arrays = arrays | self.preprocess(arrays) if self.preprocess else arrays
        return Batch(assemble_inputs(self.inputs, arrays), *self._targets(arrays), rows)

    def _targets(self, arrays: Arrays) -> tuple[list[np.ndarray], np.ndarray | None]:
        labels = [spec.assemble(arrays) for spec in self.labels]
        weight = self.weight.assemble(arrays) if self.weight else None
        if self.class_weights is None:
            return labels, weight
        by_class = weigh_by_class(labels[0], self.class_weights)
        return labels, by_class if weight is None else by_class * weight


def as_given_to_a_step(values: Sequence[Any], keys: Sequence[str] | None) -> Any:
    """Arrange a batch's values as a DataLoader would: by their keys, as a tuple, or alone."""
    if keys is not None:
        return dict(zip(keys, values, strict=True))
    return values[0] if len(values) == 1 else tuple(values)


def as_one_value(inputs: Inputs) -> Any:
    return inputs if isinstance(inputs, dict) else as_given_to_a_step(inputs, None)


def lengths_in(mask: np.ndarray) -> np.ndarray:
    """Return where each row's padding begins. It is at least 1, as no network takes less."""
    return np.maximum(1, ((mask != 0) * np.arange(1, mask.shape[1] + 1)).max(1))


def like_lengths(
    descending: np.ndarray, call_tokens: float, most_tokens: float = math.inf
) -> Iterator[slice]:
    """Cut rows that are sorted by length into groups, each to be padded to its first.

    A call of the network costs as much as `call_tokens`, so a group ends where the next would
    save more padding than that.
    """
    start = 0
    while start < len(descending):
        longest = descending[start]
        padding = np.cumsum(longest - descending[start:])
        rows = min(np.searchsorted(padding, call_tokens, "right"), most_tokens / longest)
        yield slice(start, start := start + max(1, int(rows)))
