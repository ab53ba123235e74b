"""Reads a number of bytes as Spark writes it."""

import re


def parse_size(text: str, bare_unit: str = " ") -> int | None:
    """Read a size such as "2g", which is 2 GiB. A bare number counts in `bare_unit`, or bytes."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?(b?)", text.strip().lower()):
        unit = match[2] or (" " if match[3] else bare_unit)
        return int(float(match[1]) * 1024 ** " kmgt".index(unit))
    return None
