"""Notes the results of the sigmoids and softmaxes that run, in Python or in TorchScript."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from spark_dl_ml._core.heads import Link
from spark_dl_ml._network.links import Activations
from spark_dl_ml._torch import internals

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
    activations = Activations(torch.clone)  # The network may go on to scale one in place.
    with internals.operator_watcher()(partial(_note, activations)):
        yield activations


def _note(activations: Activations, operator: Any, arguments: Any, result: Any) -> None:
    name = operator.__name__.partition(".")[0].strip("_")
    if name in _LINKS:
        tensor = result if isinstance(result, torch.Tensor) else result[0]
        if not tensor.is_nested:
            activations.note(tensor, _LINKS[name])
    elif name == "mul" and any(isinstance(x, int | float) and abs(x) > 1 for x in arguments):
        return  # A sigmoid that is stretched over the labels' range.
    elif name in _ARITHMETIC and isinstance(result, torch.Tensor) and not result.is_nested:
        operands = arguments[0] if name in ("cat", "stack") else arguments
        activations.note_arithmetic(result, [x for x in operands if getattr(x, "ndim", 0)])
