"""Names a package that executors lack, or have in another version than the driver."""

import re
import socket
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any

from spark_dl_ml._dependencies import ALWAYS, check_floors, version_of
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._log import log
from spark_dl_ml._version import __version__

_NEEDED = ("spark_dl_ml", *ALWAYS, "tqdm", "typing_extensions")


class SameRelease:
    """Checks the executor's release as it is unpickled. Put it first among a task's arguments."""

    def __reduce__(self) -> tuple[Any, ...]:
        return check_release, (__version__,)


def check_release(on_driver: str) -> None:
    """Refuse a driver of another release. Other releases call this by name."""
    if on_driver != __version__:
        raise ConfigError(
            f"The driver has spark_dl_ml {on_driver}, but the executor on {socket.gethostname()} "
            f"has {__version__}. Install the same release on both."
        )


def installed(packages: Iterable[str]) -> dict[str, str | None]:
    """Look up versions without importing the packages. None stands for one that is missing."""
    return {name: version_of(name) if find_spec(name) else None for name in packages}


def compare(on_executors: Iterable[Mapping[str, str | None]]) -> None:
    """Refuse a package that is missing or too old."""
    for name, theirs in dict.fromkeys(pair for each in on_executors for pair in each.items()):
        if theirs is None:
            raise ConfigError(_lacking(name))
        check_floors({name: theirs}, "An executor")
        ours = installed([name])[name]
        if ours and theirs and ours.split(".")[:2] != theirs.split(".")[:2]:
            log.info("The driver has %s %s, and an executor has %s", name, ours, theirs)


def explain(error: BaseException) -> ConfigError | None:
    """Explain an error that Spark raised before our code could run in a task, if it is known."""
    text = str(error)
    if missing := re.search(f"No module named '({'|'.join(_NEEDED)})", text):
        return ConfigError(_lacking(missing[1]))
    other = re.search(r"The driver has spark_dl_ml \d.*|Python in worker has different v.*", text)
    return ConfigError(other[0]) if other else None


def _lacking(module: str) -> str:
    return (
        f"Spark's Python workers cannot import {module}. Install it on the executors, or "
        "point PYSPARK_PYTHON at a Python that has it before Spark starts."
    )
