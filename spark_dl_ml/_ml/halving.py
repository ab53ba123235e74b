"""Successive halving: which candidates train on, and how far. It knows nothing of Spark."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar


class Trial(Protocol):
    @property
    def rank_score(self) -> float | None:
        """A score of which greater is better. None once it has failed."""

    @property
    def has_ended(self) -> bool: ...


C = TypeVar("C", bound=Trial)


def halve(
    trials: Sequence[C],
    train: Callable[[list[C], int | None], None],
    min_epochs: int,
    factor: float,
) -> C | None:
    """Return the trained winner, unless all fail. `train` goes to an epoch, or to the end."""
    alive, dropped, epoch = list(trials), list[C](), min_epochs
    while alive:
        train([each for each in alive if not each.has_ended], epoch if len(alive) > 1 else None)
        sound = [each for each in alive if each.rank_score is not None]
        ranked = sorted(sound, key=lambda each: each.rank_score or 0, reverse=True)
        if ranked and all(each.has_ended for each in ranked):
            return ranked[0]
        kept = max(1, min(len(alive) - 1, math.ceil(len(alive) / factor)))
        # Candidates that differ only in when they stop are tied until the first of them does.
        kept += sum(each.rank_score == ranked[kept - 1].rank_score for each in ranked[kept:])
        alive, dropped = ranked[:kept], ranked[kept:] + dropped
        if not alive:  # The best of those that were dropped last gets another chance.
            alive, dropped = dropped[:1], dropped[1:]
        epoch = math.ceil(epoch * factor)
    return None
