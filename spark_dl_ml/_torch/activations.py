"""Notes the results of the sigmoids and softmaxes that run, in Python or in TorchScript."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from spark_dl_ml._core.heads import Link
from spark_dl_ml._core.links import MOST_ACTIVATIONS, Activation

_LINKS: dict[str, Link] = {
    **dict.fromkeys(("softmax", "sigmoid", "hardsigmoid"), "probabilities"),
    **dict.fromkeys(("log_softmax", "log_sigmoid_forward"), "log_probabilities"),
}


@contextmanager
def recording() -> Iterator[Sequence[Activation]]:
    with _Recorder() as recorder:
        yield recorder.activations


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.activations = deque[Activation](maxlen=MOST_ACTIVATIONS)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if link := _LINKS.get(func.__name__.partition(".")[0].strip("_")):
            tensor = result if isinstance(result, torch.Tensor) else result[0]
            if not tensor.is_nested:  # A copy, since the network may go on to scale it in place.
                self.activations.append((tensor.clone(), link))
        return result
