"""What a step is given, and how cleaned rows become that."""

from collections.abc import Callable
from dataclasses import dataclass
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
        """At most `parts` micro-batches of nearly equal size, none of them empty."""
        parts = min(parts, self.rows)
        if parts == 1:
            return [self]
        return [
            self.slice(self.rows * part // parts, self.rows * (part + 1) // parts, self.total_rows)
            for part in range(parts)
        ]


@dataclass(frozen=True, kw_only=True)
class Feed:
    """How cleaned rows become what the network and its loss take."""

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
        return max(
            1, sum(prod(spec.shape) * numpy_type(spec.dtype).itemsize for spec in self.specs)
        )

    def convert(self, table: pa.Table) -> Batch:
        columns = [c for spec in self.specs for c in spec.columns if c.kind != "made"]
        if not table.num_rows:
            return self.assemble(
                {c.key: np.empty((0, *self.shapes[c.key]), numpy_type(c.dtype)) for c in columns}
            )
        columns += self.preprocess.columns if self.preprocess else ()
        return self.assemble(to_arrays(table, columns, self.shapes))

    def assemble(self, arrays: Arrays) -> Batch:
        labels = [spec.assemble(arrays) for spec in self.labels]
        weight = self.weight.assemble(arrays) if self.weight else None
        if not (rows := len(labels[0])):
            return Batch([], labels, weight, rows)
        features = self.preprocess(arrays) if self.preprocess else arrays
        return Batch(assemble_inputs(self.inputs, features), labels, weight, rows)
