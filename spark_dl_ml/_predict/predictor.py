"""From Arrow batches to output columns, with one network or the mean of several.

Every way of scoring shares this: both kinds of Spark UDF, and MLflow's pyfunc.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.arrays import list_array
from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.prefetching import in_threads
from spark_dl_ml._errors import ConfigError, warn
from spark_dl_ml._network.heads import Head, Role
from spark_dl_ml._predict.loaded_network import NetworkSpec
from spark_dl_ml._predict.runner import BatchOutput, Runner, open_runner
from spark_dl_ml._worker.rank import Resources

Predictor = Callable[[Iterable[pa.RecordBatch]], Iterator[list[pa.Array]]]


@dataclass(frozen=True)
class OutputColumn:
    name: str
    head: Head
    role: Role
    labels: tuple[Any, ...] = ()
    """The classes, if it holds the predicted one and not its index."""

    @property
    def data_type(self) -> pa.DataType | None:
        """Its type, unless that follows from the role."""
        if self.role == "error":
            return pa.string()
        if not self.labels:
            return self.head.data_type
        one = pa.scalar(self.labels[0]).type
        return pa.list_(one) if self.head.task == "multilabel" else one


@dataclass(frozen=True, kw_only=True)
class ScoringPlan:
    """All that the driver tells a scoring task."""

    networks: tuple[NetworkSpec, ...]
    outputs: tuple[OutputColumn, ...]
    """The output columns, with the first network's heads."""
    threshold: float
    thresholds: tuple[float, ...] = ()
    handle_invalid: str

    @property
    def columns(self) -> tuple[Column, ...]:
        return tuple(column for spec in self.networks for column in spec.features.columns)


@contextmanager
def open_predictor(
    scoring: ScoringPlan, resources: Resources | None, turn: int
) -> Iterator[Predictor]:
    """Yield a function from batches to their mask of valid rows and an array for each output.

    It yields them for one slice of a batch at a time, as a whole batch's outputs may be too large.
    """

    def in_slices(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            rows = max(1, min(runner.rows_at_once(batch) for runner in runners))
            yield from (batch.slice(start, rows) for start in range(0, max(1, len(batch)), rows))

    with ExitStack() as stack:
        runners = [stack.enter_context(open_runner(m, resources, turn)) for m in scoring.networks]
        predict = partial(_predict, scoring, runners)
        at_once = min(runner.calls_at_once for runner in runners)
        yield lambda batches: in_threads(predict, in_slices(batches), at_once)


def _predict(scoring: ScoringPlan, runners: list[Runner], batch: pa.RecordBatch) -> list[pa.Array]:
    runs = [runner(batch) for runner in runners]
    valid = np.logical_and.reduce([run.valid for run in runs])
    values = _interpret(scoring, runs, valid) if valid.any() else None

    def column(output: OutputColumn) -> pa.Array:
        if output.role == "error":
            reasons = ChainMap(*(run.reasons for run in runs))
            return pa.array(map(reasons.get, range(len(batch))), pa.string())
        if values is None:
            return _filler(output, len(batch))
        scored = _column(output, values[output.head.key][output.role])
        return scored if valid.all() else scored.take(np.maximum(np.cumsum(valid) - 1, 0))

    return [pa.array(valid), *map(column, scoring.outputs)]


def _interpret(
    scoring: ScoringPlan, runs: list[BatchOutput], valid: np.ndarray
) -> dict[str, dict[Role, Any]]:
    """Return the valid rows' values, by head and role."""
    outputs = runs[0].outputs if len(runs) == 1 else _average(runs, valid)
    # By place, since the driver may not have known what a network calls its output.
    pairs = zip(scoring.networks[0].heads, outputs.items(), strict=True)
    if scoring.threshold != 0.5 and _was_taken_for_binary(scoring, outputs):
        warn("threshold does nothing for more than two classes.")
    roles = {output.role for output in scoring.outputs} - {"error"}
    return {
        planned.key: head.interpret(output, scoring.threshold, roles, scoring.thresholds)
        for planned, (head, output) in pairs
    }


def _was_taken_for_binary(scoring: ScoringPlan, heads: Iterable[Head]) -> bool:
    """Whether the driver took a network that had never run for binary, and was wrong."""
    expected = any(head.uses_threshold for head in scoring.networks[0].heads)
    return expected and not any(head.uses_threshold for head in heads)


def _average(runs: list[BatchOutput], valid: np.ndarray) -> dict[Head, np.ndarray]:
    """Average the networks' outputs, as probabilities if possible: logits share no scale."""
    means: dict[Head, Any] = {}
    for index, first in enumerate(runs[0].outputs):
        parts = []
        for run in runs:
            head, output = list(run.outputs.items())[index]
            output = output[valid[run.valid]]
            parts.append(head.interpret(output, 0.5, ["probability"]).get("probability", output))
        lengths = np.array([_lengths(part) for part in parts])
        if (differs := np.ptp(lengths, axis=0)).any():
            widths = sorted(set(lengths[:, differs.argmax()].tolist()))
            raise ConfigError(f"models return {widths} values per row. Make them agree.")
        if any(part.dtype == object for part in parts):
            mean = np.fromiter((np.mean(row, axis=0) for row in zip(*parts, strict=True)), object)
        else:
            mean = np.asarray(np.mean(parts, axis=0, dtype=np.float64))
            mean = mean.astype(np.float32) if first.task == "raw" else mean
        means[replace(first, link="probabilities")] = mean
    return means


def _column(output: OutputColumn, values: Any) -> pa.Array:
    if output.head.data_type is not None:  # What `predictStep` returns is in Arrow already.
        return values
    if values.dtype == bool:  # A multilabel prediction is a mask over the labels.
        labels = pa.array(output.labels or np.arange(values.shape[1], dtype=np.float64))
        return list_array(labels.take(np.nonzero(values)[1]), values.sum(axis=1))
    if output.labels:
        return pa.array(output.labels).take(values.astype(np.int64))
    array = _to_arrow(values)
    return array.cast(pa.list_(pa.float64())) if output.head.is_layer else array


def _filler(output: OutputColumn, rows: int) -> pa.Array:
    """Stand in for invalid rows. Spark cannot take a null list from an Arrow-backed Series."""
    holds = output.head.holds(output.role)
    if output.data_type is not None and holds != "vector":
        return pa.nulls(rows, output.data_type)
    shape = (rows,) if holds == "double" else (rows, 0)
    return _to_arrow(np.zeros(shape, np.float32 if holds == "array<float>" else np.float64))


def _to_arrow(values: np.ndarray) -> pa.Array:
    if values.dtype == object:
        return list_array(pa.array(np.concatenate(list(values))), _lengths(values))
    if values.ndim == 1:
        return pa.array(values)
    return list_array(pa.array(values.ravel()), _lengths(values))


def _lengths(values: np.ndarray) -> np.ndarray:
    if values.dtype == object:
        return np.fromiter(map(len, values), int)
    return np.full(len(values), values.shape[1])
