"""Lets a `Preprocessor` suit itself to the network that it feeds."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from spark_dl_ml._core.pickling import Pickled, Pickler
from spark_dl_ml._data.preprocessing import Preprocess
from spark_dl_ml._data.preprocessor import Preprocessor
from spark_dl_ml._errors import ConfigError


def adapted(preprocess: Preprocess, load_network: Callable[[], Any]) -> Preprocess:
    """Return `preprocess` as `forNetwork` makes it. That is the same object if none has that."""
    network = cache(load_network)

    def adapt(function: Any) -> Any:
        # Unpacking a large network takes time, so it is done only for those that look at it.
        is_ours = isinstance(function, Preprocessor)
        looks = is_ours and type(function).forNetwork is not Preprocessor.forNetwork
        return function.forNetwork(network()) if looks else function

    given = preprocess.load()
    made = {k: adapt(f) for k, f in given.items()} if isinstance(given, Mapping) else adapt(given)
    if not network.cache_info().misses:
        return preprocess
    return replace(preprocess, load=Pickled(Pickler.dumps(made, "preprocess")))


def for_a_fit(preprocess: Preprocess, network: Any) -> Preprocess:
    """As `adapted`, but refuse one that cannot make a batch."""
    if not (own := adapted(preprocess, lambda: network)).may_pad:
        raise ConfigError(
            "A fit pads its batches, but preprocess says that this network would take padding for "
            "data, as a decoder's classifier does under prompt tuning. For that one, use LoRA."
        )
    return own
