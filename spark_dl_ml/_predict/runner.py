"""Runs one network on Arrow batches: the task prepares them, and a `LoadedNetwork` computes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from math import prod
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
from spark_dl_ml._data.lengths import lengths_in, like_lengths
from spark_dl_ml._errors import ConfigError, DataError, warn
from spark_dl_ml._loader.shuffle_buffer import prefetch
from spark_dl_ml._network.inputs import sample_batch
from spark_dl_ml._predict.loaded_network import LoadedNetwork, NetworkSpec, Signature
from spark_dl_ml._worker import gpus, server
from spark_dl_ml._worker.memory import reusing_memory
from spark_dl_ml._worker.rank import Resources, nothing
from spark_dl_ml._worker.warm import in_warm_process

_BATCH_VALUES = 1 << 17
# An integer is probably an id, which an embedding turns into many values.
_VALUES_PER_INTEGER = 16
_GPU_BATCH_FACTOR = 4
_MOST_INPUT_VALUES = 1 << 24
_OUTPUT_VALUES = 1 << 21
_BATCHES_TO_SORT = 16
_ROWS_TO_REGROUP = 256
_BATCH_TOKENS = 1024
_GPU_BATCH_TOKENS = 8192
# Calling the network costs about as much as this share of a full batch.
_CALL_SHARE = 1 / 32


@dataclass(frozen=True)
class BatchOutput:
    valid: np.ndarray
    """Whether each row of the batch was scored."""
    outputs: dict[Head, np.ndarray]
    """By head, an array of shape (valid rows, values). Empty if no row is valid.

    Where rows differ in length, it is an array of objects, with an array for each. What
    `predictStep` returns is an Arrow array.
    """


@contextmanager
def open_runner(spec: NetworkSpec, resources: Resources | None, turn: int) -> Iterator["Runner"]:
    """Load a network on the right device. Outside Spark `resources` is None; `turn` picks a GPU."""
    if resources is None:
        gpu = _gpu_of_this_process(spec, turn)
        yield Runner(spec, LoadedNetwork(spec, gpu, None), on_gpu=gpu is not None)
        return
    with ExitStack() as stack:
        if usable := resources.usable_gpus(spec.device):
            # One process for each GPU holds the one CUDA context, and one copy of the weights.
            process = in_warm_process(
                LoadedNetwork(replace(spec, fetch=_fetch_from_task), 0, resources),
                purpose=("scoring", spec.framework, spec.variant),
                gpu=usable[turn % len(usable)],
                resources=resources,
                callback=lambda _: spec.fetch(),
                repeatable=True,
            )
            network = stack.enter_context(process)
            if gpus.confirm(network("finds_gpu"), spec.device, spec.engine, warn):
                if spec.variant and spec.features.preprocess:
                    # It runs here, where a Keras op must find its backend and take no GPU.
                    load_framework(spec.framework, spec.variant).claim(None, resources.cores)
                yield Runner(spec, network, on_gpu=True)
                return
    with reusing_memory():
        yield Runner(spec, LoadedNetwork(spec, None, resources), on_gpu=False)


def _gpu_of_this_process(spec: NetworkSpec, turn: int) -> int | None:
    if spec.device == "cpu":
        return None
    count = load_framework(spec.framework, spec.variant).gpu_count()
    return turn % count if gpus.confirm(count > 0, spec.device, spec.engine, nothing) else None


def _fetch_from_task() -> Files:
    return server.caller().ask("files")


class Runner:
    def __init__(self, spec: NetworkSpec, network: Callable[..., Any], on_gpu: bool) -> None:
        self._spec, self._network, self._on_gpu = spec, network, on_gpu
        self._overlaps = on_gpu and spec.gpu_fast_paths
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
        cleaned = clean(batch, self._spec.features.columns, drop_invalid=self._drops)
        valid, scored = np.zeros(len(batch), dtype=bool), []
        pieces: dict[Head, list[np.ndarray]] = {head: [] for head in self._signature.heads}
        for rows, predicted in self._predict(cleaned):
            scored.append(rows)
            for head, own in pieces.items():
                own.append(_by_row(head, predicted[head.key], len(rows)))
        if not scored:
            return BatchOutput(valid, {})
        rows = np.concatenate(scored)
        outputs = {head: _joined(own) for head, own in pieces.items()}
        undecided = np.logical_or.reduce([head.undecided(each) for head, each in outputs.items()])
        if undecided.any() and not self._drops:
            raise DataError(
                "The network returns NaN, or infinity for several classes, so a row has no class. "
                "Scale the features, use 'fp32', or set handleInvalid to 'skip' or 'keep'."
            )
        if undecided.any() or (np.diff(rows) < 0).any():
            order = np.argsort(rows)
            order = order[~undecided[order]]
            rows, outputs = rows[order], {head: each[order] for head, each in outputs.items()}
        valid[np.flatnonzero(cleaned.valid)[rows]] = True
        return BatchOutput(valid, outputs)

    def _describe(self, batch: pa.RecordBatch) -> None:
        features = self._spec.features
        cleaned = clean(batch, features.columns, drop_invalid=self._drops)
        if not len(cleaned.table):
            return
        row_filter = features.preprocess if self._drops else None
        if sample := sample_batch(cleaned.table, features.columns, cleaned.shapes, row_filter):
            self._signature = self._network("describe", sample)
            factor = _GPU_BATCH_FACTOR if self._overlaps else 1
            self._batch_size = self._spec.batch_size or factor * _batch_size(self._signature)

    def _predict(self, cleaned: CleanedRows) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Yield for each call of the network which cleaned rows it got, and what it returned."""
        if not self._signature.inputs:
            return
        cut = self._batches
        if self._signature.per_token:
            cut = self._unpadded_batches
        elif self._padding_is_only_waste(cleaned):
            cut = self._batches_by_length
        batches: Iterator[tuple[np.ndarray, Inputs]] = (
            (rows, assemble_inputs(self._signature.inputs, arrays))
            for rows, arrays in cut(cleaned, self._batch_size)
        )
        for rows, inputs in prefetch(batches) if self._overlaps else batches:
            for part, predicted in self._network("predict", inputs, len(rows)):
                yield rows[part], predicted

    def _padding_is_only_waste(self, cleaned: CleanedRows) -> bool:
        """Whether rows differ in size, and the smallest scores the same beside a larger one."""
        preprocess = self._spec.features.preprocess
        if not preprocess or preprocess.encodes_table or self._spec.step:
            return False
        distinct, rows = np.unique(_sizes(cleaned.table), return_index=True)
        if len(distinct) < 2:
            return False

        def first_outputs(chosen: np.ndarray) -> np.ndarray:
            arrays = preprocess(
                to_arrays(cleaned.table.take(chosen), preprocess.columns, cleaned.shapes)
            )
            inputs = assemble_inputs(self._signature.inputs, arrays)
            (_, predicted), *_ = self._network("predict", inputs, len(chosen))
            return np.concatenate([np.ravel(each[0]) for each in predicted.values()])

        with suppress(Exception):  # It may be too short to be alone. Real errors come again.
            alone, padded = (
                first_outputs(rows[:1]),
                first_outputs(rows[[0, max(1, len(rows) // 4)]]),
            )
            tolerance = 1e-4 if self._spec.precision == "fp32" else 0.03
            return bool(np.abs(alone - padded).max() <= tolerance * np.abs(alone).max())
        return False

    def _batches(self, cleaned: CleanedRows, size: int) -> Iterator[tuple[np.ndarray, Arrays]]:
        for start in range(0, len(cleaned.table), size):
            rows, arrays = self._convert(cleaned.table.slice(start, size), cleaned.shapes)
            if len(rows):
                yield start + rows, arrays

    def _batches_by_length(
        self, cleaned: CleanedRows, size: int
    ) -> Iterator[tuple[np.ndarray, Arrays]]:
        """Batch texts and sequences of like length, as `preprocess` pads them to the longest."""
        order, preprocess = (
            np.argsort(-_sizes(cleaned.table), kind="stable"),
            self._spec.features.preprocess,
        )
        by_size = replace(cleaned, table=cleaned.table.take(order))
        # Batches by tokens have not run on a GPU, so there they are among the fast paths.
        own_choice = not self._spec.batch_size and self._on_gpu == self._overlaps
        if not (padded := preprocess.padded_keys if preprocess and own_choice else []):
            yield from ((order[rows], arrays) for rows, arrays in self._batches(by_size, size))
            return
        # A text's size only hints at its tokens, so several batches are regrouped by their mask.
        most = _GPU_BATCH_TOKENS if self._overlaps else _BATCH_TOKENS
        for rows, arrays in self._batches(by_size, max(size, _ROWS_TO_REGROUP)):
            lengths = lengths_in(arrays[padded[-1]])
            longest = np.argsort(-lengths, kind="stable")
            for group in like_lengths(lengths[longest], most * _CALL_SHARE, most):
                chosen = longest[group]
                yield (
                    order[rows[chosen]],
                    {
                        key: values[chosen, : lengths[chosen[0]]]
                        if key in padded
                        else values[chosen]
                        for key, values in arrays.items()
                    },
                )

    def _unpadded_batches(
        self, cleaned: CleanedRows, size: int
    ) -> Iterator[tuple[np.ndarray, Arrays]]:
        """Preprocess each row alone, so that none is padded to another, and batch equal shapes."""
        singles = self._batches(cleaned, 1)
        while some := list(islice(singles, _BATCHES_TO_SORT * size)):
            by_shape = defaultdict(list)
            for row, arrays in some:
                by_shape[tuple(each.shape for each in arrays.values())].append((row, arrays))
            for alike in by_shape.values():
                for start in range(0, len(alike), size):
                    rows, parts = zip(*alike[start : start + size], strict=True)
                    joined = {
                        key: np.concatenate([part[key] for part in parts]) for key in parts[0]
                    }
                    yield np.concatenate(rows), joined

    def _convert(self, table: pa.Table, shapes: Shapes) -> tuple[np.ndarray, Arrays]:
        columns, preprocess = self._spec.features.columns, self._spec.features.preprocess
        if preprocess and self._drops:
            return preprocess.without_invalid(table, shapes)
        arrays = to_arrays(table, columns, shapes)
        return np.arange(len(table)), preprocess(arrays) if preprocess else arrays


def _sizes(table: pa.Table) -> np.ndarray:
    """Count the bytes of each row's texts, and the items of its lists."""
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns:
        if is_list(column.type):
            sizes += pc.list_value_length(column).fill_null(0).to_numpy()
        elif column.type in (pa.string(), pa.large_string()):
            sizes += pc.binary_length(column).fill_null(0).to_numpy()
    return sizes


def _batch_size(signature: Signature) -> int:
    taken = sum(
        prod(spec.shape) * (_VALUES_PER_INTEGER if spec.dtype in ("int32", "int64") else 1)
        for spec in signature.inputs
    )
    returned = sum(head.size for head in signature.heads)
    usual = min(1024, max(8, _BATCH_VALUES // max(1, taken)))
    return max(1, min(usual, _OUTPUT_VALUES // returned, _MOST_INPUT_VALUES // max(1, taken)))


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
