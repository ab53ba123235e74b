"""Runs one network on Arrow batches."""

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

from spark_dl_ml._cluster import memory
from spark_dl_ml._cluster.child import in_child
from spark_dl_ml._cluster.rank import Resources
from spark_dl_ml._core.features import Features
from spark_dl_ml._core.framework import Files, Framework, load_framework
from spark_dl_ml._core.heads import Head
from spark_dl_ml._core.inputs import match_inputs, trial_sample
from spark_dl_ml._data.arrays import to_arrays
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


@dataclass(frozen=True, kw_only=True)
class Member:
    """One of the networks that score: all that the driver tells a task of it."""

    framework: str
    variant: str | None
    network_id: str
    fetch: Callable[[], Files]
    features: Features
    heads: tuple[Head, ...]
    batch_size: int | None
    drops_invalid: bool
    device: str
    precision: str
    gpu_fast_paths: bool


@dataclass(frozen=True)
class Run:
    valid: np.ndarray
    """For each row of the batch."""
    outputs: dict[Head, np.ndarray]
    """Of shape (valid rows, values), in the member's order. Empty if no row is valid."""


@dataclass(frozen=True)
class _Loaded:
    network: Any
    predict: Callable[[Inputs], dict[str, np.ndarray]]
    bytes: int


# A Python worker outlives its task, so the next task finds the network already loaded.
_cache: OrderedDict[tuple[str, int | None, str], _Loaded] = OrderedDict()


@contextmanager
def open_runner(
    member: Member, resources: Resources, turn: int
) -> Iterator[Callable[[pa.RecordBatch], Run]]:
    framework = load_framework(member.framework, member.variant)
    gpu = resources.choose_gpu(member.device, framework.gpu_count, turn)
    if framework.claim(gpu, resources.cores):
        yield _Runner(member, gpu, resources.cores)
        return
    portable = replace(member, fetch=partial(dict, member.fetch()))
    with in_child(_Runner(portable, gpu, resources.cores)) as runner:
        yield runner


class _Runner:
    def __init__(self, member: Member, gpu: int | None, cores: int) -> None:
        self._member, self._gpu, self._cores = member, gpu, cores
        self._loaded: _Loaded | None = None
        self._inputs: tuple[TensorSpec, ...] = ()
        self._heads, self._drops = member.heads, member.drops_invalid
        self._batch_size = member.batch_size or 0
        self._overlaps = gpu is not None and member.gpu_fast_paths

    @property
    def _framework(self) -> Framework:
        return load_framework(self._member.framework, self._member.variant)

    def __call__(self, batch: pa.RecordBatch) -> Run:
        features = self._member.features
        cleaned = clean(batch, features.columns, drop_invalid=self._drops)
        if self._loaded is None and len(cleaned.table):
            sieve = features.preprocess if self._drops else None
            if sample := trial_sample(cleaned.table, features.columns, cleaned.shapes, sieve):
                self._loaded = self._start(sample)

        valid, places = np.zeros(len(batch), dtype=bool), np.flatnonzero(cleaned.valid)
        pieces: dict[Head, list[np.ndarray]] = {head: [] for head in self._heads}
        for rows, predicted in self._predict(cleaned):
            valid[places[rows]] = True
            for head, own in pieces.items():
                # The network may have squeezed away the batch axis of a single row.
                own.append(predicted[head.key].reshape(len(rows), -1))
        return Run(valid, {head: np.concatenate(own) for head, own in pieces.items() if own})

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
                try:
                    inputs = map_inputs(accelerator.put, inputs) if accelerator else inputs
                except Exception as error:  # Without room, the network gets them in smaller parts.
                    if not self._framework.is_out_of_memory(error):
                        raise
                yield start + rows, inputs

    def _convert(self, table: pa.Table, shapes: Shapes) -> tuple[np.ndarray, Arrays]:
        columns, preprocess = self._member.features.columns, self._member.features.preprocess
        if preprocess and self._drops:
            return preprocess.without_invalid(table, shapes)
        arrays = to_arrays(table, columns, shapes)
        return np.arange(len(table)), preprocess(arrays) if preprocess else arrays

    def _start(self, sample: Arrays) -> _Loaded:
        """Load the network, and find out with a trial batch whatever the driver could not."""
        member, framework = self._member, self._framework
        framework.claim(self._gpu, self._cores)
        loaded = _load(framework, member, self._gpu)
        features = member.features.fitted_to(framework, loaded.network)
        unprobed = self._heads[0].shape is None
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
            self._heads = (_only_head(heads, self._heads[0].task),)
        return loaded


def choose_batch_size(inputs: Sequence[TensorSpec]) -> int:
    values = sum(
        prod(spec.shape) * (_VALUES_PER_INTEGER if spec.dtype in ("int32", "int64") else 1)
        for spec in inputs
    )
    return min(1024, max(8, _BATCH_VALUES // max(1, values)))


def _load(framework: Framework, member: Member, gpu: int | None) -> _Loaded:
    key = (member.network_id, gpu, member.precision)
    if key not in _cache:
        files = member.fetch()
        size = sum(map(len, files.values()))
        while _cache and (
            len(_cache) >= _CACHED_NETWORKS
            or size + sum(each.bytes for each in _cache.values()) > _CACHED_BYTES
        ):
            _cache.popitem(last=False)
            memory.thaw()
        network = framework.load(files, gpu)
        _cache[key] = _Loaded(network, framework.predictor(network, member.precision), size)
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
