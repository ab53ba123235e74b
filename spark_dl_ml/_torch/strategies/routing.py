"""Keeps FSDP right for a network that chooses layers by its rows, as a mixture of experts does."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._torch.group import Group
from spark_dl_ml._torch.rollback import rolled_back


def uncalled(network: nn.Module, step: Callable[[], Any]) -> frozenset[str]:
    """Name the layers that a step passes over."""
    left = {module: name for name, module in network.named_modules()}

    def note(module: nn.Module, _: Any) -> None:
        left.pop(module, None)

    with ExitStack() as hooks, rolled_back(network.eval()), torch.no_grad():
        for module in network.modules():
            hooks.enter_context(module.register_forward_pre_hook(note))
        step()
    return frozenset(left.values())


def check_lockstep(units: Sequence[nn.Module], network: nn.Module, group: Group) -> None:
    """Refuse to go on where ranks would gather different units, and so mix their weights."""

    def check(number: int, *_: Any) -> None:
        numbers = torch.zeros(len(units) + 1, dtype=torch.int64)
        numbers[number] = 1
        if group.sum(numbers)[number] != group.world:
            raise ConfigError(
                "strategy 'fsdp' gathers each block on all workers at once, but their rows have "
                "chosen different blocks. Put the alternatives into one nn.ModuleList, or use "
                "strategy 'zero1'."
            )

    for number, unit in enumerate(units):
        unit.register_forward_pre_hook(partial(check, number), prepend=True)
    network.register_forward_hook(partial(check, len(units)), prepend=True)


class GradientUse:
    """Notes which parameters get a gradient on this rank, and has FSDP send zeros for the rest."""

    def __init__(
        self, units: Sequence[nn.Module], network: Any, group: Group, counts: Callable[[], bool]
    ) -> None:
        """`counts` says whether the current backward pass is one of real rows."""
        self._network, self._group, self._counts = network, group, counts
        self._places = {name: place for place, (name, _) in enumerate(network.named_parameters())}
        self._passes, self._real = [0] * len(self._places), [0] * len(self._places)
        self._watched = WeakIdKeyDictionary()
        self._sends_zeros = hasattr(network, "set_reduce_scatter_unused_params")
        if self._sends_zeros:
            network.set_reduce_scatter_unused_params(True)
        for prefix, module in network.named_modules():
            if module is network or module in units:
                module.register_forward_pre_hook(partial(self._watch, prefix))

    def _watch(self, prefix: str, unit: nn.Module, _: Any) -> None:
        """Hook the gathered parameters, which stand in a unit only while it runs."""
        for name, parameter in unit.named_parameters(prefix):
            if parameter.requires_grad and parameter not in self._watched:
                note = partial(self._note, self._places[name])
                self._watched[parameter] = parameter.register_hook(note)

    def _note(self, place: int, _: Tensor) -> None:
        self._passes[place] += 1
        self._real[place] += self._counts()

    def drop_unused(self) -> None:
        """Take the zeros from a parameter that no rank used, so that the optimizer skips it."""
        own = torch.tensor([self._passes, self._real])
        passes, real = self._group.sum(own.clone())
        if not self._sends_zeros and not torch.equal(passes, own[0] * self._group.world):
            raise ConfigError(
                "The workers' rows have used different parameters, as in a mixture of experts. "
                "For that, strategy 'fsdp' needs torch 2.13. Upgrade it, or use strategy 'zero1'."
            )
        for parameter, uses in zip(self._network.parameters(), real.tolist(), strict=True):
            if not uses:
                parameter.grad = None
        self._passes, self._real = [0] * len(self._places), [0] * len(self._places)
