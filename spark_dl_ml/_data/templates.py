"""`promptTemplate`: a text that names columns in braces. What a cell holds is never interpreted."""

from collections.abc import Callable, Mapping, Sequence
from string import Formatter
from typing import Any

import numpy as np

from spark_dl_ml._errors import ConfigError


def columns_of(template: str) -> list[str]:
    return list(dict.fromkeys(name for _, name, *_ in Formatter().parse(template) if name))


def checked(value: str) -> str:
    """Convert the Param."""
    try:
        names = [name for _, name, *_ in Formatter().parse(value) if name is not None]
    except ValueError:
        names = []
    if not names or "" in names:
        raise TypeError("Expected a text that names columns, as in '{review}'. Write {{ for {.")
    return value


def fill(
    template: str, columns: Mapping[str, Sequence[Any]], escape: Callable[[str], str] = str
) -> list[str]:
    def cell(name: str, spec: str | None, row: int) -> str:
        value = _plain(columns[name][row])
        try:
            return escape(format(value, spec or ""))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"promptTemplate cannot format column {name!r}. {error}.") from None

    parts = list(Formatter().parse(template))
    return [
        "".join(text + (cell(n, spec, row) if n else "") for text, n, spec, _ in parts)
        for row in range(len(next(iter(columns.values()))))
    ]


def _plain(value: Any) -> Any:
    """Make Python's values of NumPy's, which print otherwise and shorten a long array."""
    if isinstance(value, np.float32):
        return float(str(value))  # Or 0.1 would get many more digits.
    if isinstance(value, np.ndarray | list):
        return list(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value
