"""Checks a Param's value as it is set. Each function raises a TypeError that says what it expects.

Its annotations are the types of the Param's setter and getter. JSON values stay JSON values, since
CrossValidator saves its grid after these have seen it.
"""

import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from types import GenericAlias
from typing import Any, Literal, TypeVar

import numpy as np

from spark_dl_ml._data.limits import parse_size
from spark_dl_ml._errors import ConfigError, suggest
from spark_dl_ml._storage.locations import check_no_credentials

T = TypeVar("T")


def types_of(convert: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Return the types that a converter takes and gives."""
    annotations = getattr(convert, "__annotations__", {})
    return annotations.get("value", Any), annotations.get("return", Any)


def with_types(convert: Callable[[Any], T], takes: Any, gives: Any) -> Callable[[Any], T]:
    """Annotate a converter whose types cannot be written in its signature."""
    convert.__annotations__ = {"value": takes, "return": gives}
    return convert


def argument(name: str, value: Any, convert: Callable[[Any], T]) -> T:
    """Check a Param's value, or a method's argument."""
    try:
        return convert(value)
    except TypeError as error:
        raise ConfigError(f"{name} cannot be {repr(value)[:80]}. {error}") from None


def anything(value: Any) -> Any:
    return value


def text(value: str) -> str:
    if not isinstance(value, str):
        raise TypeError("Expected a string.")
    return value


def path(value: str | os.PathLike[str]) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError("Expected a path.")
    check_no_credentials(os.fspath(value))
    return os.fspath(value)


def flag(value: bool) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError("Expected True or False.")
    return bool(value)


def whole(least: int, most: int = 2**63 - 1) -> Callable[[Any], int]:
    def convert(value: Any) -> int:
        is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
        if not is_whole or isinstance(value, bool) or value < least:
            raise TypeError(f"Expected a whole number of at least {least}.")
        if value > most:
            raise TypeError(f"Expected a whole number of at most {most}.")
        return int(value)

    return with_types(convert, int, int)


def verbosity(value: int) -> int:
    return int(value) if isinstance(value, bool) else whole(0)(value)


def number(low: float, high: float = math.inf, *, closed: bool = False) -> Callable[[Any], float]:
    def convert(value: float) -> float:
        given = (
            float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
        )
        if not (low < given < high or (closed and given in (low, high) and math.isfinite(given))):
            lower = f"of at least {low}" if closed else f"above {low}"
            upper = f" and {'at most' if closed else 'below'} {high}" if high < math.inf else ""
            raise TypeError(f"Expected a number {lower}{upper}.")
        return given

    return convert


def one_of(*options: str) -> Callable[[Any], str]:
    def convert(value: Any) -> str:
        if not isinstance(value, str) or value not in options:
            raise TypeError(suggest(value, options))
        return value

    return with_types(convert, operator.getitem(Literal, options), str)


def keywords(value: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError("Expected a dict of keyword arguments.")
    return dict(value)


def list_of(convert: Callable[[Any], T], *, empty: bool = False) -> Callable[[Any], list[T]]:
    def convert_all(value: Any) -> list[T]:
        if not isinstance(value, list | tuple | np.ndarray):
            raise TypeError("Expected a list.")
        if not len(value) and not empty:
            raise TypeError("Expected a list that is not empty.")
        return [convert(entry) for entry in value]

    takes, gives = types_of(convert)
    return with_types(convert_all, GenericAlias(Sequence, takes), GenericAlias(list, gives))


def optional(convert: Callable[[Any], T]) -> Callable[[Any], T | None]:
    def convert_some(value: Any) -> T | None:
        return None if value is None else convert(value)

    takes, gives = types_of(convert)
    return with_types(convert_some, takes | None, gives | None)


def text_or_texts(value: str | Sequence[str]) -> str | list[str]:
    return value if isinstance(value, str) else list_of(text)(value)


def shape(value: Sequence[int]) -> list[int]:
    try:
        return list_of(whole(1), empty=True)(value)
    except TypeError:
        raise TypeError(
            "Expected for each input a list of positive sizes, with no batch axis: [[1, 28, 28]]."
        ) from None


def function(value: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(value) or isinstance(value, type):
        raise TypeError("Expected a function, or an instance that can be called.")
    return value


def function_or_functions(value: Callable[..., Any] | Mapping[str, Callable[..., Any]]) -> Any:
    if not isinstance(value, Mapping):
        return function(value)
    if not value:
        raise TypeError("Expected a function, or a dict with one for some columns.")
    return {name: function(each) for name, each in keywords(value).items()}


def steps_or_fraction(value: float) -> int | float:
    with suppress(TypeError):
        return whole(0)(value)
    with suppress(TypeError):
        return number(0, 1)(value)
    raise TypeError("Expected a whole number of steps, or a fraction between 0 and 1.")


def factors(value: Mapping[Any, float]) -> dict[Any, float]:
    if not isinstance(value, Mapping):
        raise TypeError("Expected a dict of numbers.")
    return {key: number(0, closed=True)(each) for key, each in value.items()}


def name_or_function(value: str | Callable[..., Any]) -> Any:
    if not isinstance(value, str) and not callable(value):
        raise TypeError("Expected a name or a function.")
    return value


def size(value: int | str) -> int | str:
    if to_bytes(value) < 1024:
        raise TypeError("Expected at least '1k'. A plain number counts bytes; '4g' is 4 GiB.")
    return value if isinstance(value, str) else int(value)


def to_bytes(value: Any) -> int:
    """Read a size as Spark writes it: "2g" is 2 GiB."""
    if not isinstance(value, str):
        return whole(1)(value)
    if not (result := parse_size(value)):
        raise TypeError("Expected a number of bytes, or a size such as '512m' or '2g'.")
    return result


def is_json(value: object) -> bool:
    """Whether it comes back from JSON as it is: a tuple, for one, does not."""
    if type(value) is dict:
        return all(type(key) is str and is_json(entry) for key, entry in value.items())
    if type(value) is list:
        return all(map(is_json, value))
    return value is None or type(value) in (bool, int, float, str)
