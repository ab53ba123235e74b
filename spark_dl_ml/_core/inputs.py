"""Matches the feature columns to a network's inputs, and finds its heads, with a trial batch."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, product
from math import prod
from typing import Any, TypeVar

import numpy as np

from spark_dl_ml._core.framework import DeclaredInput, Framework
from spark_dl_ml._core.heads import Head
from spark_dl_ml._data.columns import (
    Column,
    Shape,
    Shapes,
    TensorSpec,
    check_size,
    check_text,
    describe,
    natural_shape,
    numpy_type,
)
from spark_dl_ml._errors import ConfigError, DataError, summarize

T = TypeVar("T")
R = TypeVar("R")

TRIAL_ROWS = 5
_MOST_TRIALS = 64


@dataclass(frozen=True)
class Features:
    """The Params that describe the inputs, with their columns resolved."""

    entries: tuple[tuple[Column, ...], ...]
    shapes: Sequence[Shape | None] | None
    types: Sequence[str | None] | None

    def __post_init__(self) -> None:
        for param, given in (("inputShapes", self.shapes), ("inputTypes", self.types)):
            if given is not None and len(given) != len(self.entries):
                raise ConfigError(
                    f"{param} has {len(given)} entries, but the features make "
                    f"{len(self.entries)} inputs. Give one entry for each input."
                )

    @classmethod
    def of(
        cls,
        entries: tuple[tuple[Column, ...], ...],
        shapes: Sequence[Sequence[int] | None] | None,
        types: Sequence[str | None] | None,
    ) -> "Features":
        """One shape or type for several entries says that they are one input."""
        if {len(given) for given in (shapes, types) if given is not None} == {1}:
            entries = (tuple(chain(*entries)),)
        if shapes is None:
            return cls(entries, None, types)
        return cls(entries, [None if shape is None else tuple(shape) for shape in shapes], types)

    @property
    def columns(self) -> tuple[Column, ...]:
        return tuple(chain(*self.entries))

    @property
    def can_join(self) -> bool:
        return len(self.entries) > 1 and self.shapes is None and self.types is None

    def joined(self) -> "Features":
        return replace(self, entries=(self.columns,))

    def fitted_to(self, framework: Framework, network: Any) -> "Features":
        """Grouped as the network's inputs, and in their order. A column goes to its namesake."""
        grouped = self._grouped_for(framework.input_counts(network))
        names = [each.name for each in framework.declared_inputs(network, len(grouped.entries))]
        by_name = {entry[0].name: i for i, entry in enumerate(grouped.entries) if len(entry) == 1}
        matched = [by_name.pop(name, None) if name else None for name in names]
        rest = (index for index in range(len(names)) if index not in matched)
        order = [next(rest) if index is None else index for index in matched]
        return Features(
            tuple(grouped.entries[index] for index in order),
            grouped.shapes and [grouped.shapes[index] for index in order],
            grouped.types and [grouped.types[index] for index in order],
        )

    def _grouped_for(self, counts: range) -> "Features":
        if len(self.entries) in counts:
            return self
        if 1 in counts and self.can_join:
            return self.joined()
        takes = f"{counts.start}" if len(counts) == 1 else f"at least {counts.start}"
        if len(counts) > 1 and len(self.entries) >= counts.stop:
            takes = f"at most {counts.stop - 1}"
        raise ConfigError(
            f"The model takes {takes} inputs, but the features make {len(self.entries)}. Give "
            "featuresCols one entry for each input; an inner list is joined into one."
        )

    def input_shapes(self, shapes: Shapes, declared: Sequence[DeclaredInput] = ()) -> list[Shape]:
        result = []
        for index, columns in enumerate(self.entries):
            shape = self.shapes[index] if self.shapes else None
            if shape is None and declared:
                shape = declared[index].shape
            if shape is not None:
                check_size(columns, shapes, shape)
            result.append(natural_shape(columns, shapes) if shape is None else shape)
        return result

    def input_types(
        self, float_type: str, declared: Sequence[DeclaredInput] = ()
    ) -> list[list[str]]:
        """For each input, the types to try."""
        result = []
        for index, columns in enumerate(self.entries):
            dtype = self.types[index] if self.types else None
            if dtype is None and declared:
                dtype = declared[index].dtype
            if dtype is None and columns[0].is_text:
                dtype = "string"
            check_text(columns, dtype)
            whole = ["int64"] if all(column.is_integer for column in columns) else []
            result.append([dtype] if dtype else [*whole, float_type])
        return result


def match_inputs(
    framework: Framework, network: Any, features: Features, sample: Mapping[str, np.ndarray]
) -> tuple[tuple[TensorSpec, ...], tuple[Head, ...]]:
    """The form in which the network accepts `sample`, and what it returns for it."""
    counts = framework.input_counts(network)
    fitted = features.fitted_to(framework, network)
    if features.can_join and 1 in counts and len(features.entries) in counts:
        # A network that does not say how many inputs it takes may want them as one. A copy finds
        # out, since a call that fails may leave lazy layers built for the wrong input.
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _match(framework, framework.copy(network), fitted, sample)
        except ConfigError:
            with suppress(ConfigError, DataError):
                return _match(framework, network, features.joined(), sample)
            raise
    return _match(framework, network, fitted, sample)


def _match(
    framework: Framework, network: Any, features: Features, sample: Mapping[str, np.ndarray]
) -> tuple[tuple[TensorSpec, ...], tuple[Head, ...]]:
    declared = framework.declared_inputs(network, len(features.entries))
    shapes = features.input_shapes(shapes_of(sample), declared)
    types = features.input_types(framework.float_type(network), declared)
    choices = [
        [TensorSpec(columns=columns, shape=shape, dtype=dtype) for dtype in dtypes]
        for columns, shape, dtypes in zip(features.entries, shapes, types, strict=True)
    ]

    def attempt(specs: tuple[TensorSpec, ...]) -> tuple[tuple[TensorSpec, ...], Any]:
        return specs, framework.probe(network, [spec.assemble(sample) for spec in specs])

    def explain(specs: tuple[TensorSpec, ...]) -> str:
        given = "; ".join(f"{describe(s.columns)} as {s.dtype} {list(s.shape)}" for s in specs)
        return (
            f"The model failed on a trial batch of {TRIAL_ROWS} rows ({given} per row). Check the "
            "first layer against the columns, or set inputShapes and inputTypes."
        )

    specs, outputs = first_that_works(choices, attempt, explain)
    heads = tuple(
        Head(key=key, shape=shape[1:], link=link)
        for key, (shape, link) in outputs.items()
        if shape[:1] == (TRIAL_ROWS,) and prod(shape)
    )
    if not heads:
        raise ConfigError(
            f"For a trial batch of {TRIAL_ROWS} rows the model returned shapes "
            f"{[list(shape) for shape, _ in outputs.values()]}. It must return a tensor, or a "
            "tuple or dict of tensors, with one row for each row of input."
        )
    return specs, heads


def first_that_works(
    choices: Sequence[Sequence[T]],
    attempt: Callable[[tuple[T, ...]], R],
    explain: Callable[[tuple[T, ...]], str],
) -> R:
    """Try one of each list of `choices`. If no combination works, quote the first and the last."""
    last = tuple(options[-1] for options in choices)
    errors: list[Exception] = []
    for combination in dict.fromkeys([*islice(product(*choices), _MOST_TRIALS), last]):
        try:
            return attempt(combination)
        except Exception as error:
            errors.append(error)
    if isinstance(errors[0], ConfigError | DataError):
        raise errors[0]
    if isinstance(errors[-1], ConfigError):
        raise errors[-1]
    first = tuple(options[0] for options in choices)
    quotes = dict.fromkeys(summarize(error) for error in (errors[0], errors[-1]))
    raise ConfigError(f"{explain(first)} " + " With other types: ".join(quotes)) from errors[0]


def shapes_of(sample: Mapping[str, np.ndarray]) -> dict[str, Shape]:
    return {key: values.shape[1:] for key, values in sample.items()}


def made_up_sample(columns: Iterable[Column], shapes: Shapes) -> dict[str, np.ndarray]:
    """Ones: valid as an id, a class, a length and a weight."""
    return {
        c.key: np.full((TRIAL_ROWS, *shapes[c.key]), "1" if c.is_text else 1, numpy_type(c.dtype))
        for c in columns
    }


def trial_rows(rows: int) -> np.ndarray:
    """The row numbers of a trial batch, from a table that may be shorter."""
    return np.arange(TRIAL_ROWS) % rows
