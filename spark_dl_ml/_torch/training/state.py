"""A network's and an optimizer's state as plain values, for checkpoints.

A tensor that may be split among ranks is saved as pieces: its values, and their offset in the
whole. A rank takes from every piece what overlaps its own, so any strategy reads any other's.
"""

from copy import deepcopy
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn, optim

from spark_dl_ml._torch.forward import is_half
from spark_dl_ml._torch.weight_files import StoredTensor

Piece = dict[str, Any]

_PLAIN = (bool, int, float, str)


def write(state: Any, stream: Any) -> None:
    torch.save(state, stream, pickle_module=cloudpickle)


def read(stream: Any) -> Any:
    return torch.load(stream, map_location="cpu", weights_only=False)


def piece_of(tensor: Any, copy: bool = False) -> Piece:
    """Return this rank's piece of a tensor. Unless it is a `copy`, writing to it changes that."""
    offset, values = [0] * tensor.ndim, tensor.detach()
    if hasattr(tensor, "placements"):
        mesh, values = tensor.device_mesh, values.to_local()
        lengths = list(tensor.shape)
        # Layers are split first, along the mesh's last axis, and FSDP cuts up the parts.
        for axis, placement in reversed(list(enumerate(tensor.placements))):
            if (dim := getattr(placement, "dim", None)) is not None:
                lengths[dim] = -(-lengths[dim] // mesh.size(axis))  # As torch.chunk cuts.
                offset[dim] += lengths[dim] * mesh.get_local_rank(axis)
    return {"offset": offset, "values": values.to("cpu", copy=True) if copy else values}


def fill(target: Piece, source: Piece) -> None:
    """Copy the values that two pieces of one tensor have in common."""
    into, origin = target["values"], source["values"]
    for axis, (ours, theirs) in enumerate(zip(target["offset"], source["offset"], strict=True)):
        start = max(ours, theirs)
        length = min(ours + into.shape[axis], theirs + origin.shape[axis]) - start
        if length <= 0:
            return
        into = into.narrow(axis, start - ours, length)
        origin = origin.narrow(axis, start - theirs, length)
    into.copy_(origin)


def read_piece(tensor: Tensor, stored: StoredTensor) -> None:
    """Fill this rank's piece of a tensor from a file, and read only the rows that it has."""
    piece = piece_of(tensor)
    if not tensor.ndim:
        piece["values"].copy_(stored.whole())
    elif piece["values"].numel():
        first = piece["offset"][0]
        for row, values in stored.rows(first, first + len(piece["values"])):
            fill(piece, {"offset": [row, *[0] * (tensor.ndim - 1)], "values": values})


def save_weights(network: nn.Module, copy: bool = False) -> dict[str, Any]:
    extra = {
        name: module.get_extra_state()
        for name, module in network.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }
    return {
        "parameters": {name: piece_of(each, copy) for name, each in network.named_parameters()},
        "buffers": {n: b.to("cpu", copy=True) if copy else b for n, b in network.named_buffers()},
        "extra": deepcopy(extra),
    }


def restore_weights(network: nn.Module, saved: dict[str, Any], device: torch.device) -> None:
    """Load the weights that one part of a checkpoint has."""
    for name, parameter in network.named_parameters():
        if name in saved["parameters"]:
            fill(piece_of(parameter), saved["parameters"][name])
    for name, extra in saved["extra"].items():
        network.get_submodule(name).set_extra_state(extra)
    restore_buffers(network, saved["buffers"], device)


def save_settings(network: nn.Module) -> dict[str, Any]:
    """Save what a callback may have changed: frozen layers, modes, a dropout rate."""
    return {
        "frozen": [name for name, each in network.named_parameters() if not each.requires_grad],
        "attributes": {
            name: {k: v for k, v in vars(module).items() if is_setting(k, v)}
            for name, module in network.named_modules()
        },
    }


def is_setting(name: str, value: object) -> bool:
    return type(value) in _PLAIN and name[0] != "_"


def restore_settings(network: nn.Module, saved: dict[str, Any]) -> None:
    frozen = set(saved["frozen"])
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(name not in frozen)
    for name, module in network.named_modules():
        vars(module).update(saved["attributes"].get(name, {}))


@torch.no_grad()
def restore_buffers(network: nn.Module, saved: dict[str, Tensor], device: torch.device) -> None:
    """Load buffers, also those that a state dict lacks, and those that have grown."""
    for name, value in saved.items():
        path, _, attribute = name.rpartition(".")
        module = network.get_submodule(path)
        buffer = getattr(module, attribute, None)
        if buffer is None or buffer.shape != value.shape or buffer.layout != torch.strided:
            setattr(module, attribute, value.to(device))
        elif not torch.equal(buffer, value.to(buffer.device)):
            buffer.copy_(value)


def save_moments(network: nn.Module, optimizer: optim.Optimizer) -> dict[str, dict[str, Any]]:
    """Save the optimizer's state by parameter: as pieces where it has that one's shape."""
    return {
        name: {
            key: piece_of(value)
            if _is_like(value, parameter) and key != "step"
            else {"as is": value}
            for key, value in optimizer.state[parameter].items()
        }
        for name, parameter in network.named_parameters()
        if parameter in optimizer.state and parameter.numel()
    }


def _is_like(value: Any, parameter: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == parameter.shape and not value.is_sparse


def restore_moments(
    network: nn.Module, optimizer: optim.Optimizer, saved: dict[str, dict[str, Any]]
) -> None:
    """Load the optimizer's state that one part has, for the parameters that this optimizer has."""
    groups = {id(each): group for group in optimizer.param_groups for each in group["params"]}
    for name, parameter in network.named_parameters():
        if (
            (group := groups.get(id(parameter))) is None
            or name not in saved
            or not parameter.numel()
        ):
            continue
        own = optimizer.state[parameter]
        for key, entry in saved[name].items():
            if "offset" in entry:
                if key not in own:
                    # An earlier release kept the moments of a half-precision network in its type.
                    dtype = None if is_half(entry["values"]) else entry["values"].dtype
                    own[key] = torch.zeros_like(parameter, dtype=dtype)
                fill(piece_of(own[key]), entry)
                continue
            own[key] = value = entry["as is"]
            # As torch has it, counters stay on the CPU unless a kernel reads them.
            if isinstance(value, Tensor) and (
                value.ndim or group.get("fused") or group.get("capturable")
            ):
                own[key] = value.to(parameter.device)


def save_groups(optimizer: optim.Optimizer) -> list[dict[str, Any]]:
    """Save the groups' settings, such as the learning rate, but not how the update is run."""
    skipped = ("params", "param_names", "fused", "foreach", "capturable")
    return [
        {k: v for k, v in group.items() if k not in skipped} for group in optimizer.param_groups
    ]


def save_random(device: torch.device) -> dict[str, Tensor]:
    on_gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state()} | on_gpu


def restore_random(saved: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(saved["cpu"])
    if device.type == "cuda" and "cuda" in saved:
        torch.cuda.set_rng_state(saved["cuda"], device)
