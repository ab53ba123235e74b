"""Notes the results of the sigmoids and softmaxes that run, in Python or in TorchScript."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from spark_dl_ml._core.heads import Link
from spark_dl_ml._network.links import Activations

_LINKS: dict[str, Link] = {
    **dict.fromkeys(("softmax", "sigmoid", "hardsigmoid"), "probabilities"),
    **dict.fromkeys(("log_softmax", "log_sigmoid_forward"), "log_probabilities"),
}
_ARITHMETIC = (
    *("add", "mul", "div", "rsub", "mean", "sum", "maximum", "minimum", "amax", "clamp"),
    *("cat", "stack", "view", "select", "slice", "squeeze", "unsqueeze"),
)


@contextmanager
def recording() -> Iterator[Activations]:
    with _Recorder() as recorder:
        yield recorder.activations


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.activations = Activations(torch.clone)  # The network may scale one in place.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0].strip("_")
        if name in _LINKS:
            tensor = result if isinstance(result, torch.Tensor) else result[0]
            if not tensor.is_nested:
                self.activations.note(tensor, _LINKS[name])
        elif name in _ARITHMETIC and isinstance(result, torch.Tensor) and not result.is_nested:
            operands = args[0] if name in ("cat", "stack") else args
            self.activations.note_arithmetic(result, [x for x in operands if getattr(x, "ndim", 0)])
        return result
