"""A network's and an optimizer's state as plain values, for checkpoints."""

from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn, optim

_PLAIN = (bool, int, float, str)


def write(state: Any, stream: Any) -> None:
    torch.save(state, stream, pickle_module=cloudpickle)


def read(stream: Any) -> Any:
    return torch.load(stream, map_location="cpu", weights_only=False)


def outline(network: nn.Module) -> list[str]:
    layers = [f"{name} {type(module).__name__}" for name, module in network.named_modules()]
    return layers + [f"{name} {list(each.shape)}" for name, each in network.named_parameters()]


def copy_of_weights(network: nn.Module) -> dict[str, Any]:
    return {
        name: value.to("cpu", copy=True) if isinstance(value, Tensor) else value
        for name, value in network.state_dict().items()
    }


def save_settings(network: nn.Module) -> dict[str, Any]:
    """What a callback may have changed: frozen layers, modes, a dropout rate."""
    return {
        "frozen": [name for name, each in network.named_parameters() if not each.requires_grad],
        "attributes": {
            name: {k: v for k, v in vars(module).items() if type(v) in _PLAIN and k[0] != "_"}
            for name, module in network.named_modules()
        },
    }


def restore_settings(network: nn.Module, saved: dict[str, Any]) -> None:
    frozen = set(saved["frozen"])
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(name not in frozen)
    for name, module in network.named_modules():
        vars(module).update(saved["attributes"].get(name, {}))


@torch.no_grad()
def restore_buffers(network: nn.Module, saved: dict[str, Tensor], device: torch.device) -> None:
    """Unlike a state dict, they include those that are not persistent, and may have grown."""
    for name, value in saved.items():
        path, _, attribute = name.rpartition(".")
        module = network.get_submodule(path)
        buffer = getattr(module, attribute, None)
        if buffer is None or buffer.shape != value.shape or buffer.layout != torch.strided:
            setattr(module, attribute, value.to(device))
        elif not torch.equal(buffer, value.to(buffer.device)):
            buffer.copy_(value)


def restore_optimizer(optimizer: optim.Optimizer, saved: dict[str, Any], settings: bool) -> None:
    """With or without the `settings` of its groups, such as the learning rate."""
    groups = list(optimizer.param_groups)
    optimizer.load_state_dict(saved)
    # Loading makes new dicts, but a scheduler or a callback may hold the old ones.
    for held, loaded in zip(groups, optimizer.param_groups, strict=True):
        held.update(loaded if settings else {})
    optimizer.param_groups[:] = groups


def save_random(device: torch.device) -> dict[str, Tensor]:
    on_gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state()} | on_gpu


def restore_random(saved: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(saved["cpu"])
    if device.type == "cuda" and "cuda" in saved:
        torch.cuda.set_rng_state(saved["cuda"], device)
