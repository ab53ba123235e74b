"""Calls a module with arrays, and names what it returns."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from spark_dl_ml._data.collator import Batch, as_one_value
from spark_dl_ml._data.columns import Inputs, Shape, map_inputs
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._network.heads import Activations, Link, link_of
from spark_dl_ml._predict.steps import without_tensors
from spark_dl_ml._torch import internals, packing, process
from spark_dl_ml._torch.rollback import rolled_back

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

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


class Forward:
    """Calls a module with arrays, which it moves to the module's device and float type."""

    def __init__(
        self,
        network: nn.Module,
        precision: str = "fp32",
        inductor: bool = False,
        device: torch.device | None = None,
    ) -> None:
        self.network = network
        self.module: Callable[..., Any] = torch.compile(network) if inductor else network
        first = next(iter([*network.parameters(), *network.buffers()]), None)
        self.device = device or (torch.device("cpu") if first is None else first.device)
        self._half = HALF_TYPES.get(chosen_precision(precision, self.device))
        self._bfloat16 = float_type(network) == "bfloat16"

    def tensor(self, array: np.ndarray | torch.Tensor) -> torch.Tensor:
        """Make an input."""
        tensor = self.unrounded(array)
        return tensor.bfloat16() if self._bfloat16 and tensor.is_floating_point() else tensor

    def unrounded(self, array: np.ndarray | torch.Tensor) -> torch.Tensor:
        """Make a label or a weight, which keeps its type whatever the network's is."""
        return torch.as_tensor(array).to(self.device, non_blocking=True)

    def tensors(self, batch: Batch) -> Batch:
        return batch.map(self.unrounded).with_inputs(partial(map_inputs, self.tensor))

    def __call__(self, inputs: Inputs) -> dict[str, torch.Tensor]:
        with self.precision():
            return widened(by_key(self.unnamed(inputs)))

    def precision(self) -> AbstractContextManager[Any]:
        if self._half is None:
            return nullcontext()
        # A CUDA graph cannot be captured with the cache of narrowed weights.
        return torch.autocast(self.device.type, self._half, cache_enabled=False)

    def unnamed(self, inputs: Inputs) -> Any:
        """Return just what the module returns."""
        if isinstance(inputs, dict):
            return self.module(**{name: self.tensor(array) for name, array in inputs.items()})
        return self.module(*map(self.tensor, inputs))


def chosen_precision(precision: str, device: torch.device) -> str:
    if precision != "auto":
        return precision
    return "bf16" if device.type == "cuda" and process.has_bfloat16() else "fp32"


def by_key(output: Any) -> dict[str, torch.Tensor]:
    if isinstance(output, torch.Tensor):
        return {"0": output}
    if hasattr(output, "_asdict"):
        output = output._asdict()
    elif hasattr(output, "logits"):  # Hugging Face's models return much else beside them.
        output = {"logits": output.logits}
    named: Any = ()
    if isinstance(output, Mapping | tuple | list):
        named = output.items() if isinstance(output, Mapping) else enumerate(output)
    return {str(key): value for key, value in named if isinstance(value, torch.Tensor)}


def is_half(tensor: torch.Tensor) -> bool:
    return tensor.dtype in HALF_TYPES.values()


def widened(outputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {key: each.float() if is_half(each) else each for key, each in outputs.items()}


def float_type(network: nn.Module) -> str:
    floats = (t.dtype for t in [*network.parameters(), *network.buffers()] if t.is_floating_point())
    return str(next(floats, torch.float32)).removeprefix("torch.")


def parameter_names(network: nn.Module) -> list[str]:
    return [
        each.name for each in forward_parameters(network) if each.kind == each.POSITIONAL_OR_KEYWORD
    ]


def takes_by_name(network: nn.Module, names: Sequence[str]) -> bool:
    """Whether to pass these by keyword, as optional parameters' order says too little."""
    parameters = {p.name: p for p in forward_parameters(network) if p.kind != p.POSITIONAL_ONLY}
    if not set(names) <= parameters.keys() or len(set(names)) < len(names):
        return False
    return any(parameters[name].default is not inspect.Parameter.empty for name in names)


def forward_parameters(network: nn.Module) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(network.forward).parameters.values())
    except ValueError:
        if not (schema := getattr(network.forward, "schema", None)):  # TorchScript has one.
            return list(inspect.signature(lambda first, *rest: None).parameters.values())
        kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        return [
            inspect.Parameter(
                each.name if each.name.isidentifier() else f"input_{place}",
                kind,
                default=None if each.has_default_value() else required,
            )
            for place, each in enumerate(schema.arguments[1:])
        ]


def input_counts(network: nn.Module) -> range:
    parameters = forward_parameters(network)
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = sum(each.default is each.empty for each in positional)
    unlimited = any(each.kind == each.VAR_POSITIONAL for each in parameters)
    return range(required, sys.maxsize if unlimited else len(positional) + 1)


def probe(network: nn.Module, inputs: Inputs) -> dict[str, tuple[Shape, Link | None]]:
    modes = {module: module.training for module in network.modules()}
    try:
        with rolled_back(network.eval()), torch.no_grad(), recording() as recorded:
            outputs = Forward(network)(inputs)
    except NotImplementedError as error:
        if 'required "forward" function' not in str(error):
            raise
        raise ConfigError(
            f"{error}. Add one that takes the features and returns the output."
        ) from None
    finally:
        for module, mode in modes.items():  # Lightning trains each layer in the mode that it finds.
            module.training = mode
    return {
        key: (tuple(each.shape), link_of(to_numpy(each), recorded, to_numpy))
        for key, each in outputs.items()
    }


def predictor(network: nn.Module, precision: str) -> Callable[[Inputs], dict[str, np.ndarray]]:
    forward = Forward(network.eval(), precision)

    @torch.no_grad()
    def predict(inputs: Inputs) -> dict[str, np.ndarray]:
        return {key: to_numpy(value) for key, value in forward(inputs).items()}

    return predict


def step_predictor(network: nn.Module, precision: str, step: Any) -> Callable[[Inputs], Any]:
    forward = Forward(network.eval(), precision)
    packing.move_loose_tensors(step, forward.device)

    def convert(array: Any) -> Any:
        return array.tolist() if array.dtype == object else forward.tensor(array)

    @torch.no_grad()
    def predict(inputs: Inputs) -> Any:
        with forward.precision():
            returned = step(network, as_one_value(map_inputs(convert, inputs)))
        return without_tensors(returned, torch.is_tensor, to_numpy)

    return predict


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()
