"""Runs one network on Arrow batches: the task prepares them, and a `LoadedNetwork` computes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from math import prod
from queue import SimpleQueue
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_dl_ml._core.framework import Files, load_framework
from spark_dl_ml._core.heads import Head
from spark_dl_ml._data.arrays import to_arrays
from spark_dl_ml._data.arrow_types import is_list
from spark_dl_ml._data.cleaning import CleanedRows, clean
from spark_dl_ml._data.columns import Arrays, Inputs, Shapes, assemble_inputs
from spark_dl_ml._data.invalid_rows import Reasons
from spark_dl_ml._data.lengths import lengths_in, like_lengths
from spark_dl_ml._data.scaled import concatenated
from spark_dl_ml._errors import ConfigError, DataError, warn
from spark_dl_ml._loader.prefetching import in_threads, prefetch
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.inputs import sample_batch
from spark_dl_ml._predict.loaded_network import LoadedNetwork, NetworkSpec, Scored, Signature
from spark_dl_ml._worker import gpus, server
from spark_dl_ml._worker.memory import reusing_memory
from spark_dl_ml._worker.rank import Resources, nothing, physical_cores
from spark_dl_ml._worker.warm import in_warm_process

_MOST_INPUT_VALUES = 1 << 24
_OUTPUT_VALUES = 1 << 21
_BATCHES_TO_SORT = 16
# Calling the network costs about as much as this share of a full batch.
_CALL_SHARE = 1 / 32
_UNDECIDED = "The network returns NaN, or infinity for several classes, so a row has no class."

Converted = tuple[np.ndarray, Arrays]
"""The numbers of some cleaned rows, and their arrays."""


@dataclass(frozen=True, kw_only=True)
class _BatchSizes:
    """How much a call of the network gets, on one kind of device."""

    values: int
    values_per_integer: int
    """An integer is probably an id, which an embedding turns into many values."""
    most_rows: int
    tokens: int
    regrouped_rows: int
    """The rows among which those of like length are found."""

    def rows_for(self, signature: Signature) -> int:
        weights = dict.fromkeys(("int32", "int64"), self.values_per_integer)
        taken = max(1, sum(prod(s.shape) * weights.get(s.dtype, 1) for s in signature.inputs))
        returned = sum(head.size for head in signature.heads)
        usual = min(self.most_rows, max(8, self.values // taken))
        return max(1, min(usual, _OUTPUT_VALUES // returned, _MOST_INPUT_VALUES // taken))


_ON_CPU = _BatchSizes(
    values=1 << 17, values_per_integer=16, most_rows=1024, tokens=1024, regrouped_rows=256
)
_ON_GPU = _BatchSizes(
    values=1 << 24, values_per_integer=512, most_rows=8192, tokens=16384, regrouped_rows=2048
)


@dataclass(frozen=True)
class BatchOutput:
    valid: np.ndarray
    """Whether each row of the batch was scored."""
    outputs: dict[Head, np.ndarray]
    """By head, an array of shape (valid rows, values). Empty if no row is valid.

    Where rows differ in length, it is an array of objects, with an array for each. What
    `predictStep` returns is an Arrow array.
    """
    reasons: Reasons


@contextmanager
def open_runner(spec: NetworkSpec, resources: Resources | None, turn: int) -> Iterator["Runner"]:
    """Load a network on the right device. Outside Spark `resources` is None; `turn` picks a GPU."""
    if resources is None:
        gpu = _gpu_of_this_process(spec, turn)
        yield Runner(spec, [LoadedNetwork(spec, gpu, None)], physical_cores(), gpu is not None)
        return
    with ExitStack() as stack:
        if usable := resources.usable_gpus(spec.device):
            # One process for each GPU holds the one CUDA context, and one copy of the weights.
            connect = partial(
                in_warm_process,
                LoadedNetwork(replace(spec, fetch=_fetch_from_task), 0, resources),
                purpose=("scoring", spec.framework, spec.variant),
                gpu=usable[turn % len(usable)],
                resources=resources,
                callback=lambda _: spec.fetch(),
                repeatable=True,
            )
            network = stack.enter_context(connect())
            if gpus.confirm(network("finds_gpu"), spec.device, spec.engine, warn):
                if spec.variant and spec.features.preprocess:
                    # It runs here, where a Keras op must find its backend and take no GPU.
                    load_framework(spec.framework, spec.variant).claim(None, resources.cores)
                # One batch is prepared and handed over while the network works on another.
                stubs = [network, stack.enter_context(connect())]
                yield Runner(spec, stubs, max(resources.cores, resources.gpu_cores), on_gpu=True)
                return
    with reusing_memory():
        yield Runner(spec, [LoadedNetwork(spec, None, resources)], resources.cores, on_gpu=False)


def _gpu_of_this_process(spec: NetworkSpec, turn: int) -> int | None:
    if spec.device == "cpu":
        return None
    count = load_framework(spec.framework, spec.variant).gpu_count()
    return turn % count if gpus.confirm(count > 0, spec.device, spec.engine, nothing) else None


def _fetch_from_task() -> Files:
    return server.caller().ask("files")


class Runner:
    def __init__(
        self, spec: NetworkSpec, stubs: list[Callable[..., Any]], cores: int, on_gpu: bool
    ) -> None:
        """Each of `stubs` calls the network, for one thread at a time."""
        self._spec, self._on_gpu, self.calls_at_once = spec, on_gpu, len(stubs)
        self._sizes, self._idle_stubs = _ON_GPU if on_gpu else _ON_CPU, SimpleQueue[Any]()
        for stub in stubs:
            self._idle_stubs.put(stub)
        preprocess = spec.features.preprocess
        self._threads = cores if preprocess and preprocess.is_thread_safe else 1
        self._signature, self._drops = Signature((), spec.heads), spec.drops_invalid
        self._batch_size = 1

    def rows_at_once(self, batch: pa.RecordBatch) -> int:
        """Choose how many of these rows a call should get, for their outputs to stay small."""
        if not self._signature.inputs:
            self._describe(batch)
        if not self._signature.inputs:
            return len(batch)
        width = sum(head.size for head in self._signature.heads)
        return self._batch_size * max(1, _OUTPUT_VALUES // (self._batch_size * width))

    def __call__(self, batch: pa.RecordBatch) -> BatchOutput:
        reasons = Reasons()
        cleaned = self._clean(batch, reasons if self._spec.explains_invalid else None)
        places, valid, scored = np.flatnonzero(cleaned.valid), np.zeros(len(batch), dtype=bool), []
        later = Reasons()  # By the rows' numbers in the cleaned table.
        pieces: dict[Head, list[np.ndarray]] = {head: [] for head in self._signature.heads}
        for rows, predicted in self._predict(cleaned, later):
            scored.append(rows)
            for head, own in pieces.items():
                own.append(_by_row(head, predicted[head.key], len(rows)))
        reasons |= _renumbered(later, places)
        if not scored:
            return BatchOutput(valid, {}, reasons)
        rows = np.concatenate(scored)
        outputs = {head: _joined(own) for head, own in pieces.items()}
        undecided = np.logical_or.reduce([head.undecided(each) for head, each in outputs.items()])
        if undecided.any() and not self._drops:
            raise DataError(
                f"{_UNDECIDED} Scale the features, use 'fp32', or set handleInvalid to 'skip' or "
                "'keep'."
            )
        reasons |= dict.fromkeys(places[rows[undecided]].tolist(), _UNDECIDED)
        if undecided.any() or (np.diff(rows) < 0).any():
            order = np.argsort(rows)
            order = order[~undecided[order]]
            rows, outputs = rows[order], {head: each[order] for head, each in outputs.items()}
        valid[places[rows]] = True
        return BatchOutput(valid, outputs, reasons)

    def _clean(self, batch: pa.RecordBatch, reasons: Reasons | None = None) -> CleanedRows:
        features = self._spec.features
        sizes = _row_sizes(features) if self._drops else None
        return clean(
            batch, features.columns, drop_invalid=self._drops, sizes=sizes, reasons=reasons
        )

    def _network(self, method: str, *arguments: Any) -> Any:
        stub = self._idle_stubs.get()
        try:
            return stub(method, *arguments)
        finally:
            self._idle_stubs.put(stub)

    def _describe(self, batch: pa.RecordBatch) -> None:
        features, cleaned = self._spec.features, self._clean(batch)
        if not len(cleaned.table):
            return
        row_filter = features.preprocess if self._drops else None
        if sample := sample_batch(cleaned.table, features.columns, cleaned.shapes, row_filter):
            self._signature = self._network("describe", sample)
            self._batch_size = self._spec.batch_size or self._sizes.rows_for(self._signature)

    def _predict(self, cleaned: CleanedRows, reasons: Reasons) -> Iterator[Scored]:
        """Yield for each call of the network which cleaned rows it got, and what it returned."""
        cut: Callable[[CleanedRows, int, Reasons], Iterator[Converted]] = self._batches
        preprocess = self._spec.features.preprocess
        if self._signature.per_token or (preprocess and not preprocess.may_pad):
            cut = self._unpadded_batches
        elif self._signature.inputs and (is_seen := self._sees_padding(cleaned)) is not None:
            cut = self._unpadded_batches if is_seen else self._batches_by_length
        batches: Iterator[tuple[np.ndarray, Inputs]] = (
            (rows, assemble_inputs(self._signature.inputs, arrays))
            for rows, arrays in cut(cleaned, self._batch_size, reasons)
        )
        for rows, inputs in prefetch(batches) if self._on_gpu else batches:
            parts, refused = self._network("predict", inputs, len(rows))
            reasons.update(_renumbered(refused, rows))
            yield from ((rows[part], predicted) for part, predicted in parts)

    def _sees_padding(self, cleaned: CleanedRows) -> bool | None:
        """Whether the smallest row scores otherwise beside a larger one. None if not tried."""
        preprocess = self._spec.features.preprocess
        if not preprocess or preprocess.is_row_wise or self._spec.step:
            return None
        distinct, rows = np.unique(_sizes(cleaned.table), return_index=True)
        if len(distinct) < 2:
            return None

        def first_outputs(chosen: np.ndarray) -> np.ndarray:
            arrays = preprocess(
                to_arrays(cleaned.table.take(chosen), preprocess.columns, cleaned.shapes)
            )
            inputs = assemble_inputs(self._signature.inputs, arrays)
            ((_, predicted), *_), _ = self._network("predict", inputs, len(chosen))
            return np.concatenate([np.ravel(each[0]) for each in predicted.values()])

        with suppress(Exception):  # It may be too short to be alone. Real errors come again.
            alone, padded = (
                first_outputs(rows[:1]),
                first_outputs(rows[[0, max(1, len(rows) // 4)]]),
            )
            tolerance = 1e-4 if self._spec.precision == "fp32" else 0.03
            return bool(np.abs(alone - padded).max() > tolerance * np.abs(alone).max())
        return None

    def _batches(
        self, cleaned: CleanedRows, size: int, reasons: Reasons, order: np.ndarray | None = None
    ) -> Iterator[Converted]:
        """Convert so many rows at a time, as they come or in this `order`."""
        table = cleaned.table if order is None else cleaned.table.take(order)
        numbers = np.arange(len(table)) if order is None else order

        def convert(start: int) -> list[Converted]:
            own, refused = numbers[start : start + size], Reasons()
            groups = self._convert(table.slice(start, size), cleaned.shapes, refused)
            reasons.update(_renumbered(refused, own))
            return [(own[rows], arrays) for rows, arrays in groups]

        starts = range(0, len(table), size)
        return chain.from_iterable(in_threads(convert, starts, min(self._threads, len(starts))))

    def _batches_by_length(
        self, cleaned: CleanedRows, size: int, reasons: Reasons
    ) -> Iterator[Converted]:
        order = np.argsort(-_sizes(cleaned.table), kind="stable")
        preprocess = self._spec.features.preprocess
        if not (padded := preprocess and not self._spec.batch_size and preprocess.padded_keys):
            yield from self._batches(cleaned, size, reasons, order)
            return
        # A text's size only hints at its tokens, so several batches are regrouped by their mask.
        most, size = self._sizes.tokens, max(size, self._sizes.regrouped_rows)
        for rows, arrays in self._batches(cleaned, size, reasons, order):
            lengths = lengths_in(arrays[padded[-1]])
            longest = np.argsort(-lengths, kind="stable")
            for group in like_lengths(lengths[longest], most * _CALL_SHARE, most):
                chosen = longest[group]
                yield (
                    rows[chosen],
                    {
                        key: values[chosen, : lengths[chosen[0]]]
                        if key in padded
                        else values[chosen]
                        for key, values in arrays.items()
                    },
                )

    def _unpadded_batches(
        self, cleaned: CleanedRows, size: int, reasons: Reasons
    ) -> Iterator[Converted]:
        """Preprocess each row alone, so that none is padded to another, and batch equal shapes."""
        singles = self._batches(cleaned, 1, reasons)
        while some := list(islice(singles, _BATCHES_TO_SORT * size)):
            by_shape = defaultdict(list)
            for row, arrays in some:
                by_shape[tuple(each.shape for each in arrays.values())].append((row, arrays))
            for alike in by_shape.values():
                for start in range(0, len(alike), size):
                    rows, parts = zip(*alike[start : start + size], strict=True)
                    joined = {key: concatenated([part[key] for part in parts]) for key in parts[0]}
                    yield np.concatenate(rows), joined

    def _convert(self, table: pa.Table, shapes: Shapes, reasons: Reasons) -> list[Converted]:
        columns, preprocess = self._spec.features.columns, self._spec.features.preprocess
        if preprocess and self._drops:
            wanted = reasons if self._spec.explains_invalid else None
            return list(preprocess.without_invalid(table, shapes, wanted))
        arrays = to_arrays(table, columns, shapes)
        return [(np.arange(len(table)), preprocess(arrays) if preprocess else arrays)]


def _renumbered(reasons: Reasons, numbers: np.ndarray) -> Reasons:
    return {int(numbers[row]): reason for row, reason in reasons.items()}


def _row_sizes(features: Features) -> dict[str, int]:
    """Find how many values each array and Vector must have, as far as the inputs' shapes say."""
    sizes, shapes = {}, () if features.preprocess else features.shapes or ()
    for columns, shape in zip(features.entries, shapes, strict=False):
        wide = [each for each in columns if each.kind != "scalar"]
        if shape is not None and len(wide) == 1:
            sizes[wide[0].key] = prod(shape) - (len(columns) - 1)
    return sizes


def _sizes(table: pa.Table) -> np.ndarray:
    """Count the bytes of each row's texts, and the items of its lists."""
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns:
        if is_list(column.type):
            sizes += pc.list_value_length(column).fill_null(0).to_numpy()
        elif column.type in (pa.string(), pa.large_string()):
            sizes += pc.binary_length(column).fill_null(0).to_numpy()
    return sizes


def _by_row(head: Head, output: Any, rows: int) -> Any:
    """Flatten an output to (rows, values), also if a single row has lost its batch axis."""
    if head.data_type is not None:
        return output
    has_rows = rows == 1 or output.shape[:1] == (rows,)
    if not has_rows or (head.task != "raw" and output.size != rows * head.size):
        raise ConfigError(
            f"For {rows} rows the network returned shape {list(output.shape)}, but task "
            f"{head.task!r} was set up for {list(head.shape or ())} per row. Only 'raw' takes "
            "outputs of varying length, and every task needs one for each row."
        )
    flat = output.reshape(rows, -1)
    return flat.astype(np.float32, copy=False) if head.task == "raw" else flat


def _joined(pieces: list[Any]) -> Any:
    if isinstance(pieces[0], pa.Array):
        return pa.concat_arrays(pieces)
    if len({piece.shape[1] for piece in pieces}) == 1:
        return np.concatenate(pieces)
    return np.fromiter((row for piece in pieces for row in piece), object)
