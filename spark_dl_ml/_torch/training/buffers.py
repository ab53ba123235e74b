"""What BatchNorm and other buffers need when a batch is spread over ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from spark_dl_ml._torch import internals
from spark_dl_ml._torch.training.group import Group


@torch.no_grad()
def unify_buffers(network: nn.Module, group: Group, share: float) -> None:
    """Average running statistics by each rank's `share` of the rows; take the rest from rank 0."""
    if group.world == 1:
        return
    for module in network.modules():
        if _is_frozen_norm(module) and not module.training:
            continue
        for name, buffer in module.named_buffers(recurse=False):
            if internals.is_norm(module) and module.training and name.startswith("running_"):
                group.sum(buffer.mul_(share))
            elif buffer.layout == torch.strided:
                shared = buffer.contiguous()
                group.broadcast(shared)
                if shared is not buffer and buffer.stride().count(0) == 0:
                    buffer.copy_(shared)


def hold_frozen_statistics(network: nn.Module) -> None:
    """Put normalizations with frozen weights in eval mode, so that their statistics stay too."""
    for module in filter(_is_frozen_norm, network.modules()):
        module.eval()


def _is_frozen_norm(module: nn.Module) -> bool:
    if not internals.is_norm(module) or not (module.affine and module.track_running_stats):
        return False
    return not any(parameter.requires_grad for parameter in module.parameters())


@contextmanager
def discarding_statistics(network: nn.Module) -> Iterator[None]:
    """Let running statistics be copies for a block, and throw those away."""
    layers = [m for m in network.modules() if internals.is_norm(m) and m.training]
    held = [(m, name, each) for m in layers for name, each in m.named_buffers(recurse=False)]
    for module, name, buffer in held:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in held:
            setattr(module, name, buffer)


@contextmanager
def allowing_single_row(network: nn.Module) -> Iterator[None]:
    """Have BatchNorm use its running statistics for a single value, which has no variance."""
    paused: list[nn.Module] = []

    def pause(module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        if module.training and inputs[0].numel() == module.num_features:
            paused.append(module.eval())

    layers = [module for module in network.modules() if internals.is_batch_norm(module)]
    hooks = [layer.register_forward_pre_hook(pause) for layer in layers]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for module in paused:
            module.train()
