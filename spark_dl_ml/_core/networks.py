"""A network that scores, in the process that has its device. It stays loaded for the next task."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from spark_dl_ml._cluster import memory, server
from spark_dl_ml._cluster.rank import Resources
from spark_dl_ml._core.features import Features
from spark_dl_ml._core.framework import Files, Framework, Predict, load_framework
from spark_dl_ml._core.heads import Head
from spark_dl_ml._core.inputs import match_inputs
from spark_dl_ml._data.columns import Arrays, Inputs, TensorSpec, map_inputs
from spark_dl_ml._errors import ConfigError

_CACHED_NETWORKS = 8
_CACHED_BYTES = 1 << 30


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

    @property
    def engine(self) -> str:
        return self.variant or self.framework


@dataclass(frozen=True)
class _Loaded:
    network: Any
    predict: Predict
    bytes: int


_cache: OrderedDict[tuple[str, int | None, str], _Loaded] = OrderedDict()
# A network that has left the cache is not loaded again while a task still uses it.
_alive: WeakValueDictionary[tuple[str, int | None, str], _Loaded] = WeakValueDictionary()


class Network:
    """Calling it calls the named method, so that one stand-in serves for all in another process."""

    def __init__(self, member: Member, gpu: int | None, resources: Resources | None) -> None:
        self._member, self._gpu, self._resources = member, gpu, resources
        self._most_rows: int | None = None

    def __call__(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:
            if self._gpu is not None and (advice := self._framework.explain(error)):
                raise ConfigError(advice) from error
            raise

    def finds_gpu(self) -> bool:
        return self._framework.gpu_count() > 0

    def describe(self, sample: Arrays) -> tuple[tuple[TensorSpec, ...], tuple[Head, ...]]:
        """Its inputs and heads. A trial batch finds out whatever the driver could not."""
        member, framework, network = self._member, self._framework, self._loaded.network
        features = member.features.fitted_to(framework, network)
        unprobed = member.heads[0].shape is None
        known = [
            TensorSpec(columns=columns, shape=shape, dtype=dtype)
            for columns, shape, dtype in zip(
                features.entries, features.shapes or (), features.types or (), strict=False
            )
            if shape is not None and dtype is not None
        ]
        if len(known) == len(features.entries) and not unprobed and not features.preprocess:
            return tuple(known), member.heads
        inputs, heads = match_inputs(framework, network, features, sample)
        return inputs, (_only_head(heads, member.heads[0].task),) if unprobed else member.heads

    def predict(self, inputs: Inputs, rows: int) -> list[tuple[slice, dict[str, np.ndarray]]]:
        """The outputs, in as many parts as the device's memory demands."""
        predict, parts, start = self._loaded.predict, [], 0
        while start < rows:
            part = slice(start, min(rows, start + (self._most_rows or rows)))
            try:
                parts.append((part, predict(map_inputs(itemgetter(part), inputs))))
                start = part.stop
            except Exception as error:
                if part.stop - start == 1 or not self._framework.is_out_of_memory(error):
                    raise
                self._most_rows = (part.stop - start) // 2
        return parts

    @property
    def _framework(self) -> Framework:
        return load_framework(self._member.framework, self._member.variant)

    @cached_property
    def _loaded(self) -> _Loaded:
        if self._resources:
            self._resources.adopt_files()
        # Outside Spark, the framework keeps the threads that this process gave it.
        self._framework.claim(self._gpu, self._resources.cores if self._resources else None)
        if self._gpu is not None:
            # TensorFlow gives its memory back only when its process ends.
            release = server.end if self._framework.sets_up_once else self._framework.release
            server.when_idle(_cache.clear, release)
        return _load(self._framework, self._member, self._gpu)


def _load(framework: Framework, member: Member, gpu: int | None) -> _Loaded:
    key = (member.network_id, gpu, member.precision)
    if (loaded := _alive.get(key)) is None:
        files = member.fetch()
        size = sum(map(len, files.values()))
        while _cache and (
            len(_cache) >= _CACHED_NETWORKS
            or size + sum(each.bytes for each in _cache.values()) > _CACHED_BYTES
        ):
            _cache.popitem(last=False)
            memory.thaw()
        network = framework.load(files, gpu)
        loaded = _Loaded(network, framework.predictor(network, member.precision), size)
        _cache[key] = _alive[key] = loaded
    elif key in _cache:
        _cache.move_to_end(key)
    return loaded


def _only_head(heads: Sequence[Head], task: str) -> Head:
    """The schema was fixed before the network first ran, on this assumption."""
    if len(heads) > 1 or (task == "regression" and heads[0].size > 1):
        raise ConfigError(
            f"The network returns shapes {[list(head.shape or ()) for head in heads]} per row, but "
            "without inputShapes it is taken to have one output, of one value for regression. Set "
            "inputShapes, so that the output columns can be found out before scoring."
        )
    return replace(heads[0], task=task)
