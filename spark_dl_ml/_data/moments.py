"""The mean, spread and range of each value in a column, gathered batch by batch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import add

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import to_arrays
from spark_dl_ml._data.columns import Column, Shapes

_DENSE_VALUES = 1 << 22


@dataclass(frozen=True)
class Moments:
    rows: int
    mean: np.ndarray
    squares: np.ndarray
    """The sum of the squared distances from `mean`."""
    least: np.ndarray
    most: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        flat = values.reshape(len(values), -1).astype(np.float64)
        return cls(len(flat), flat.mean(0), flat.var(0) * len(flat), flat.min(0), flat.max(0))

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
    table: pa.Table, columns: Iterable[Column], shapes: Shapes
) -> Iterator[tuple[str, Moments]]:
    """Measure the columns of numbers, a few rows at a time, since a sparse Vector becomes dense."""
    for column in (each for each in columns if _is_measured(each)):
        step = max(1, _DENSE_VALUES // prod(shapes[column.key]))
        slices = (table.slice(start, step) for start in range(0, len(table), step))
        parts = (Moments.of(to_arrays(rows, [column], shapes)[column.key]) for rows in slices)
        yield column.key, reduce(add, parts)


def _is_measured(column: Column) -> bool:
    return not (column.kind == "free" or column.is_text or column.encoded_as)
