"""Makes a model return the output of one of its layers, for `outputLayer`."""

from collections.abc import Iterator
from functools import wraps
from typing import Any

import keras

from spark_dl_ml._errors import ConfigError, suggest
from spark_dl_ml._keras import forward, internals


def cut_at(network: keras.Model, name: str) -> keras.Model:
    layers = dict(_named(network))
    if name not in layers:
        raise ConfigError(f"outputLayer is {name!r}, which model lacks. {suggest(name, layers)}")
    layer, outputs = layers[name], list[Any]()
    if not forward.has_call(network):  # It only holds its parts, as a VAE does.
        part = next(each for each in network.layers if layer in internals.all_layers(each))
        if part is not layer:
            return cut_at(part, name)
        return part if isinstance(part, keras.Model) else keras.Sequential([part])
    inner, outer = layer.call, network.call

    @wraps(inner)
    def keep(*args: Any, **kwargs: Any) -> Any:
        outputs.append(output := inner(*args, **kwargs))
        return output

    @wraps(outer)
    def answer(*args: Any, **kwargs: Any) -> Any:
        outputs.clear()
        whole = outer(*args, **kwargs)
        if len(outputs) != 1:
            raise ConfigError(
                f"outputLayer {name!r} runs {len(outputs)} times in a call of the model. Name a "
                "layer that runs once, or call it in a predictStep."
            )
        first = keras.tree.flatten(outputs.pop())[0]
        return keras.tree.map_structure(lambda _: first, whole)  # Its outputs keep their names.

    vars(layer)["call"], vars(network)["call"] = keep, answer
    return network


def _named(network: keras.Model) -> Iterator[tuple[str, keras.Layer]]:
    """Yield the layers by the attributes that hold them, and by their own names."""
    held = vars(network) | dict(getattr(network, "named_children", tuple)())  # Torch's are apart.
    yield from ((k, v) for k, v in held.items() if isinstance(v, keras.Layer) and k[0] != "_")
    yield from ((each.name, each) for each in internals.all_layers(network)[:0:-1])
