"""Successive halving: which candidates train on, and how far. It knows nothing of Spark."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar


class Contender(Protocol):
    @property
    def merit(self) -> float | None:
        """Greater is better. None once it has failed."""

    @property
    def has_ended(self) -> bool: ...


C = TypeVar("C", bound=Contender)


def halve(
    contenders: Sequence[C],
    train: Callable[[list[C], int | None], None],
    min_epochs: int,
    factor: float,
) -> C | None:
    """The winner, trained to its end, unless all fail. `train` goes to an epoch, or to the end."""
    alive, benched, epoch = list(contenders), list[C](), min_epochs
    while alive:
        train([each for each in alive if not each.has_ended], epoch if len(alive) > 1 else None)
        sound = [each for each in alive if each.merit is not None]
        ranked = sorted(sound, key=lambda each: each.merit or 0, reverse=True)
        if ranked and all(each.has_ended for each in ranked):
            return ranked[0]
        kept = max(1, min(len(alive) - 1, math.ceil(len(alive) / factor)))
        # Candidates that differ only in when they stop are tied until the first of them does.
        kept += sum(each.merit == ranked[kept - 1].merit for each in ranked[kept:])
        alive, benched = ranked[:kept], ranked[kept:] + benched
        if not alive:  # The best of those that were dropped last gets another chance.
            alive, benched = benched[:1], benched[1:]
        epoch = math.ceil(epoch * factor)
    return None
