"""Finds the one column that a helper works on."""

from collections.abc import Mapping, Sequence
from typing import Any

from spark_dl_ml._errors import ConfigError

Cells = Sequence[Any] | Mapping[str, Sequence[Any]]


def only_column(given: Cells, helper: object) -> Sequence[Any]:
    if not isinstance(given, Mapping):
        return given
    if len(given) != 1:
        raise ConfigError(
            f"{type(helper).__name__} takes one column, but the features are {list(given)}. Call "
            "it from a function of yours, as helper(columns[name])."
        )
    return next(iter(given.values()))
