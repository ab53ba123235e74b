"""FSDP2: each rank holds a slice of every parameter, and gathers one block at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn, optim
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.utils.weak import WeakIdKeyDictionary

from spark_dl_ml._data.collator import Batch
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._torch.rollback import rolled_back
from spark_dl_ml._torch.training import state
from spark_dl_ml._torch.training.gradients import Gradients
from spark_dl_ml._torch.training.group import Group
from spark_dl_ml._torch.training.inspection import blocks, stacks
from spark_dl_ml._torch.training.strategies.ddp import TrialStep
from spark_dl_ml._torch.training.strategies.split import (
    DTensorStrategy,
    copy_if_view,
    disable_rnn_flattening,
    refuse_layerdrop,
)
from spark_dl_ml._train.config import TrainConfig
from spark_dl_ml._train.trainer import TrainSetup

_LARGE_LAYER = 1 << 22


class Fsdp(DTensorStrategy):
    param = "strategy 'fsdp'"

    @classmethod
    def check(cls, network: nn.Module, config: TrainConfig) -> None:
        super().check(network, config)
        for name, parameter in network.named_parameters():
            if not parameter.ndim:
                raise ConfigError(f"{cls.param} cannot split {name!r}. Give it the shape (1,).")
        refuse_layerdrop(network, cls.param)
        if len(types := {str(p.dtype) for p in network.parameters() if p.requires_grad}) > 1:
            raise ConfigError(f"{cls.param} needs weights of one type, not {sorted(types)}.")

    @staticmethod
    def plan(network: nn.Module, setup: TrainSetup, step: TrialStep, batch: Batch) -> set[str]:
        """Name the layers that a single row does not pass through."""
        uncalled = {module: name for name, module in network.named_modules()}

        def note(module: nn.Module, _: Any) -> None:
            uncalled.pop(module, None)

        with ExitStack() as hooks, rolled_back(network.eval()), torch.no_grad():
            for module in network.modules():
                hooks.enter_context(module.register_forward_pre_hook(note))
            step(setup.example)
        return set(uncalled.values())

    def _place(self) -> None:
        self._shard(self._mesh(self._group.world))

    def _shard(self, mesh: DeviceMesh) -> None:
        if torch.__version__ < "2.7" and not self._group.on_gpu:
            raise ConfigError("On CPUs, strategy 'fsdp' needs torch 2.7. Use 'pipeline'.")
        trained = (each.dtype for each in self._network.parameters() if each.requires_grad)
        self.loss_factor = _divisor(mesh, next(trained, torch.float32))
        offloads = self._config.parallelism.cpu_offload
        policy = CPUOffloadPolicy(pin_memory=self._group.on_gpu) if offloads else OffloadPolicy()
        for parameter in self._network.parameters():
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
        disable_rnn_flattening(self._network)
        # Each call takes only its own block to the device, so the whole never has to fit there.
        units = list(_units(self._network, self._plan))
        for unit in [*units, self._network]:
            unit.register_forward_hook(copy_if_view)
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, offload_policy=policy)
        self._network.register_forward_hook(_reshard_unless_training)
        _check_lockstep(units, self._network, self._group)
        self._use = _GradientUse(units, self._network, self._group, lambda: self.has_real_rows)

    def gradients(self, optimizer: optim.Optimizer) -> Gradients:
        return self._gradients(self._use.drop_unused)  # The backward pass has summed them.


def _divisor(mesh: DeviceMesh, dtype: torch.dtype) -> int:
    """See what FSDP divides the sum of gradients by: the ranks, but 1 with torch 2.7 on CPUs."""
    layer = nn.Linear(1, mesh.size(), bias=False, device=mesh.device_type, dtype=dtype)
    ones = layer.weight.new_ones(1, 1)
    fully_shard(layer, mesh=mesh)
    layer(ones).sum().backward()
    return round(mesh.size() / state.piece_of(layer.weight.grad)["values"].item())


def _reshard_unless_training(network: nn.Module, inputs: object, output: object) -> None:
    """Before 2.8, torch leaves the root gathered after validation, and we would save that."""
    if not torch.is_grad_enabled():
        cast(FSDPModule, network).reshard()


def _units(network: nn.Module, uncalled: set[str]) -> Iterator[nn.Module]:
    """Yield what FSDP gathers at once: blocks and large layers that share no parameter.

    A container with a block that is `uncalled` holds alternatives, which stay with the whole.
    """

    def count(module: nn.Module) -> Counter[int]:
        return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))

    skipped = set(map(network.get_submodule, uncalled))
    choices = [each for each in stacks(network) if skipped.intersection(blocks(each))]
    found = [block for each in stacks(network) if each not in choices for block in blocks(each)]
    # Attention uses its Linear without calling it.
    attention = (each for each in network.modules() if isinstance(each, nn.MultiheadAttention))
    hosts = [*found, *choices, *attention]
    covered = {id(module) for host in hosts for module in host.modules()} | {id(network)}
    for module in network.modules():
        is_large = isinstance(module, nn.Linear) and module.weight.numel() >= _LARGE_LAYER
        if is_large and id(module) not in covered:
            found.append(module)
    uses = count(network)
    return (unit for unit in found if all(uses[key] == n for key, n in count(unit).items()))


def _check_lockstep(units: Sequence[nn.Module], network: nn.Module, group: Group) -> None:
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


class _GradientUse:
    """Notes which parameters get a gradient on this rank, and has FSDP send zeros for the rest."""

    def __init__(
        self, units: Sequence[nn.Module], network: Any, group: Group, is_real: Callable[[], bool]
    ) -> None:
        """`is_real` says whether the current backward pass is one of real rows."""
        self._network, self._group, self._is_real = network, group, is_real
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
        self._real[place] += self._is_real()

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
