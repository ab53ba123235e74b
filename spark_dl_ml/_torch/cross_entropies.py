"""Watches the user's code call cross-entropy, to learn how many tokens its mean is over."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class CrossEntropy:
    result: Tensor
    count: Tensor | None
    """The targets that are not ignored, or the sum of their classes' weights. None if soft."""
    targets: int
    is_mean: bool
    is_weighted: bool


class CrossEntropies(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[CrossEntropy] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (functional.cross_entropy, functional.nll_loss):
            self._calls.append(_describe(result, *args, **(kwargs or {})))
        return result

    def behind(self, loss: Tensor, may_be_derived: bool) -> CrossEntropy | None:
        """Return the only call, if `loss` is its mean or, where allowed, made from it."""
        if len(self._calls) != 1 or (call := self._calls[0]).count is None:
            return None
        return call if may_be_derived or (call.is_mean and call.result is loss) else None


def _describe(
    result: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> CrossEntropy:
    is_mean, count = reduction == "mean", None
    if not target.is_floating_point():
        counts = target != ignore_index
        weighed = (
            weight[target.long() * counts] * counts if is_mean and weight is not None else counts
        )
        count = weighed.detach().sum()
    return CrossEntropy(result, count, target.numel(), is_mean, is_mean and weight is not None)
