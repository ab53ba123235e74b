"""Where a network is cut, and which stage each of its parts falls to."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate


@dataclass(frozen=True)
class Cuts:
    """A position is an index into `calls`."""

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
