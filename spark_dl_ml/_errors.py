"""The errors that users catch, and the wording that they share."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from importlib import import_module
from operator import attrgetter
from typing import Any

from spark_dl_ml._version import __version__

_MOST_LISTED = 60


class DataError(ValueError):
    """The DataFrame's columns or values do not suit the model."""

    __module__ = "spark_dl_ml"


class ConfigError(ValueError):
    """A Param, the model or the cluster is set up in a way that cannot work."""

    __module__ = "spark_dl_ml"


class TrainingError(RuntimeError):
    """Training failed on a worker.

    `rank` is the worker that failed first, or None where Spark lost a worker without a word from
    it. `traceback` is that worker's traceback, as text.
    """

    __module__ = "spark_dl_ml"

    def __init__(self, message: str, rank: int | None = None, traceback: str = "") -> None:
        super().__init__(message)
        self.rank = rank
        self.traceback = traceback

    def __str__(self) -> str:
        return f"{self.args[0]}\n\n{self.traceback}".rstrip()


class Cancelled(TrainingError):
    """Somebody cancelled the Spark job, so it must not be retried."""


class WorkerLost(TrainingError):
    """A worker crashed, froze or was cut off, so another attempt may succeed."""


class SlotsLost(WorkerLost):
    """The slots went away before any rank started, so this does not count as a restart."""


class InvalidRow(DataError):
    """What a `preprocess` or a `predictStep` raises for a row that it cannot read.

    The batch is split to find the row, which then follows `handleInvalid`.
    """

    __module__ = "spark_dl_ml"


class InvalidRows(InvalidRow):
    """Says which rows they are, and so saves the search: `invalid` is a mask within the batch."""

    def __init__(self, message: str, invalid: Sequence[bool] = (), others: Any = None) -> None:
        """`others` is the result for the other rows, if it is too costly to compute again."""
        super().__init__(message)
        self.invalid, self.others = invalid, others


class WrongResult(ConfigError):
    """A step of the user's took its batch, but returned the wrong thing."""


class PeerLost(RuntimeError):
    """Another rank stopped answering. That rank's own error is the one to show."""

    @classmethod
    def of(cls, cause: str) -> "PeerLost":
        return cls(f"Lost contact with another rank. If that was only slow, raise timeout. {cause}")


class Crashed(PeerLost):
    """This rank's own process ended."""


class ForeignError(Exception):
    """Stands for another process's error whose class this one may be unable to import."""


ERROR_KINDS = (ConfigError, DataError, SlotsLost, Crashed, PeerLost, TrainingError, ForeignError)
"""The classes that keep their meaning between processes. A subclass comes before its base."""


def portable(error: Exception) -> Exception:
    """Copy an error into one of `ERROR_KINDS`, which any process can unpickle."""
    kind = next((each for each in ERROR_KINDS if isinstance(error, each)), None)
    return kind(str(error)) if kind else ForeignError(f"{type(error).__name__}: {error}")


def warn(text: str, stacklevel: int = 2) -> None:
    warnings.warn(text, stacklevel=stacklevel + 1)


def private_name(package: str, owner: Any, name: str) -> Any:
    """Look up a name that `package` does not promise, on an object or in a module given by name."""
    try:
        return attrgetter(name)(import_module(owner) if isinstance(owner, str) else owner)
    except (AttributeError, ImportError) as error:
        raise ConfigError(
            f"spark_dl_ml {__version__} needs {name!r}, a private name that {package} "
            f"{import_module(package).__version__} lacks. Upgrade spark_dl_ml, or install a "
            f"version of {package} that it is tested with."
        ) from error


def nearest(name: object, known: Iterable[str]) -> str | None:
    """Find the known name of which this one is a misspelling, another casing or a short form."""

    def plain(text: object) -> str:
        return str(text).lower().replace("_", "")

    given, options = plain(name), {plain(option): option for option in known}
    longer = [option for option in options if len(given) > 2 and option.startswith(given)]
    swapped = [option for option in options if sorted(option) == sorted(given)]
    found = get_close_matches(given, options, n=1, cutoff=0.8) or swapped
    found = found or longer * (len(longer) == 1)
    return options[found[0]] if found else None


def suggest(name: object, known: Iterable[str]) -> str:
    """Make a sentence that suggests the name that is meant, or else lists the known ones."""
    options = list(known)
    if meant := nearest(name, options):
        return f"Did you mean {meant!r}?"
    shown = ", ".join(map(repr, options[:_MOST_LISTED]))
    return f"Choose from {shown}{', ...' if len(options) > _MOST_LISTED else ''}."


def check_format(what: str, version: int, newest: int) -> None:
    if version > newest:
        raise DataError(
            f"{what} has format version {version}, but this release reads up to version {newest}. "
            "Upgrade spark_dl_ml."
        )


def summarize(error: BaseException) -> str:
    """Shorten somebody else's error, to quote it inside one of ours."""
    return f"{type(error).__name__}: {str(error).strip()[:600]}"


def outline(value: Any) -> str:
    """Describe a value by its structure and shapes, for an error that shows what came."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {outline(each)}" for key, each in value.items()) + "}"
    if isinstance(value, tuple):
        return f"({', '.join(map(outline, value))})"
    if isinstance(value, list):
        return f"a list of {len(value)}" + (f" such as {outline(value[0])}" if value else "")
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        kind = getattr(value.dtype, "name", str(value.dtype).removeprefix("torch."))
        return f"{kind} {list(value.shape)}"
    return repr(value)[:60]
