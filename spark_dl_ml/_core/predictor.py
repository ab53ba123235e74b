"""Scores Arrow batches with a network. Every way of calling it from Spark shares this."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from spark_dl_ml._cluster.child import in_child
from spark_dl_ml._cluster.rank import Resources
from spark_dl_ml._core.features import Features
from spark_dl_ml._core.framework import Files, Framework, load_framework
from spark_dl_ml._core.heads import Head, Role
from spark_dl_ml._core.inputs import match_inputs, trial_sample
from spark_dl_ml._data.arrays import list_array, to_arrays
from spark_dl_ml._data.cleaning import Cleaned, clean
from spark_dl_ml._data.columns import (
    Arrays,
    Inputs,
    Shapes,
    TensorSpec,
    assemble_inputs,
    map_inputs,
)
from spark_dl_ml._data.windows import ahead
from spark_dl_ml._errors import ConfigError

_CACHED_NETWORKS = 8
_CACHED_BYTES = 1 << 30

_BATCH_VALUES = 1 << 17
# An integer is probably an id, which an embedding turns into many values.
_VALUES_PER_INTEGER = 16
_GPU_BATCH_FACTOR = 4


@dataclass(frozen=True)
class OutputColumn:
    name: str
    head: Head
    role: Role


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """All that the driver tells a scoring task."""

    framework: str
    variant: str | None
    network_id: str
    fetch: Callable[[], Files]
    features: Features
    outputs: tuple[OutputColumn, ...]
    threshold: float
    batch_size: int | None
    handle_invalid: str
    device: str
    precision: str
    gpu_fast_paths: bool


@dataclass(frozen=True)
class _Loaded:
    network: Any
    predict: Callable[[Inputs], dict[str, np.ndarray]]
    bytes: int


# A Python worker outlives its task, so the next task finds the network already loaded.
_cache: OrderedDict[tuple[str, int | None, str], _Loaded] = OrderedDict()


@contextmanager
def open_predictor(
    scoring: Scoring, resources: Resources, turn: int
) -> Iterator[Callable[[pa.RecordBatch], list[pa.Array]]]:
    framework = load_framework(scoring.framework, scoring.variant)
    gpu = resources.choose_gpu(scoring.device, framework.gpu_count, turn)
    if framework.claim(gpu, resources.cores):
        yield Predictor(scoring, gpu, resources.cores)
        return
    portable = replace(scoring, fetch=partial(dict, scoring.fetch()))
    with in_child(Predictor(portable, gpu, resources.cores)) as predictor:
        yield predictor


class Predictor:
    def __init__(self, scoring: Scoring, gpu: int | None, cores: int) -> None:
        self._scoring, self._gpu, self._cores = scoring, gpu, cores
        self._loaded: _Loaded | None = None
        self._inputs: tuple[TensorSpec, ...] = ()
        self._outputs = scoring.outputs
        self._drops = scoring.handle_invalid != "error"
        self._batch_size = scoring.batch_size or 0
        self._overlaps = gpu is not None and scoring.gpu_fast_paths

    @property
    def _framework(self) -> Framework:
        return load_framework(self._scoring.framework, self._scoring.variant)

    def __call__(self, batch: pa.RecordBatch) -> list[pa.Array]:
        """Which rows are valid, then an array for each output, with a filler in the other rows.

        The filler is not null, because Spark cannot take a null list from an Arrow-backed Series.
        """
        scoring, features = self._scoring, self._scoring.features
        cleaned = clean(batch, features.columns, drop_invalid=self._drops)
        if self._loaded is None and len(cleaned.table):
            sieve = features.preprocess if self._drops else None
            if sample := trial_sample(cleaned.table, features.columns, cleaned.shapes, sieve):
                self._loaded = self._start(sample)

        valid, places = np.zeros(len(batch), dtype=bool), np.flatnonzero(cleaned.valid)
        heads = {output.head.key: output.head for output in self._outputs}
        pieces: dict[str, list[np.ndarray]] = {key: [] for key in heads}
        for rows, predicted in self._predict(cleaned):
            valid[places[rows]] = True
            for key in heads:
                # The network may have squeezed away the batch axis of a single row.
                pieces[key].append(predicted[key].reshape(len(rows), -1))
        if not valid.any():
            return [pa.array(valid), *(_filler(output, len(batch)) for output in self._outputs)]

        values = {
            key: head.interpret(np.concatenate(pieces[key]), scoring.threshold)
            for key, head in heads.items()
        }
        columns = [_to_arrow(values[output.head.key][output.role]) for output in self._outputs]
        if not valid.all():
            nearest = np.maximum(np.cumsum(valid) - 1, 0)
            columns = [column.take(nearest) for column in columns]
        return [pa.array(valid), *columns]

    def _predict(self, cleaned: Cleaned) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """For each call of the network: which of the cleaned rows it got, and what it returned."""
        if self._loaded is None:
            return
        if not self._batch_size:
            factor = _GPU_BATCH_FACTOR if self._overlaps else 1
            self._batch_size = factor * choose_batch_size(self._inputs)
        batches = self._batches(cleaned, self._batch_size)
        for rows, inputs in ahead(batches) if self._overlaps else batches:
            start = 0
            while start < len(rows):
                part = slice(start, min(len(rows), start + self._batch_size))
                try:
                    predicted = self._loaded.predict(map_inputs(itemgetter(part), inputs))
                except Exception as error:
                    if part.stop - start == 1 or not self._framework.is_out_of_memory(error):
                        raise
                    self._batch_size = (part.stop - start) // 2
                else:
                    yield rows[part], predicted
                    start = part.stop

    def _batches(self, cleaned: Cleaned, size: int) -> Iterator[tuple[np.ndarray, Inputs]]:
        accelerator = self._framework.accelerator(self._gpu or 0) if self._overlaps else None
        for start in range(0, len(cleaned.table), size):
            rows, arrays = self._convert(cleaned.table.slice(start, size), cleaned.shapes)
            if len(rows):
                inputs = assemble_inputs(self._inputs, arrays)
                yield start + rows, map_inputs(accelerator.put, inputs) if accelerator else inputs

    def _convert(self, table: pa.Table, shapes: Shapes) -> tuple[np.ndarray, Arrays]:
        columns, preprocess = self._scoring.features.columns, self._scoring.features.preprocess
        if preprocess and self._drops:
            return preprocess.without_invalid(table, shapes)
        arrays = to_arrays(table, columns, shapes)
        return np.arange(len(table)), preprocess(arrays) if preprocess else arrays

    def _start(self, sample: Arrays) -> _Loaded:
        """Load the network, and find out with a trial batch whatever the driver could not."""
        scoring, framework = self._scoring, self._framework
        framework.claim(self._gpu, self._cores)
        loaded = _load(framework, scoring, self._gpu)
        features = scoring.features.fitted_to(framework, loaded.network)
        unprobed = any(output.head.shape is None for output in self._outputs)
        known = [
            TensorSpec(columns=columns, shape=shape, dtype=dtype)
            for columns, shape, dtype in zip(
                features.entries, features.shapes or (), features.types or (), strict=False
            )
            if shape is not None and dtype is not None
        ]
        if len(known) == len(features.entries) and not unprobed and not features.preprocess:
            self._inputs = tuple(known)
            return loaded
        self._inputs, heads = match_inputs(framework, loaded.network, features, sample)
        if unprobed:
            head = _only_head(heads, self._outputs[0].head.task)
            self._outputs = tuple(replace(output, head=head) for output in self._outputs)
        return loaded


def choose_batch_size(inputs: Sequence[TensorSpec]) -> int:
    values = sum(
        prod(spec.shape) * (_VALUES_PER_INTEGER if spec.dtype in ("int32", "int64") else 1)
        for spec in inputs
    )
    return min(1024, max(8, _BATCH_VALUES // max(1, values)))


def _filler(output: OutputColumn, rows: int) -> pa.Array:
    holds = output.head.holds(output.role)
    shape = (rows,) if holds == "double" else (rows, 0)
    return _to_arrow(np.zeros(shape, np.float32 if holds == "array<float>" else np.float64))


def _load(framework: Framework, scoring: Scoring, gpu: int | None) -> _Loaded:
    key = (scoring.network_id, gpu, scoring.precision)
    if key not in _cache:
        files = scoring.fetch()
        size = sum(map(len, files.values()))
        while _cache and (
            len(_cache) >= _CACHED_NETWORKS
            or size + sum(each.bytes for each in _cache.values()) > _CACHED_BYTES
        ):
            _cache.popitem(last=False)
        network = framework.load(files, gpu)
        _cache[key] = _Loaded(network, framework.predictor(network, scoring.precision), size)
    _cache.move_to_end(key)
    return _cache[key]


def _only_head(heads: Sequence[Head], task: str) -> Head:
    """The schema was fixed before the network first ran, on this assumption."""
    if len(heads) > 1 or (task == "regression" and heads[0].size > 1):
        raise ConfigError(
            f"The network returns shapes {[list(head.shape or ()) for head in heads]} per row, but "
            "without inputShapes it is taken to have one output, of one value for regression. Set "
            "inputShapes, so that the output columns can be found out before scoring."
        )
    return replace(heads[0], task=task)


def _to_arrow(values: np.ndarray) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values)
    if values.dtype == bool:
        lengths, flat = values.sum(axis=1), np.nonzero(values)[1].astype(np.float64)
    else:
        lengths, flat = np.full(len(values), values.shape[1]), values.ravel()
    return list_array(pa.array(flat), lengths)
