"""Runs one network on Arrow batches: the task prepares them, and a `LoadedNetwork` computes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from queue import SimpleQueue
from typing import Any

import numpy as np
import pyarrow as pa

from spark_dl_ml._data.cleaning import CleanedRows, Reasons, clean, renumbered
from spark_dl_ml._data.columns import Arrays, Shape, assemble_inputs
from spark_dl_ml._data.prefetching import prefetch
from spark_dl_ml._errors import ConfigError, DataError, warn
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.framework import load_framework
from spark_dl_ml._network.heads import Head
from spark_dl_ml._network.inputs import sample_batch
from spark_dl_ml._predict.batching import Batcher, Converted, Cut, row_lengths
from spark_dl_ml._predict.loaded_network import LoadedNetwork, NetworkSpec, Scored, Signature
from spark_dl_ml._predict.steps import numbers_in
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._worker import gpus, server
from spark_dl_ml._worker.memory import reusing_memory
from spark_dl_ml._worker.processes import in_warm_process
from spark_dl_ml._worker.rank import Resources, nothing, physical_cores

_NO_CLASS = "The network returns NaN, or infinity for several classes, so a row has no class."
_TRIED_ALONE = 9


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
                    load_framework(spec.framework, spec.variant).device.claim(None, resources.cores)
                # One batch is prepared and handed over while the network works on another.
                stubs = [network, stack.enter_context(connect())]
                yield Runner(spec, stubs, max(resources.cores, resources.gpu_cores), on_gpu=True)
                return
    with reusing_memory():
        yield Runner(spec, [LoadedNetwork(spec, None, resources)], resources.cores, on_gpu=False)


def _gpu_of_this_process(spec: NetworkSpec, turn: int) -> int | None:
    if spec.device == "cpu":
        return None
    count = load_framework(spec.framework, spec.variant).device.gpu_count()
    return turn % count if gpus.confirm(count > 0, spec.device, spec.engine, nothing) else None


def _fetch_from_task() -> Files:
    return server.caller().ask("files")


class Runner:
    def __init__(
        self, spec: NetworkSpec, stubs: list[Callable[..., Any]], cores: int, on_gpu: bool
    ) -> None:
        """Each of `stubs` calls the network, for one thread at a time."""
        self.calls_at_once = len(stubs)
        self._spec, self._on_gpu = spec, on_gpu
        self._batcher = Batcher(spec, cores, on_gpu)
        self._idle_stubs = SimpleQueue[Callable[..., Any]]()
        for stub in stubs:
            self._idle_stubs.put(stub)
        self._signature = Signature((), spec.heads)  # It has inputs once a valid row has come.
        self._batch_size = 1

    def rows_at_once(self, batch: pa.RecordBatch) -> int:
        """Choose how many of these rows a call should get, for their outputs to stay small."""
        if not self._signature.inputs:
            self._describe(batch)
        if not self._signature.inputs:
            return len(batch)
        return self._batcher.sizes.rows_to_return(self._signature, self._batch_size)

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
        reasons |= renumbered(later, places)
        if not scored:
            return BatchOutput(valid, {}, reasons)
        rows = np.concatenate(scored)
        outputs = {head: _joined(own) for head, own in pieces.items()}
        no_class = np.logical_or.reduce([head.lacks_class(each) for head, each in outputs.items()])
        if no_class.any() and not self._spec.drops_invalid:
            raise DataError(
                f"{_NO_CLASS} Scale the features, use 'fp32', or set handleInvalid to 'skip' or "
                "'keep'."
            )
        reasons |= dict.fromkeys(places[rows[no_class]].tolist(), _NO_CLASS)
        if no_class.any() or (np.diff(rows) < 0).any():
            order = np.argsort(rows)
            order = order[~no_class[order]]
            rows = rows[order]
            outputs = {head: _take(each, order) for head, each in outputs.items()}
        valid[places[rows]] = True
        return BatchOutput(valid, outputs, reasons)

    def _clean(self, batch: pa.RecordBatch, reasons: Reasons | None = None) -> CleanedRows:
        features, drops = self._spec.features, self._spec.drops_invalid
        sizes = _row_sizes(features) if drops else None
        return clean(batch, features.columns, drop_invalid=drops, sizes=sizes, reasons=reasons)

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
        row_filter = features.preprocess if self._spec.drops_invalid else None
        if sample := sample_batch(cleaned.table, features.columns, cleaned.shapes, row_filter):
            self._signature = self._network("describe", sample)
            usual = self._batcher.sizes.rows_for(self._signature)
            self._batch_size = self._spec.batch_size or usual

    def _predict(self, cleaned: CleanedRows, reasons: Reasons) -> Iterator[Scored]:
        """Yield for each call of the network which cleaned rows it got, and what it returned."""
        cut = self._choose_cut(cleaned)
        batches = (
            (rows, assemble_inputs(self._signature.inputs, arrays))
            for rows, arrays in cut(cleaned, self._batch_size, reasons)
        )
        for rows, inputs in prefetch(batches) if self._on_gpu else batches:
            parts, refused = self._network("predict", inputs, len(rows))
            reasons.update(renumbered(refused, rows))
            yield from ((rows[part], predicted) for part, predicted in parts)

    def _choose_cut(self, cleaned: CleanedRows) -> Cut:
        """Sort rows by length where that saves padding, and pad none where padding would count."""
        batcher, preprocess = self._batcher, self._spec.features.preprocess
        if preprocess is None or not self._signature.inputs or len(cleaned.table) < 2:
            return batcher.in_order
        if self._signature.per_token or not preprocess.may_pad:
            return batcher.unpadded
        if preprocess.is_row_wise or all(map(pa.types.is_primitive, cleaned.table.schema.types)):
            return batcher.in_order
        # Rounding alone can change a generated text, so only numbers can be compared.
        if self._spec.step and not self._spec.step.returns_numbers:
            return batcher.by_length
        singles = self._singles_by_size(cleaned)
        for place, (row, single) in enumerate(singles[:-1]):
            longer, _ = singles[(place + len(singles)) // 2]
            with suppress(Exception):  # The row may be too short. A real error will come again.
                ((_, pair),) = batcher.in_order(cleaned, 2, Reasons(), np.append(row, longer))
                return batcher.unpadded if self._sees_padding(single, pair) else batcher.by_length
        return batcher.in_order

    def _singles_by_size(self, cleaned: CleanedRows) -> list[Converted]:
        """Preprocess a few rows each alone, and return one of each shape, the smallest first.

        A row's stored size only hints at that shape: texts of one size differ in their tokens.
        """
        order = np.argsort(row_lengths(cleaned.table), kind="stable")
        tried = order[np.unique(np.linspace(0, len(order) - 1, _TRIED_ALONE, dtype=int))]
        by_shape: dict[tuple[Shape, ...], Converted] = {}
        with suppress(Exception):  # A function may take no single row.
            for row, arrays in self._batcher.in_order(cleaned, 1, Reasons(), tried):
                by_shape.setdefault(tuple(each.shape for each in arrays.values()), (row, arrays))
        return [by_shape[each] for each in sorted(by_shape, key=lambda s: sum(map(prod, s)))]

    def _sees_padding(self, single: Arrays, pair: Arrays) -> bool:
        """Whether a single row scores otherwise as the first of a pair, in which it is padded."""

        def first_output(arrays: Arrays, count: int) -> np.ndarray:
            inputs = assemble_inputs(self._signature.inputs, arrays)
            ((_, predicted), *_), _ = self._network("predict", inputs, count)
            firsts = (_by_row(h, predicted[h.key], count)[:1] for h in self._signature.heads)
            return np.concatenate([numbers for each in firsts for numbers in numbers_in(each)])

        alone, padded = first_output(single, 1), first_output(pair, 2)
        if alone.shape != padded.shape:
            return True
        is_exact = self._spec.precision in (("fp32",) if self._on_gpu else ("fp32", "auto"))
        tolerance = 1e-4 if is_exact else 0.03
        return bool((np.abs(alone - padded) > tolerance * np.abs(alone).max(initial=0)).any())


def _row_sizes(features: Features) -> dict[str, int]:
    """Find how many values each array and Vector must have, as far as the inputs' shapes say."""
    sizes, shapes = {}, () if features.preprocess else features.shapes or ()
    for columns, shape in zip(features.entries, shapes, strict=False):
        wide = [each for each in columns if each.kind != "scalar"]
        if shape is not None and len(wide) == 1:
            sizes[wide[0].key] = prod(shape) - (len(columns) - 1)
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


def _take(output: Any, rows: np.ndarray) -> Any:
    return output.take(rows) if isinstance(output, pa.Array) else output[rows]


def _joined(pieces: list[Any]) -> Any:
    if isinstance(pieces[0], pa.Array):
        return pa.concat_arrays(pieces)
    if len({piece.shape[1] for piece in pieces}) == 1:
        return np.concatenate(pieces)
    return np.fromiter((row for piece in pieces for row in piece), object)
