"""Named means over all ranks, such as the figures that a user's step reports."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from spark_dl_ml._torch.training.group import Group


class Means:
    """Holds each one's total and mass on the device. Ranks need not have the same names."""

    def __init__(self, group: Group) -> None:
        self._group, self._sums = group, dict[str, Tensor]()

    @property
    def names(self) -> list[str]:
        return list(self._sums)

    def add(self, name: str, mean: Any, mass: Any) -> None:
        mean, mass = (as_number(each, self._group.device) for each in (mean, mass))
        self._sums[name] = self._sums.get(name, 0) + torch.stack([total_of(mean, mass), mass])

    def finish(self) -> dict[str, float]:
        """Return the means over all ranks, and start anew."""
        sums: dict[str, Any] = {}
        for own in self._group.gather(self.save()):
            sums |= {name: np.add(sums.get(name, 0), pair) for name, pair in own.items()}
        self._sums = {}
        return {name: float(total / mass if mass else 0) for name, (total, mass) in sums.items()}

    def save(self) -> dict[str, list[float]]:
        return {name: pair.tolist() for name, pair in self._sums.items()}

    def restore(self, saved: dict[str, list[float]]) -> None:
        place = {"dtype": torch.float64, "device": self._group.device}
        self._sums = {name: torch.tensor(pair, **place) for name, pair in saved.items()}  # type: ignore[arg-type]


def as_number(value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to(device, torch.float64).reshape(())
    return torch.full((), float(value), dtype=torch.float64, device=device)


def total_of(mean: Tensor, mass: Tensor) -> Tensor:
    """Return what a mean was made of. A mean over nothing is NaN, and adds nothing."""
    return torch.where(mass > 0, mean * mass, 0)
