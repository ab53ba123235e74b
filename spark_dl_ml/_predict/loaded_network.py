"""A network that scores, in the process that has its device. It stays loaded for the next task."""

import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from spark_dl_ml._data.cleaning import REMEDY, Reasons, without_invalid
from spark_dl_ml._data.columns import (
    Arrays,
    Inputs,
    Scaled,
    TensorSpec,
    expanded,
    map_inputs,
    moved,
)
from spark_dl_ml._errors import ConfigError, DataError, InvalidRow
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.framework import (
    Accelerator,
    Device,
    Framework,
    OwnCode,
    Predict,
    load_framework,
)
from spark_dl_ml._network.heads import Head
from spark_dl_ml._network.inputs import InputMatch, match_inputs, output_shapes
from spark_dl_ml._predict.steps import PredictStep
from spark_dl_ml._storage.lazy_files import Files
from spark_dl_ml._worker import memory, server
from spark_dl_ml._worker.rank import Resources

_CACHED_NETWORKS = 8
_CACHED_BYTES = 1 << 30

Scored = tuple[np.ndarray, dict[str, np.ndarray]]
"""The numbers of some rows, and the network's outputs for them."""


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """All that the driver tells a task of one network that scores."""

    framework: str
    variant: str | None
    network_id: str
    fetch: Callable[[], Files]
    features: Features
    heads: tuple[Head, ...]
    batch_size: int | None
    drops_invalid: bool
    explains_invalid: bool = False
    """Whether each invalid row needs its own reason, for `errorCol`."""
    device: str
    precision: str
    step: PredictStep | None = None
    layer: str | None = None
    own_code: OwnCode
    id: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False)
    """The same for all tasks of one transform."""

    @property
    def engine(self) -> str:
        return self.variant or self.framework


@dataclass(frozen=True)
class Signature:
    """The inputs and heads of a network, as a sample batch has confirmed them."""

    inputs: tuple[TensorSpec, ...]
    heads: tuple[Head, ...]
    per_token: bool = False
    """Whether an output is as long as `preprocess` makes an input, padding included."""


@dataclass(frozen=True)
class _CacheEntry:
    network: Any
    predict: Predict
    bytes: int
    accelerator: Accelerator | None
    signatures: dict[object, Signature] = field(default_factory=dict)
    """The latest that a trial has found, for the tasks that follow."""


_cache: OrderedDict[object, _CacheEntry] = OrderedDict()
# A network that has left the cache is not loaded again while a task still uses it.
_alive: WeakValueDictionary[object, _CacheEntry] = WeakValueDictionary()


class LoadedNetwork:
    """A network on its device. Calling it calls the named method, so one RPC stub serves all."""

    def __init__(self, spec: NetworkSpec, gpu: int | None, resources: Resources | None) -> None:
        self._spec, self._gpu, self._resources = spec, gpu, resources
        self._most_rows: int | None = None
        self._needs_full_batches = False

    def __call__(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:
            if self._gpu is not None and (advice := self._device.explain(error)):
                raise ConfigError(advice) from error
            raise

    def finds_gpu(self) -> bool:
        return self._device.gpu_count() > 0

    def describe(self, sample: Arrays) -> Signature:
        """Return the inputs and heads. A sample batch finds out whatever the driver could not."""
        spec, framework, network = self._spec, self._framework, self._loaded.network
        if spec.step:
            inputs = spec.step.match(framework, network, *spec.features.preprocessed(sample))
            return Signature(inputs, spec.heads)
        features = spec.features.fitted_to(framework, network)
        unprobed = spec.heads[0].shape is None
        known = [
            TensorSpec(columns=columns, shape=shape, dtype=dtype)
            for columns, shape, dtype in zip(
                features.entries, features.shapes or (), features.types or (), strict=False
            )
            if shape is not None and dtype is not None
        ]
        if len(known) == len(features.entries) and not unprobed and not features.preprocess:
            return Signature(tuple(known), spec.heads)
        features, sample = features.preprocessed(sample)
        first_fixed = 2 if all(map(features.varies, range(len(features.entries)))) else 1
        arrays = (np.asarray(sample[column.key]) for column in features.columns)
        key = spec.id, *((each.dtype, each.ndim, each.shape[first_fixed:]) for each in arrays)
        if (signature := self._loaded.signatures.get(key)) is None:
            signature = self._try(features, sample)
            self._loaded.signatures.clear()
            self._loaded.signatures[key] = signature
        return signature

    def _try(self, features: Features, sample: Arrays) -> Signature:
        spec, network = self._spec, self._loaded.network
        match = match_inputs(self._framework, network, features, sample, spec.batch_size)
        is_unprobed = spec.heads[0].shape is None
        heads = (_only_head(match.heads, spec.heads[0]),) if is_unprobed else spec.heads
        is_raw = any(head.task == "raw" for head in heads)
        return Signature(match.inputs, heads, is_raw and self._is_per_token(match))

    def predict(self, inputs: Inputs, rows: int) -> tuple[list[Scored], Reasons]:
        """Score a batch, in as many parts as the device's memory and any invalid rows demand."""
        parts, reasons, start = list[Scored](), Reasons(), 0
        while start < rows:
            stop = min(rows, start + (self._most_rows or rows))
            try:
                with self._device.multiplying(self._spec.precision):
                    parts += list(self._predict_valid(inputs, start, stop, reasons))
                start = stop
            except Exception as error:
                if stop - start == 1 or not self._device.is_out_of_memory(error):
                    raise
                self._most_rows = (stop - start) // 2
        return parts, reasons

    def _predict_valid(
        self, inputs: Inputs, start: int, stop: int, reasons: Reasons
    ) -> Iterator[Scored]:
        def predict(rows: Any) -> dict[str, np.ndarray]:
            some = map_inputs(self._expand, map_inputs(itemgetter(rows), inputs))
            return self._predict(some, stop - start)

        rows, spec = np.arange(start, stop), self._spec
        if spec.step and spec.drops_invalid:
            return without_invalid(predict, rows, reasons if spec.explains_invalid else None)
        try:
            return iter([(rows, predict(slice(start, stop)))])
        except InvalidRow as error:
            problem = str(error).rstrip(".")
            raise DataError(f"predictStep met an invalid row. {problem}. {REMEDY}") from error

    def _expand(self, array: Any) -> Any:
        """Scale a `Scaled` on the device, if the framework can. The rest it moves by itself."""
        if isinstance(array, Scaled) and (accelerator := self._loaded.accelerator):
            array = moved(accelerator.put, array)
        return expanded(array)

    def _predict(self, inputs: Inputs, rows: int) -> dict[str, np.ndarray]:
        """Score one part, which is padded for a network that takes one batch size only."""
        predict, full = self._loaded.predict, self._spec.batch_size or rows
        if rows == full or self._most_rows or self._spec.step:
            return predict(inputs)
        if not self._needs_full_batches:
            try:
                outputs = predict(inputs)
                lengths = {each.shape[:1] for each in outputs.values()}
                if (rows,) in lengths or (full,) not in lengths:
                    return outputs
            except Exception as error:
                if self._device.is_out_of_memory(error) or self._device.explain(error):
                    raise
        outputs = predict(map_inputs(itemgetter(np.arange(full) % rows), inputs))
        self._needs_full_batches = True
        return {key: each[:rows] for key, each in outputs.items() if each.ndim}

    def _is_per_token(self, match: InputMatch) -> bool:
        """Whether an output's shape follows an input's length, which is tried one step shorter."""
        usual = {head.key: (match.rows, *(head.shape or ())) for head in match.heads}
        for length in {spec.shape[0] for spec in match.inputs if spec.varies and spec.shape}:
            other = map_inputs(partial(_with_another_length, length), match.batch())
            shapes = output_shapes(self._framework, self._loaded.network, other)
            if shapes and not usual.items() <= shapes.items():
                return True
            # If the network refuses that length, an output with an axis as long is the only sign.
            if not shapes and any(length in shape[1:] for shape in usual.values()):
                return True
        return False

    @property
    def _framework(self) -> Framework:
        return load_framework(self._spec.framework, self._spec.variant)

    @property
    def _device(self) -> Device:
        return self._framework.device

    @cached_property
    def _loaded(self) -> _CacheEntry:
        if self._resources:
            self._resources.adopt_files()
        # Outside Spark, the framework keeps the threads that this process gave it.
        self._device.claim(self._gpu, self._resources.cores if self._resources else None)
        if self._gpu is not None:
            # TensorFlow gives its memory back only when its process ends.
            release = server.end if self._framework.initializes_once else self._device.release
            server.when_idle(_cache.clear, release)
        return _load(self._framework, self._spec, self._gpu)


def _load(framework: Framework, spec: NetworkSpec, gpu: int | None) -> _CacheEntry:
    key = (spec.network_id, gpu, spec.precision, spec.layer, spec.step, spec.own_code)
    if (loaded := _alive.get(key)) is None:
        files = spec.fetch()
        size = sum(map(len, files.values()))
        while _cache and (
            len(_cache) >= _CACHED_NETWORKS
            or size + sum(each.bytes for each in _cache.values()) > _CACHED_BYTES
        ):
            _cache.popitem(last=False)
            memory.unfreeze()
        network = framework.load(files, gpu)
        network = framework.cut_at(network, spec.layer) if spec.layer else network
        network = framework.as_scored(network, spec.own_code)
        make = partial(spec.step.predictor, framework) if spec.step else framework.predictor
        accelerator = None if gpu is None else framework.device.accelerator(gpu)
        loaded = _CacheEntry(network, make(network, spec.precision), size, accelerator)
        _cache[key] = _alive[key] = loaded
    elif key in _cache:
        _cache.move_to_end(key)
    return loaded


def _with_another_length(length: int, array: np.ndarray) -> np.ndarray:
    steps = np.arange(length - 1) if length > 1 else [0, 0]
    return array.take(steps, axis=1) if array.shape[1:2] == (length,) else array


def _only_head(heads: Sequence[Head], assumed: Head) -> Head:
    """Return the single head that the driver assumed when it fixed the schema, or refuse."""
    if assumed.is_layer:
        return replace(heads[0], is_layer=True)
    if len(heads) > 1 or (assumed.task == "regression" and heads[0].size > 1):
        raise ConfigError(
            f"The network returns shapes {[list(head.shape or ()) for head in heads]} per row, but "
            "without inputShapes it is taken to have one output, of one value for regression. Set "
            "inputShapes, so that the output columns can be found out before scoring."
        )
    return replace(heads[0], task=assumed.task)
