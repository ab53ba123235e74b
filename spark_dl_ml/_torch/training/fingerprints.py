"""Describes networks and torch's other objects, for the identity of a checkpoint."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from spark_dl_ml._data.columns import Inputs
from spark_dl_ml._torch import internals
from spark_dl_ml._torch.forward import Forward
from spark_dl_ml._torch.rollback import members, rolled_back
from spark_dl_ml._torch.training.buffers import hold_frozen_statistics
from spark_dl_ml._torch.training.half_precision import as_stored
from spark_dl_ml._torch.training.optimizers import TorchOptimizerSpec
from spark_dl_ml._train.fingerprints import attributes


def outline(network: nn.Module) -> list[str]:
    layers = [
        f"{name} {type(module).__name__} {module.p if internals.is_dropout(module) else ''}"
        for name, module in network.named_modules()
    ]
    return layers + [f"{name} {list(each.shape)}" for name, each in network.named_parameters()]


def settings_of(value: object) -> Any:
    if isinstance(value, Tensor):
        return _tensor(value)
    if not isinstance(value, nn.Module):
        return vars(value) if isinstance(value, TorchOptimizerSpec) else None
    # Without a trial call, a metric's sums and a normalization's statistics are known as state.
    state = {(each, name) for each in value.modules() for name in getattr(each, "_defaults", ())}
    norms = (each for each in value.modules() if internals.is_norm(each))
    return _modules(
        value, state | {(each, name) for each in norms for name in internals.own_buffers(each)}
    )


def network_settings(network: nn.Module, inputs: Inputs) -> Any:
    with rolled_back(network) as state, torch.no_grad(), suppress(Exception):
        hold_frozen_statistics(network.train())
        Forward(network)(_twice(inputs))  # BatchNorm takes no single row.
    return _modules(network, state)


def trainable_weights(network: nn.Module) -> Iterator[np.ndarray]:
    weights = (each for each in network.parameters() if each.requires_grad and not is_lazy(each))
    return (_tensor(as_stored(each).detach()) for each in weights)


def _twice(inputs: Any) -> Any:
    if isinstance(inputs, dict):
        return dict(zip(inputs, _twice(inputs.values()), strict=True))
    return [each.repeat(2, axis=0) if len(each) == 1 else each for each in inputs]


def _modules(network: nn.Module, state: set[tuple[nn.Module, str]]) -> list[Any]:
    def fixed(module: nn.Module) -> dict[str, Any]:
        shown = {*attributes(module), *internals.own_buffers(module).keys()} - {"training"}
        pairs = members(module).items()
        return {name: v for name, v in pairs if name in shown and (module, name) not in state}

    return [
        (name, _code(module), fixed(module), dict(module.named_parameters(recurse=False)))
        for name, module in network.named_modules()
    ]


def _code(module: nn.Module) -> Any:
    if isinstance(module, torch.jit.ScriptModule):
        return module.original_name
    return module.code if isinstance(module, torch.fx.GraphModule) else type(module)


def _tensor(tensor: Tensor) -> Any:
    if is_lazy(tensor):
        return "lazy"
    if tensor.requires_grad or tensor.is_meta:
        return list(tensor.shape)
    tensor = as_stored(tensor)
    values = (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
