"""Arrays of varying length as one array."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from spark_dl_ml._data import limits
from spark_dl_ml._data.preprocessing import Cells, Preprocessor, only_column
from spark_dl_ml._errors import ConfigError, DataError


@dataclass(frozen=True)
class PadSequences(Preprocessor):
    """Pads each sequence at its end with `value`, and returns `(values, mask)`.

    The mask is True where a value is real. Sequences are padded or cut to `length`, or without
    one padded to the longest in the batch. A cut keeps the `"first"` steps or the `"last"`. A step
    may itself be an array. A null is an empty sequence.

    >>> net.setParams(featuresCol="clicks", preprocess=PadSequences(length=50))
    """

    __module__ = "spark_dl_ml.preprocess"

    threadSafe = True

    length: int | None = None
    value: float = 0
    keep: Literal["first", "last"] = "first"

    def __post_init__(self) -> None:
        if self.keep not in ("first", "last"):
            raise ConfigError(f"keep must be 'first' or 'last', not {self.keep!r}.")
        if self.keep == "last" and self.length is None:
            raise ConfigError("keep says which steps a cut leaves, so it needs a length.")
        if self.length is not None:
            if not isinstance(self.length, int | np.integer) or self.length < 1:
                raise ConfigError(f"length must be a positive whole number, not {self.length!r}.")
            limits.check_values("PadSequences", (self.length,))

    @property
    def paddedResults(self) -> list[int]:  # type: ignore[override]
        return [] if self.length else [0, 1]

    def __call__(self, columns: Cells) -> tuple[np.ndarray, np.ndarray]:
        kept = slice(self.length)
        if self.length and self.keep == "last":
            kept = slice(-self.length, None)
        rows = [_steps(cell)[kept] for cell in only_column(columns, self)]
        filled = [row for row in rows if len(row)] or rows[:1] or [np.empty(0)]
        if len(shapes := {row.shape[1:] for row in filled}) > 1:
            raise DataError(f"A sequence's steps must have one shape, but have {sorted(shapes)}.")
        real = np.concatenate(filled)
        lengths = np.array([len(row) for row in rows], dtype=int)
        mask = np.arange(self.length or lengths.max(initial=1)) < lengths[:, None]
        # Wide enough for the padding too, as with -1 among bytes.
        dtype = np.promote_types(real.dtype, np.min_scalar_type(self.value))
        fits = np.array(self.value).astype(real.dtype) == self.value
        values = np.full((*mask.shape, *real.shape[1:]), self.value, real.dtype if fits else dtype)
        values[mask] = real
        return values, mask


def _steps(cell: object) -> np.ndarray:
    try:
        steps = np.asarray(() if cell is None else cell)
    except ValueError:
        raise DataError("A sequence's steps must have one shape, but differ in length.") from None
    if steps.ndim == 0 or steps.dtype.kind not in "biuf":
        raise DataError(f"PadSequences takes arrays of numbers, not {repr(cell)[:60]}.")
    return steps
