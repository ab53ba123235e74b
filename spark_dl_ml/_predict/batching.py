"""Cuts the rows to score into batches for the network, and runs `preprocess` on them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from math import prod

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_dl_ml._data.arrays import is_list, to_arrays
from spark_dl_ml._data.cleaning import CleanedRows, Reasons, renumbered
from spark_dl_ml._data.collator import lengths_in, like_lengths
from spark_dl_ml._data.columns import Arrays, Shapes, concatenated
from spark_dl_ml._data.prefetching import in_threads
from spark_dl_ml._predict.loaded_network import NetworkSpec, Signature

_MOST_INPUT_VALUES = 1 << 24
_OUTPUT_VALUES = 1 << 21
_BATCHES_TO_SORT = 16
# Calling the network costs about as much as this share of a full batch.
_CALL_SHARE = 1 / 32

Converted = tuple[np.ndarray, Arrays]
"""The numbers of some cleaned rows, and their arrays."""

Cut = Callable[[CleanedRows, int, Reasons], Iterator[Converted]]
"""A way to cut rows into batches of about a given size. It notes invalid rows in the reasons."""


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

    def rows_to_return(self, signature: Signature, batch_size: int) -> int:
        """Count the rows, in whole batches, whose outputs are still small."""
        width = sum(head.size for head in signature.heads)
        return batch_size * max(1, _OUTPUT_VALUES // (batch_size * width))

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


class Batcher:
    """Each of its public methods is a `Cut`."""

    def __init__(self, spec: NetworkSpec, cores: int, on_gpu: bool) -> None:
        self._spec, self.sizes = spec, _ON_GPU if on_gpu else _ON_CPU
        preprocess = spec.features.preprocess
        self._threads = cores if preprocess and preprocess.is_thread_safe else 1

    def in_order(
        self, cleaned: CleanedRows, size: int, reasons: Reasons, order: np.ndarray | None = None
    ) -> Iterator[Converted]:
        """Convert so many rows at a time, as they come or in this `order`."""
        table = cleaned.table if order is None else cleaned.table.take(order)
        numbers = np.arange(len(table)) if order is None else order

        def convert(start: int) -> list[Converted]:
            own, refused = numbers[start : start + size], Reasons()
            groups = self._convert(table.slice(start, size), cleaned.shapes, refused)
            reasons.update(renumbered(refused, own))
            return [(own[rows], arrays) for rows, arrays in groups]

        starts = range(0, len(table), size)
        return chain.from_iterable(in_threads(convert, starts, min(self._threads, len(starts))))

    def by_length(self, cleaned: CleanedRows, size: int, reasons: Reasons) -> Iterator[Converted]:
        """Put rows of like length together, and cut off the padding that all of them have."""
        order = np.argsort(-row_lengths(cleaned.table), kind="stable")
        preprocess = self._spec.features.preprocess
        if not (padded := preprocess and not self._spec.batch_size and preprocess.padded_keys):
            yield from self.in_order(cleaned, size, reasons, order)
            return
        # A text's size only hints at its tokens, so several batches are regrouped by their mask.
        most, size = self.sizes.tokens, max(size, self.sizes.regrouped_rows)
        for rows, arrays in self.in_order(cleaned, size, reasons, order):
            lengths = lengths_in(arrays[padded[-1]])
            longest = np.argsort(-lengths, kind="stable")
            for group in like_lengths(lengths[longest], most * _CALL_SHARE, most):
                chosen = longest[group]
                trimmed = {k: v[:, : lengths[chosen[0]]] for k, v in arrays.items() if k in padded}
                yield rows[chosen], {key: each[chosen] for key, each in (arrays | trimmed).items()}

    def unpadded(self, cleaned: CleanedRows, size: int, reasons: Reasons) -> Iterator[Converted]:
        """Preprocess each row alone, so that none is padded to another, and batch equal shapes."""
        singles = self.in_order(cleaned, 1, reasons)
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
        if preprocess and self._spec.drops_invalid:
            wanted = reasons if self._spec.explains_invalid else None
            return list(preprocess.without_invalid(table, shapes, wanted))
        arrays = to_arrays(table, columns, shapes)
        return [(np.arange(len(table)), preprocess(arrays) if preprocess else arrays)]


def row_lengths(table: pa.Table) -> np.ndarray:
    """Count the bytes of each row's texts and files, and the items of its lists."""
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns:
        if is_list(column.type):
            sizes += pc.list_value_length(column).fill_null(0).to_numpy()
        elif column.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            sizes += pc.binary_length(column).fill_null(0).to_numpy()
    return sizes
