"""Runs one stage's part of a step.

Every stage runs the user's code from its beginning, and so makes masks and the like for itself. The
blocks before its own return NaN at once. Its first block gets what the stage before has sent, and
the call of the next stage's first block ends the run. If anything else crosses a cut, NaN shows it.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._network.seeds import seed_python
from spark_dl_ml._torch import internals, rollback
from spark_dl_ml._torch.training import state
from spark_dl_ml._torch.training.inspection import replace_forward

T = TypeVar("T")


@dataclass(frozen=True)
class Cuts:
    """Where a network is cut into stages. A position is an index into `calls`."""

    calls: tuple[str, ...]
    """The entries of the network's stack of blocks, in the order in which a step calls them."""
    lengths: tuple[int | None, ...]
    """For each call, the length of the tuple that it returns, if it returns one."""
    parameters: dict[str, tuple[int, int]]
    """The first and the last position at which each parameter is needed."""
    starts: tuple[int, ...] = (0,)
    """The position at which each stage begins."""

    def merged(self, stages: int) -> "Cuts":
        """Join stages, as a restart may leave fewer workers."""
        kept = (self.starts[len(self.starts) * index // stages] for index in range(stages))
        return replace(self, starts=tuple(kept))

    def stage_at(self, position: int) -> int:
        return bisect_right(self.starts, position) - 1

    def owner(self, parameter: str) -> int | None:
        """Return the one stage that has a parameter, or None if all have it."""
        if parameter not in self.parameters:
            return None
        first, last = map(self.stage_at, self.parameters[parameter])
        return first if first == last else None


class _Reached(BaseException):
    """Ends a run at the next stage. The user's `except Exception` lets it pass."""


class Stage:
    def __init__(self, network: nn.Module, cuts: Cuts, index: int) -> None:
        self._cuts, self._calls = cuts, [network.get_submodule(name) for name in cuts.calls]
        self._start, self._stop = cuts.starts[index], [*cuts.starts, None][index + 1]
        self.is_last = self._stop is None
        owners = {each: cuts.owner(name) for name, each in network.named_parameters()}
        self.foreign = [each for each, owner in owners.items() if owner not in (None, index)]
        """The parameters that only other stages have."""

    def run(self, step: Callable[[], T], received: Tensor | None, seed: int) -> Tensor | T:
        """Return what to send on, or in the last stage what `step` returns."""
        self._position, self._received, self._seed = 0, received, seed
        seed_python(seed)  # What a step draws for the inputs must hold for the labels too.
        self._reseed()
        with ExitStack() as stack:
            for module in set(self._calls):
                stack.callback(replace_forward(module, partial(self._call, module, module.forward)))
            try:
                result = step()
            except _Reached as reached:
                return reached.args[0]
            finally:
                self._received = None
        self._expect(None)
        return result

    def _call(self, module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        self._expect(module)
        position, given = self._position, first_argument(args, kwargs)
        self._position += 1
        if position == self._stop:
            raise _Reached(given)
        if position == self._start and self._received is not None:
            args, kwargs = with_first(args, kwargs, self._received)
        if position >= self._start:
            result = forward(*args, **kwargs)
        else:
            result, length = _nan_like(given), self._cuts.lengths[position]
            result = result if length is None else (result, *[None] * (length - 1))
        self._reseed()
        return result

    def _expect(self, module: nn.Module | None) -> None:
        if module is not [*self._calls, None][self._position]:
            raise ConfigError(
                "strategy 'pipeline' needs each step to call the same blocks in the same order, "
                "but this one does not. Use strategy 'fsdp' or 'zero1'."
            )

    def _reseed(self) -> None:
        """Make a block's random numbers independent of whether the earlier ones have run."""
        torch.default_generator.manual_seed(self._seed + self._position)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(self._seed + self._position)


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next(iter([*args, *kwargs.values()]), None)


def with_first(
    args: tuple[Any, ...], kwargs: dict[str, Any], values: Tensor
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    first = _overwritten(first_argument(args, kwargs), values)
    return ((first, *args[1:]), kwargs) if args else ((), kwargs | {next(iter(kwargs)): first})


def emptied(parameter: Tensor) -> Tensor:
    """Return what a stage has of another's parameter."""
    return parameter.new_empty(0, *parameter.shape[1:])


def _nan_like(given: Any) -> Tensor:
    given = given if isinstance(given, Tensor) else torch.empty(())
    return torch.full_like(
        given, torch.nan, dtype=None if given.is_floating_point() else torch.float32
    )


def _overwritten(given: Any, received: Tensor) -> Tensor:
    """Put values into the caller's own tensor, which it may add to the block's output."""
    if not isinstance(given, Tensor) or internals.is_view(given) or isinstance(given, nn.Parameter):
        return received.clone()
    given.detach_().data = torch.empty_like(received)
    return given.copy_(received)


Changes = dict[tuple[str, str], Any]
"""New values, by the module's name and the member's."""


def changes(network: nn.Module, before: rollback.Snapshot) -> Changes:
    """Find the buffers and attributes that steps have changed, such as statistics and counters."""
    names, found = {module: name for name, module in network.named_modules()}, Changes()
    for module, member, value in rollback.changes(before):
        if isinstance(value, Tensor) and member in internals.own_buffers(module):
            found[names[module], member] = value.detach().to("cpu", copy=True)
        elif state.is_setting(member, value) and member != "training":
            found[names[module], member] = value
    return found


def merge(by_stage: Sequence[Changes]) -> Changes:
    """Take each from the first stage that has changed it. A later one may have run on NaN."""
    return {key: value for each in reversed(by_stage) for key, value in each.items()}
