"""Sums, scales and clips gradients of which each rank has only some."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from spark_dl_ml._torch import state
from spark_dl_ml._torch.gradients import scale_down
from spark_dl_ml._torch.group import Group


class SplitGradients:
    are_dense = True

    def __init__(
        self, copies: Mapping[nn.Parameter, int], group: Group, add_up: Callable[[], None]
    ) -> None:
        """`copies` says for each parameter how many ranks have the same piece as this one."""
        self._copies, self._group, self._add_up = copies, group, add_up

    def overlapping(self) -> AbstractContextManager[None]:
        return nullcontext()

    def __call__(self) -> None:
        self._add_up()

    def scale(self, factor: Tensor) -> None:
        for values, _ in self._pieces():
            values.mul_(factor.to(values.device))

    def clip(self, max_norm: float) -> None:
        pieces = self._pieces()
        squares = [torch.linalg.vector_norm(values).double() ** 2 / n for values, n in pieces]
        own = torch.stack(squares).sum().cpu() if pieces else torch.zeros((), dtype=torch.float64)
        norm = self._group.sum(own).sqrt().float()
        if pieces:
            scale_down([values for values, _ in pieces], norm, max_norm)

    def _pieces(self) -> list[tuple[Tensor, int]]:
        return [
            (state.piece_of(parameter.grad)["values"], copies)
            for parameter, copies in self._copies.items()
            if parameter.grad is not None
        ]
