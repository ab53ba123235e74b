"""Copies this package's source, from a folder or a zip, for a process that lacks it."""

from importlib import resources
from pathlib import Path
from typing import Any

PACKAGE = __name__.partition(".")[0]


def copy_into(folder: Path) -> Path:
    """Return the path of the copy."""
    _copy(resources.files(PACKAGE), folder / PACKAGE)
    return folder / PACKAGE


def _copy(source: Any, target: Path) -> None:
    target.mkdir(parents=True)
    for each in source.iterdir():
        if each.is_file():
            (target / each.name).write_bytes(each.read_bytes())
        elif each.name != "__pycache__":
            _copy(each, target / each.name)
