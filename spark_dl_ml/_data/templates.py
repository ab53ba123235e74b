"""`promptTemplate`: a text that names columns in braces. What a cell holds is never interpreted."""

from collections.abc import Callable, Mapping, Sequence
from string import Formatter
from typing import Any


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
        return escape(format(columns[name][row], spec) if spec else str(columns[name][row]))

    parts = list(Formatter().parse(template))
    return [
        "".join(text + (cell(n, spec, row) if n else "") for text, n, spec, _ in parts)
        for row in range(len(next(iter(columns.values()))))
    ]
