"""An input that travels as bytes, at a quarter of its size, and becomes floats where it is used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Scaled:
    """Stands for `values * factor + offset` in float32. All three are arrays, or all tensors."""

    values: Any
    factor: Any
    offset: Any

    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> "Scaled":
        return replace(self, values=self.values[rows])


def expanded(array: Any) -> Any:
    """Do the arithmetic of a `Scaled`, on the device that has it. All else stays as it is."""
    if not isinstance(array, Scaled):
        return array
    result = array.values * array.factor
    result += array.offset
    return result


def moved(put: Callable[[np.ndarray], Any], array: Any) -> Any:
    """Copy an array or a `Scaled` to a device."""
    if not isinstance(array, Scaled):
        return put(array)
    return Scaled(put(array.values), put(array.factor), put(array.offset))


def concatenated(parts: Sequence[Any]) -> Any:
    if not isinstance(parts[0], Scaled):
        return np.concatenate(parts)
    return replace(parts[0], values=np.concatenate([each.values for each in parts]))
