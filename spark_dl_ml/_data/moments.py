"""The mean, spread and range of each value in a column, gathered batch by batch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import add

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import leaf_values, to_arrays
from spark_dl_ml._data.columns import Column, Shapes

_DENSE_VALUES = 1 << 22


@dataclass(frozen=True)
class Moments:
    rows: float
    """Their number, or their total weight."""
    mean: np.ndarray
    squares: np.ndarray
    """The sum of the squared distances from `mean`."""
    least: np.ndarray
    most: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray | None = None) -> "Moments":
        flat = values.reshape(len(values), -1).astype(np.float64)
        rows = len(flat) if weights is None else float(weights.sum())
        mean = np.average(flat, 0, weights)
        variance = np.average(np.square(flat - mean), 0, weights)
        return cls(rows, mean, variance * rows, flat.min(0), flat.max(0))

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.squares / self.rows)

    def __add__(self, other: "Moments") -> "Moments":
        rows, gap = self.rows + other.rows, other.mean - self.mean
        return Moments(
            rows,
            self.mean + gap * other.rows / rows,
            self.squares + other.squares + gap**2 * self.rows * other.rows / rows,
            np.minimum(self.least, other.least),
            np.maximum(self.most, other.most),
        )


def measure(
    table: pa.Table, columns: Iterable[Column], shapes: Shapes, weight: Column | None = None
) -> Iterator[tuple[str, Moments]]:
    """Measure the columns of numbers, a few rows at a time, since a sparse Vector becomes dense."""

    def of(rows: pa.Table, column: Column) -> Moments:
        weights = leaf_values(rows[weight.key]).astype(np.float64) if weight else None
        return Moments.of(to_arrays(rows, [column], shapes)[column.key], weights)

    table = table.filter(leaf_values(table[weight.key]) > 0) if weight else table
    for column in (each for each in columns if _is_measured(each) and len(table)):
        step = max(1, _DENSE_VALUES // prod(shapes[column.key]))
        slices = (table.slice(start, step) for start in range(0, len(table), step))
        yield column.key, reduce(add, (of(rows, column) for rows in slices))


def _is_measured(column: Column) -> bool:
    return not (column.kind == "free" or column.is_text or column.encoded_as)
