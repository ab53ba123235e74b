"""`transformation_fn` as a `preprocess` that also makes the labels. No Model keeps it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from spark_dl_ml._errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Transformation:
    function: Callable[[pd.DataFrame], Any]
    inputs: Sequence[str]
    targets: Sequence[str]
    """The labels and the weight."""
    labelCols: Sequence[str]
    """Those of them that are columns."""
    edited: dict[str, tuple[Any, Any]]
    """By field, its dtype and shape."""

    def __call__(self, columns: dict[str, Any]) -> dict[int | str, np.ndarray]:
        cells = {name: list(each) if np.ndim(each[0]) else each for name, each in columns.items()}
        frame = self.function(pd.DataFrame(cells))
        if missing := [
            n for n in (*self.inputs, *self.targets) if n not in getattr(frame, "keys", tuple)()
        ]:
            raise ConfigError(
                f"transformation_fn must return a pandas DataFrame with the columns {missing} too."
            )
        inputs = (self._array(name, frame[name]) for name in self.inputs)
        by_place: dict[Any, Any] = {
            i: x[:, None] if x.ndim == 1 else x for i, x in enumerate(inputs)
        }
        return by_place | {name: self._array(name, frame[name]) for name in self.targets}

    def _array(self, name: str, cells: Any) -> np.ndarray:
        dtype, shape = self.edited.get(name, (None, None))
        array = np.array(list(cells), dtype)
        return array if shape is None or None in shape else array.reshape(len(array), *shape)
