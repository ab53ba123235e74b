"""Matches the feature columns to a network's inputs, and finds its heads, with a sample batch."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, product
from math import prod
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import to_arrays
from spark_dl_ml._data.columns import (
    Arrays,
    Column,
    Inputs,
    Shape,
    Shapes,
    TensorSpec,
    assemble_inputs,
    describe,
    numpy_type,
)
from spark_dl_ml._data.limits import ROW_VALUES
from spark_dl_ml._data.preprocessing import Preprocess, Preprocessor
from spark_dl_ml._errors import ConfigError, DataError, WrongResult, summarize
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.framework import Framework
from spark_dl_ml._network.heads import Head, Link
from spark_dl_ml._network.pickling import Pickled, Pickler

R = TypeVar("R")

Specs = tuple[TensorSpec, ...]
"""A form for each of some inputs or labels."""

SAMPLE_ROWS = 5
_MOST_ATTEMPTS = 64
_ADVICE_ON_INPUTS = (
    "\nIf that is about shapes or types, check the first layer against the columns, or set "
    "inputShapes and inputTypes. For a network that takes one batch size only, set batchSize or "
    "inferenceBatchSize to that."
)


@dataclass(frozen=True)
class InputMatch:
    """The form in which a network has taken a sample batch, and the outputs that it gave."""

    inputs: Specs
    heads: tuple[Head, ...]
    sample: Arrays

    @property
    def rows(self) -> int:
        return len(next(iter(self.sample.values())))

    def batch(self, rows: int | None = None) -> Inputs:
        """Return the sample as the network's inputs, with another number of rows if given."""
        return assemble_inputs(self.inputs, resized(self.sample, rows or self.rows))


def match_inputs(
    framework: Framework,
    network: Any,
    features: Features,
    sample: Arrays,
    batch_rows: int | None = None,
) -> InputMatch:
    """Find the form in which the network accepts `sample`, and what it returns for it.

    A network that refuses so few rows is tried with `batch_rows`, as it may be made for that many.
    """
    given, (features, sample) = features, features.preprocessed(sample)
    given.check_preprocessed_order(framework, network, features.columns)
    try:
        return _match_any_grouping(framework, network, features, sample)
    except ConfigError:
        row_values = sum(map(prod, shapes_of(sample).values()))
        if batch_rows and batch_rows != SAMPLE_ROWS and batch_rows * row_values <= ROW_VALUES:
            with suppress(ConfigError, DataError):
                full = resized(sample, batch_rows)
                return _match_any_grouping(framework, network, features, full)
        raise


def _match_any_grouping(
    framework: Framework, network: Any, features: Features, sample: Arrays
) -> InputMatch:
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


def _input_choices(
    framework: Framework, network: Any, features: Features, sample: Arrays
) -> list[list[TensorSpec]]:
    """List for each input the forms to try."""
    declared = features.declared(framework, network)
    shapes = features.input_shapes(shapes_of(sample), declared)
    types = features.input_types(framework.float_type(network), declared)
    return [
        [
            TensorSpec(columns=columns, shape=shapes[i], dtype=dtype, varies=features.varies(i))
            for dtype in types[i]
        ]
        for i, columns in enumerate(features.entries)
    ]


def match_step(
    framework: Framework,
    network: Any,
    features: Features,
    sample: Arrays,
    attempt: Callable[[Specs], R],
    name: str,
) -> R:
    """Call `attempt` with each form of the inputs until one works. `name` is the step's."""
    errors: list[Exception] = []
    for grouping in features.step_groupings(framework, network):
        try:
            choices = _input_choices(framework, network, grouping, sample)
            return first_that_works(choices, attempt, name)
        except (ConfigError, DataError) as error:
            errors.append(error)
    raise next((each for each in errors if isinstance(each, WrongResult)), errors[0])


def _match(framework: Framework, network: Any, features: Features, sample: Arrays) -> InputMatch:
    choices = _input_choices(framework, network, features, sample)
    return match_choices(framework, network, choices, sample)


def match_choices(
    framework: Framework, network: Any, choices: list[list[TensorSpec]], sample: Arrays
) -> InputMatch:
    """Call the network with the first form of its inputs that it takes, and find its heads."""

    def attempt(specs: Specs) -> tuple[InputMatch, dict[str, tuple[Shape, Link | None]]]:
        match = InputMatch(specs, (), sample)
        return match, framework.probe(network, match.batch())

    match, outputs = first_that_works(choices, attempt, "The model", _ADVICE_ON_INPUTS)
    rows = match.rows
    heads = tuple(
        Head(key=key, shape=shape[1:], link=link)
        for key, (shape, link) in outputs.items()
        if shape[:1] == (rows,) and 0 not in shape
    )
    if not heads:
        raise ConfigError(
            f"For a trial batch of {rows} rows the model returned shapes "
            f"{[list(shape) for shape, _ in outputs.values()]}. It must return a tensor, or a "
            "tuple or dict of tensors, with one row for each row of input."
        )
    more = output_shapes(framework, network, match.batch(rows + 2))
    if any(shape[:1] == (rows + 2,) for shape in more.values()):  # It takes other batch sizes.
        heads = _per_row(heads, rows, more)
    return replace(match, heads=heads)


def output_shapes(framework: Framework, network: Any, inputs: Inputs) -> dict[str, Shape]:
    """Return the outputs' shapes with the batch axis. There are none if the network fails."""
    with suppress(Exception):
        return {key: shape for key, (shape, _) in framework.probe(network, inputs).items()}
    return {}


def _per_row(heads: tuple[Head, ...], rows: int, more: dict[str, Shape]) -> tuple[Head, ...]:
    """Drop trailing outputs that are not by row. `more` has the shapes for two more rows."""
    kept = tuple(head for head in heads if more.get(head.key) == (rows + 2, *(head.shape or ())))
    if not kept or kept != heads[: len(kept)]:
        odd = next(head for head in heads if head not in kept)
        raise ConfigError(
            f"The model's output has shape {[rows, *(odd.shape or ())]} for {rows} rows and "
            f"{list(more.get(odd.key, ()))} for {rows + 2}, but a row's output must not depend on "
            "the batch. To compare rows, return their embeddings, and compare them in the loss."
        )
    return kept


def _describe_specs(specs: Specs) -> str:
    each = (f"{describe(s.columns)} as {s.dtype} {list(s.shape)}" for s in specs)
    return f"with {'; '.join(each)} per row"


def first_that_works(
    choices: Sequence[Sequence[TensorSpec]],
    attempt: Callable[[Specs], R],
    what: str,
    advice: str = "",
    show: Callable[[Specs], str] = _describe_specs,
) -> R:
    """Try one of each list of `choices`. If no combination works, say that `what` has failed."""
    last = tuple(options[-1] for options in choices)
    errors: list[Exception] = []
    for combination in dict.fromkeys([*islice(product(*choices), _MOST_ATTEMPTS), last]):
        try:
            return attempt(combination)
        except Exception as error:
            errors.append(error)
    # A step that returned the wrong thing did take its batch, so that error comes first.
    if wrong := next((each for each in errors if isinstance(each, WrongResult)), None):
        raise wrong
    if isinstance(errors[0], ConfigError | DataError):
        raise errors[0]
    if isinstance(errors[-1], ConfigError):
        raise errors[-1]
    first = show(tuple(options[0] for options in choices))
    quotes = " With other types: ".join(dict.fromkeys(map(summarize, (errors[0], errors[-1]))))
    raise ConfigError(f"{what} failed on a trial batch, {first}. {quotes}{advice}") from errors[0]


def shapes_of(sample: Arrays) -> dict[str, Shape]:
    return {key: () if isinstance(rows, list) else rows.shape[1:] for key, rows in sample.items()}


def resized(sample: Arrays, rows: int) -> Arrays:
    """Repeat a sample's rows until there are so many."""
    chosen = np.arange(rows) % len(next(iter(sample.values())))
    return {
        key: [cells[row] for row in chosen] if isinstance(cells, list) else cells[chosen]
        for key, cells in sample.items()
    }


def dummy_batch(columns: Iterable[Column], shapes: Shapes) -> dict[str, np.ndarray]:
    """Make up a batch of ones, which are valid as an id, a class, a length and a weight."""
    return {
        c.key: np.full((SAMPLE_ROWS, *shapes[c.key]), "1" if c.is_text else 1, numpy_type(c.dtype))
        for c in columns
    }


def sample_batch(
    table: pa.Table, columns: Iterable[Column], shapes: Shapes, row_filter: Preprocess | None = None
) -> Arrays | None:
    """Make a sample batch from cleaned rows, repeating few, without those `row_filter` rejects."""
    candidates = row_filter.valid_rows(table, shapes) if row_filter else [np.arange(len(table))]
    for rows in candidates:
        if rows.size:
            return to_arrays(table.take(np.resize(rows, SAMPLE_ROWS)), columns, shapes)
    return None


def adapted(preprocess: Preprocess, load_network: Callable[[], Any]) -> Preprocess:
    """Return `preprocess` as `forNetwork` makes it. That is the same object if none has that."""
    network = cache(load_network)

    def adapt(function: Any) -> Any:
        # Unpacking a large network takes time, so it is done only for those that look at it.
        is_ours = isinstance(function, Preprocessor)
        looks = is_ours and type(function).forNetwork is not Preprocessor.forNetwork
        return function.forNetwork(network()) if looks else function

    given = preprocess.load()
    made = {k: adapt(f) for k, f in given.items()} if isinstance(given, Mapping) else adapt(given)
    if not network.cache_info().misses:
        return preprocess
    return replace(preprocess, load=Pickled(Pickler.dumps(made, "preprocess")))
