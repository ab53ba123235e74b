"""Watches a step call a network's modules, and chooses the cuts from that."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from spark_dl_ml._torch.blocks import entries, has_weights, stacks
from spark_dl_ml._torch.pipeline.cuts import Cuts, balanced
from spark_dl_ml._torch.pipeline.stage import first_argument


class CannotCut(Exception):
    """Its message is the reason."""


class CallTrace:
    def __init__(self, network: nn.Module) -> None:
        if (stack := max(stacks(network), key=_size, default=None)) is None:
            raise CannotCut("it has no blocks in an nn.Sequential or nn.ModuleList")
        self._network, self._entries = network, set(entries(stack))
        self._names = {module: name for name, module in network.named_modules()}
        self._orders = set[tuple[nn.Module, ...]]()
        self._positions = defaultdict[nn.Module, set[int]](set)

    def watch(self, step: Callable[[], object]) -> None:
        self._calls, self._takes_floats = list[nn.Module](), list[bool]()
        self._lengths, self._in_entry, self._outside = list[int | None](), False, set[nn.Module]()
        with ExitStack() as hooks:
            for module in self._names:
                hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
            for module in self._entries:
                hooks.enter_context(module.register_forward_hook(self._leave))
            step()
        self._orders.add(tuple(self._calls))
        for module in self._outside:  # The later stages run it too, on their way to their blocks.
            self._positions[module].add(len(self._calls) - 1)

    def cuts(self, stages: int) -> Cuts:
        weighted = [place for place, module in enumerate(self._calls) if has_weights(module)]
        if len(self._orders) > 1:
            raise CannotCut("it calls other blocks in training than in validation")
        for module, count in Counter(self._calls[place] for place in weighted).items():
            if count > 1:
                raise CannotCut(f"a step calls {self._names[module]!r} {count} times")
        allowed = [place for place in weighted[1:] if self._takes_floats[place]]
        if len(allowed) + 1 < stages:
            raise CannotCut(
                f"numWorkers is {stages}, but its blocks make at most {len(allowed) + 1} stage(s), "
                "of which each but the first must begin with one that takes a tensor of floats"
            )
        needed, sizes = defaultdict[Tensor, set[int]](set), [0] * len(self._calls)
        for module, name in self._names.items():
            for parameter in module.parameters(recurse=False):
                needed[parameter] |= self._positions_of(name)
        spans = {each: (min(at), max(at)) for each, at in needed.items() if each.ndim}
        for parameter, (first, last) in spans.items():
            sizes[first] += parameter.nbytes * (first == last)
        return Cuts(
            calls=tuple(self._names[module] for module in self._calls),
            lengths=tuple(self._lengths),
            parameters={n: spans[p] for n, p in self._network.named_parameters() if p in spans},
            starts=balanced(sizes, allowed, stages),
        )

    def _positions_of(self, name: str) -> set[int]:
        """A module that is never called counts as part of its parent."""
        found = self._positions.get(self._network.get_submodule(name))
        if found or not name:
            return found or {0, len(self._calls) - 1}
        return self._positions_of(name.rpartition(".")[0])

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module in self._entries:
            if self._in_entry:
                raise CannotCut(f"one of its blocks calls another, {self._names[module]!r}")
            first, self._in_entry = first_argument(args, kwargs), True
            self._calls.append(module)
            self._takes_floats.append(isinstance(first, Tensor) and first.is_floating_point())
        self._positions[module].add(max(len(self._calls) - 1, 0))
        if not self._in_entry:
            self._outside.add(module)

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        self._in_entry = False
        self._lengths.append(len(output) if isinstance(output, tuple | list) else None)


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())
