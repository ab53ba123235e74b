"""The buffers and attributes that steps change, such as running statistics and counters.

Each is taken from the first stage that has changed it. A later one may have run that code on NaN.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spark_dl_ml._torch import internals, rollback, state

Changes = dict[tuple[str, str], Any]
"""New values, by the module's name and the member's."""


def changes(network: nn.Module, before: rollback.Snapshot) -> Changes:
    names, found = {module: name for name, module in network.named_modules()}, Changes()
    for module, member, value in rollback.changes(before):
        if isinstance(value, Tensor) and member in internals.own_buffers(module):
            found[names[module], member] = value.detach().to("cpu", copy=True)
        elif state.is_setting(member, value) and member != "training":
            found[names[module], member] = value
    return found


def merge(by_stage: Sequence[Changes]) -> Changes:
    return {key: value for each in reversed(by_stage) for key, value in each.items()}


def apply(network: nn.Module, merged: Changes, device: torch.device) -> None:
    for (module, member), value in merged.items():
        if isinstance(value, Tensor):
            state.restore_buffers(network.get_submodule(module), {member: value}, device)
        else:
            setattr(network.get_submodule(module), member, value)
