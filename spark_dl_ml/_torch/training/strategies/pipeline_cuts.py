"""Cuts a network on the driver, and makes sure that its stages compute what the whole does."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._torch.rollback import rolled_back, snapshot
from spark_dl_ml._torch.training.inspection import (
    entries,
    has_weights,
    leaves,
    only_the_graph,
    stacks,
)
from spark_dl_ml._torch.training.strategies import pipeline_stage
from spark_dl_ml._torch.training.strategies.pipeline_stage import (
    Cuts,
    Stage,
    emptied,
    first_argument,
    with_first,
)

Results = Callable[[], list[Tensor]]
"""Takes a step on a trial batch, and returns its losses and outputs."""

_ONLY_WAY = (
    "a block's first argument, as with a skip connection around several blocks, or a loss that "
    "adds up theirs"
)


class _CannotCut(Exception):
    """Its message is the reason."""


def find_cuts(network: nn.Module, step: Results, stages: int) -> Cuts:
    try:
        trace = _CallTrace(network)
        for trains in (False, True):
            with _trying(network, trains):
                trace.watch(step)
        cuts = trace.cuts(stages)
        for trains in (False, True):
            _check_graph(network, step, cuts, trains)
            _check_results(network, step, cuts, trains)
    except _CannotCut as reason:
        raise ConfigError(
            f"strategy 'pipeline' cannot cut model, since {reason}. Use strategy 'fsdp'."
        ) from reason.__cause__
    return cuts


class _CallTrace:
    """Notes in which order a step calls the blocks, and at which of them each weight is needed."""

    def __init__(self, network: nn.Module) -> None:
        if (stack := max(stacks(network), key=_size, default=None)) is None:
            raise _CannotCut("it has no blocks in an nn.Sequential or nn.ModuleList")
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
            raise _CannotCut("it calls other blocks in training than in validation")
        for module, count in Counter(self._calls[place] for place in weighted).items():
            if count > 1:
                raise _CannotCut(f"a step calls {self._names[module]!r} {count} times")
        allowed = [place for place in weighted[1:] if self._takes_floats[place]]
        if len(allowed) + 1 < stages:
            raise _CannotCut(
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
                raise _CannotCut(f"one of its blocks calls another, {self._names[module]!r}")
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


def balanced(sizes: Sequence[int], allowed: Sequence[int], stages: int) -> tuple[int, ...]:
    """Choose the stages' starts among the `allowed`, so that the largest is as small as can be."""
    before = [0, *accumulate(sizes)]

    @cache
    def best(start: int, left: int) -> tuple[list[int], tuple[int, ...]]:
        """Return the sizes of the stages from here on, largest first, and their starts."""
        if left == 1:
            return [before[-1] - before[start]], (start,)
        choices = []
        for stop in allowed[bisect_right(allowed, start) : len(allowed) - left + 2]:
            loads, starts = best(stop, left - 1)
            loads = sorted([before[stop] - before[start], *loads], reverse=True)
            choices.append((loads, (start, *starts)))
        return min(choices)

    return best(0, stages)[1]


def _check_graph(network: nn.Module, step: Results, cuts: Cuts, trains: bool) -> None:
    """Cut the graph of a whole step, and see that no gradient would have to go around a cut."""
    reached, entries = list[set[Tensor]](), list[Tensor]()

    def cut_here(module: nn.Module, args: Any, kwargs: Any) -> Any:
        reached.append(leaves(given := first_argument(args, kwargs)))
        entries.append(given.detach().clone().requires_grad_())
        return with_first(args, kwargs, entries[-1])

    with _trying(network, trains), ExitStack() as hooks:
        for block in (network.get_submodule(cuts.calls[start]) for start in cuts.starts[1:]):
            hooks.enter_context(block.register_forward_pre_hook(cut_here, with_kwargs=True))
        results = step()
    names: dict[Tensor, str] = {each: repr(name) for name, each in network.named_parameters()}
    for index, used in enumerate([*reached, leaves(results)]):
        foreign = [*Stage(network, cuts, index).foreign, *entries[: max(index - 1, 0)]]
        for each in filter(used.__contains__, foreign):
            raise _CannotCut(
                f"with cuts before {_first_blocks(cuts)}, stage {index} depends on "
                f"{names.get(each, 'an earlier stage')} by another way than {_ONLY_WAY}"
            )


def _check_results(network: nn.Module, step: Results, cuts: Cuts, trains: bool) -> None:
    """Run the stages in turn, and see that they give what the whole network does."""
    whole, staged = (_in_stages(network, step, each, trains) for each in (cuts.merged(1), cuts))
    if staged.trained != whole.trained or not all(map(_is_close, staged.results, whole.results)):
        raise _CannotCut(
            f"with cuts before {_first_blocks(cuts)}, something passes from one stage to another "
            f"by another way than {_ONLY_WAY}"
        )
    for key, value in whole.changes.items():
        if isinstance(value, Tensor) and not _is_close(staged.changes.get(key), value):
            raise _CannotCut(f"several stages change the buffer {'.'.join(key).lstrip('.')!r}")


def _is_close(found: Any, expected: Tensor) -> bool:
    is_like = isinstance(found, Tensor) and found.shape == expected.shape
    return is_like and torch.allclose(found, expected, rtol=1e-5, atol=1e-7, equal_nan=True)


@dataclass(frozen=True)
class _Outcome:
    results: list[Tensor]
    trained: set[Tensor]
    """The parameters that a backward pass would reach."""
    changes: pipeline_stage.Changes


def _in_stages(network: nn.Module, step: Results, cuts: Cuts, trains: bool) -> _Outcome:
    """Take two steps, as the second may read what another stage has left from the first."""
    passed: list[Any] = [None, None]
    trained, parameters, changes = set[Tensor](), set(network.parameters()), []
    for index in range(len(cuts.starts)):
        stage = Stage(network, cuts, index)
        received = [each.detach().requires_grad_() if index else None for each in passed]
        try:
            with _trying(network, trains), _without(stage.foreign):
                before = snapshot(network)
                passed = [stage.run(step, each, seed=0) for each in received]
                changes.append(pipeline_stage.changes(network, before))
        except Exception as error:
            raise _CannotCut(
                f"with cuts before {_first_blocks(cuts)}, stage {index} does not run without the "
                f"others' weights and results ({summarize(error)})"
            ) from error
        reached = leaves(passed[0])
        trained = (reached & parameters) | (trained if received[0] in reached else set())
    return _Outcome([*passed[0], *passed[1]], trained, pipeline_stage.merge(changes))


def _first_blocks(cuts: Cuts) -> str:
    return " and ".join(repr(cuts.calls[start]) for start in cuts.starts[1:])


@contextmanager
def _trying(network: nn.Module, trains: bool) -> Iterator[None]:
    with rolled_back(network), only_the_graph():
        network.train(trains)
        yield


@contextmanager
def _without(parameters: list[nn.Parameter]) -> Iterator[None]:
    values = [each.data for each in parameters]
    for parameter in parameters:
        parameter.data = emptied(parameter)
    try:
        yield
    finally:
        for parameter, data in zip(parameters, values, strict=True):
            parameter.data = data
