"""The public base class of a `preprocess`: all that the core asks of one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spark_dl_ml._data.scaled import Scaled, expanded
from spark_dl_ml._errors import ConfigError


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
        return expanded(as_scaled(self, columns))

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


def as_scaled(function: Preprocessor, columns: Any) -> Scaled:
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


def promise(function: Any, name: str) -> Any:
    """Read what a function says of its `__call__`. What a base class said of another is void."""
    for owner in (function, *type(function).__mro__) if isinstance(function, Preprocessor) else ():
        if name in vars(owner):
            return getattr(function, name)
        if vars(owner).keys() & {"__call__", "unscaled"}:
            break
    return getattr(Preprocessor, name)
