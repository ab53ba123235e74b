"""The `Batch` that a step is given, and the `Collator` that makes it from cleaned rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import to_arrays
from spark_dl_ml._data.columns import (
    Arrays,
    Inputs,
    Shapes,
    TensorSpec,
    assemble_inputs,
    map_inputs,
    numpy_type,
)
from spark_dl_ml._data.preprocessing import Preprocess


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
        return len(self.labels[0])

    @property
    def arrays(self) -> list[np.ndarray]:
        inputs = self.inputs.values() if isinstance(self.inputs, dict) else self.inputs
        return [*inputs, *self.labels, *([] if self.weight is None else [self.weight])]

    def ready(self) -> "Batch":
        """Return the batch with its inputs made. Call this just before the network gets it."""
        return self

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

    @property
    def arrays(self) -> list[np.ndarray]:
        return self.ready().arrays

    def ready(self) -> Batch:
        return replace(self.collator.convert(self.table), total_rows=self.total_rows)

    def map(self, change: Callable[[Any], Any], total_rows: int | None = None) -> Batch:
        return self.ready().map(change, total_rows)

    def slice(self, start: int, stop: int, total_rows: int) -> Batch:
        return self.collator.defer(self.table.slice(start, stop - start), total_rows)


@dataclass(frozen=True, kw_only=True)
class Collator:
    """Turns cleaned rows into the arrays that the network and its loss take."""

    inputs: tuple[TensorSpec, ...]
    labels: tuple[TensorSpec, ...]
    weight: TensorSpec | None
    shapes: Shapes
    preprocess: Preprocess | None = None

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return self.inputs + self.labels + ((self.weight,) if self.weight else ())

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
        if not table.num_rows:
            return replace(self.convert(table), total_rows=total_rows)
        targets = self.specs[len(self.inputs) :]
        arrays = to_arrays(table, (c for spec in targets for c in spec.columns), self.shapes)
        return _Deferred([], *self._targets(arrays), total_rows, self, table)

    def convert(self, table: pa.Table) -> Batch:
        columns = [c for spec in self.specs for c in spec.columns if c.kind != "made"]
        if not table.num_rows:
            return self.assemble(
                {c.key: np.empty((0, *self.shapes[c.key]), numpy_type(c.dtype)) for c in columns}
            )
        columns += self.preprocess.columns if self.preprocess else ()
        return self.assemble(to_arrays(table, columns, self.shapes))

    def assemble(self, arrays: Arrays) -> Batch:
        labels, weight = self._targets(arrays)
        if not (rows := len(labels[0])):
            return Batch([], labels, weight, rows)
        features = self.preprocess(arrays) if self.preprocess else arrays
        return Batch(assemble_inputs(self.inputs, features), labels, weight, rows)

    def _targets(self, arrays: Arrays) -> tuple[list[np.ndarray], np.ndarray | None]:
        labels = [spec.assemble(arrays) for spec in self.labels]
        return labels, self.weight.assemble(arrays) if self.weight else None
