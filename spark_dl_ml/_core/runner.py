"""Runs one network on Arrow batches: the task prepares them, and a `Network` computes."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa

from spark_dl_ml._cluster import gpus, server
from spark_dl_ml._cluster.rank import Resources, nothing
from spark_dl_ml._cluster.warm import in_warm_process
from spark_dl_ml._core.framework import Files, load_framework
from spark_dl_ml._core.heads import Head
from spark_dl_ml._core.inputs import trial_sample
from spark_dl_ml._core.networks import Member, Network
from spark_dl_ml._data.arrays import to_arrays
from spark_dl_ml._data.cleaning import Cleaned, clean
from spark_dl_ml._data.columns import Arrays, Inputs, Shapes, TensorSpec, assemble_inputs
from spark_dl_ml._data.windows import ahead

_BATCH_VALUES = 1 << 17
# An integer is probably an id, which an embedding turns into many values.
_VALUES_PER_INTEGER = 16
_GPU_BATCH_FACTOR = 4


@dataclass(frozen=True)
class Run:
    valid: np.ndarray
    """For each row of the batch."""
    outputs: dict[Head, np.ndarray]
    """Of shape (valid rows, values), in the member's order. Empty if no row is valid."""


@contextmanager
def open_runner(
    member: Member, resources: Resources | None, turn: int
) -> Iterator[Callable[[pa.RecordBatch], Run]]:
    """`resources` is None outside Spark. With no GPU assigned, one is taken by `turn`."""
    if resources is None:
        gpu = _gpu_of_this_process(member, turn)
        yield _Runner(member, Network(member, gpu, None), gpu is not None and member.gpu_fast_paths)
        return
    with ExitStack() as stack:
        if usable := resources.usable_gpus(member.device):
            # One process for each GPU holds the one CUDA context, and one copy of the weights.
            process = in_warm_process(
                Network(replace(member, fetch=_fetch_from_task), 0, resources),
                purpose=("scoring", member.framework, member.variant),
                gpu=usable[turn % len(usable)],
                resources=resources,
                callback=lambda _: member.fetch(),
                repeatable=True,
            )
            network = stack.enter_context(process)
            if gpus.confirm(network("finds_gpu"), member.device, member.engine, warnings.warn):
                if member.variant and member.features.preprocess:
                    # It runs here, where a Keras op must find its backend and take no GPU.
                    load_framework(member.framework, member.variant).claim(None, resources.cores)
                yield _Runner(member, network, overlaps=member.gpu_fast_paths)
                return
    yield _Runner(member, Network(member, None, resources), overlaps=False)


def _gpu_of_this_process(member: Member, turn: int) -> int | None:
    if member.device == "cpu":
        return None
    count = load_framework(member.framework, member.variant).gpu_count()
    return turn % count if gpus.confirm(count > 0, member.device, member.engine, nothing) else None


def _fetch_from_task() -> Files:
    return server.caller().ask("files")


class _Runner:
    def __init__(self, member: Member, network: Callable[..., Any], overlaps: bool) -> None:
        self._member, self._network, self._overlaps = member, network, overlaps
        self._inputs: tuple[TensorSpec, ...] = ()
        self._heads, self._drops = member.heads, member.drops_invalid

    def __call__(self, batch: pa.RecordBatch) -> Run:
        features = self._member.features
        cleaned = clean(batch, features.columns, drop_invalid=self._drops)
        if not self._inputs and len(cleaned.table):
            sieve = features.preprocess if self._drops else None
            if sample := trial_sample(cleaned.table, features.columns, cleaned.shapes, sieve):
                self._inputs, self._heads = self._network("describe", sample)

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
        if not self._inputs:
            return
        factor = _GPU_BATCH_FACTOR if self._overlaps else 1
        size = self._member.batch_size or factor * choose_batch_size(self._inputs)
        batches = self._batches(cleaned, size)
        for rows, inputs in ahead(batches) if self._overlaps else batches:
            for part, predicted in self._network("predict", inputs, len(rows)):
                yield rows[part], predicted

    def _batches(self, cleaned: Cleaned, size: int) -> Iterator[tuple[np.ndarray, Inputs]]:
        for start in range(0, len(cleaned.table), size):
            rows, arrays = self._convert(cleaned.table.slice(start, size), cleaned.shapes)
            if len(rows):
                yield start + rows, assemble_inputs(self._inputs, arrays)

    def _convert(self, table: pa.Table, shapes: Shapes) -> tuple[np.ndarray, Arrays]:
        columns, preprocess = self._member.features.columns, self._member.features.preprocess
        if preprocess and self._drops:
            return preprocess.without_invalid(table, shapes)
        arrays = to_arrays(table, columns, shapes)
        return np.arange(len(table)), preprocess(arrays) if preprocess else arrays


def choose_batch_size(inputs: Sequence[TensorSpec]) -> int:
    values = sum(
        prod(spec.shape) * (_VALUES_PER_INTEGER if spec.dtype in ("int32", "int64") else 1)
        for spec in inputs
    )
    return min(1024, max(8, _BATCH_VALUES // max(1, values)))
