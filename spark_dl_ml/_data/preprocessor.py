"""The public base class of a `preprocess`: all that the core asks of one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any


class Preprocessor(ABC):
    """A `preprocess` that tells a fit and a transform how it may be run, and so runs faster.

    Write `__call__`, and set the attributes that hold for it. A subclass that replaces `__call__`
    starts again from the defaults of `threadSafe`, `rowWise`, `paddedResults` and `scaling`.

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

    @abstractmethod
    def __call__(self, columns: Any) -> Any:
        """Turn one batch into an array, or a tuple or dict of arrays."""

    def unscaled(self, columns: Any) -> Any:
        """Return its one result as uint8, of which `scaling` makes what `__call__` returns."""
        raise NotImplementedError(f"{type(self).__name__} sets scaling, so it needs unscaled.")

    def forNetwork(self, network: Any) -> "Preprocessor":
        """Return what is to run in its place for this network: itself, or a changed copy."""
        return self

    def checkNetwork(self, network: Any) -> None:
        """Raise a `ConfigError` if this network cannot compute its loss from the labels made."""
        return None

    scaling: tuple[Any, Any] | None = None
    """`(factor, offset)`. With them `unscaled` is called, and the device does the arithmetic."""
    labelCols: Sequence[str] = ()
    """The columns that it gets beside the features, in `fit` alone."""
    paddedResults: Sequence[int | str] = ()
    """The results that it pads at their end to the batch's longest row. The last is their mask."""
    stepResults: Sequence[str] = ()
    """The results that it adds only in scoring, and only for `predictStep`."""


def promise(function: Any, name: str) -> Any:
    """Read what a function says of its `__call__`. What a base class said of another is void."""
    for owner in (function, *type(function).__mro__) if isinstance(function, Preprocessor) else ():
        if name in vars(owner):
            return getattr(function, name)
        if "__call__" in vars(owner):
            break
    return getattr(Preprocessor, name)
