"""Sizes in bytes, and how large one row may be before it is a mistake."""

import re
from math import prod

from spark_dl_ml._errors import DataError

ROW_VALUES = 1 << 26
CELL_BYTES = 1 << 28
NESTING = 16
IMAGE_PIXELS = 80_000_000
IMAGE_SIDE = 1_000_000


def check_values(what: str, shape: tuple[int, ...]) -> None:
    if prod(shape) > ROW_VALUES:
        raise DataError(
            f"{what} has {prod(shape):,} values in a row, but the limit is {ROW_VALUES:,}. Make "
            "it narrower, or pass a sparse row's indices to an embedding."
        )


def check_bytes(what: str, size: int) -> None:
    if size > CELL_BYTES:
        raise DataError(
            f"{what} has a value of {size:,} bytes, but the limit is {CELL_BYTES:,}. Filter such "
            "rows out, or split them."
        )


def check_nesting(what: str, depth: int) -> None:
    if depth > NESTING:
        raise DataError(f"{what} is nested {depth} deep, but the limit is {NESTING}. Flatten it.")


def parse_size(text: str, bare_unit: str = " ") -> int | None:
    """Read a size such as "2g", which is 2 GiB. A bare number counts in `bare_unit`, or bytes."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?(b?)", text.strip().lower()):
        unit = match[2] or (" " if match[3] else bare_unit)
        return int(float(match[1]) * 1024 ** " kmgt".index(unit))
    return None
