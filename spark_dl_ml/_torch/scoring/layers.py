"""Makes a network return the output of one of its layers, for `outputLayer`."""

from typing import Any

import torch
from torch import nn

from spark_dl_ml._errors import ConfigError, suggest
from spark_dl_ml._torch import internals
from spark_dl_ml._torch.packing import is_captured


def cut_at(network: nn.Module, name: str) -> nn.Module:
    layers = {name: layer for name, layer in network.named_modules() if name}
    if name not in layers:
        raise ConfigError(f"outputLayer is {name!r}, which model lacks. {suggest(name, layers)}")
    layer, outputs = layers[name], list[torch.Tensor]()
    if type(network).forward is nn.Module.forward:  # It only holds its parts, as two towers do.
        part, _, rest = name.partition(".")
        return cut_at(network.get_submodule(part), rest) if rest else layer
    if is_captured(layer) or is_captured(network):
        raise ConfigError("outputLayer cannot look into TorchScript or an exported program.")

    def keep(_: nn.Module, __: Any, output: Any) -> None:
        tensors = [each for each in internals.tree_leaves(output) if torch.is_tensor(each)]
        outputs.append(tensors[0].clone())  # The next layer may overwrite it.

    def answer(*_: Any) -> torch.Tensor:
        if len(outputs) != 1:
            raise ConfigError(
                f"outputLayer {name!r} runs {len(outputs)} times in a call of the model. Name a "
                "layer that runs once, or call it in a predictStep."
            )
        return outputs.pop()

    network.register_forward_pre_hook(lambda *_: outputs.clear())
    layer.register_forward_hook(keep)
    network.register_forward_hook(answer)
    return network
