"""A module as files: its tensors in safetensors, and all the rest in a pickle."""

import copy
import copyreg
import io
import json
import pickle
from collections.abc import Callable
from typing import IO, Any, TypeVar, cast

import torch
from torch import fx, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode

from spark_dl_ml._errors import ConfigError, summarize
from spark_dl_ml._network import pickling
from spark_dl_ml._storage.lazy_files import Content, Files
from spark_dl_ml._torch import internals, weight_files

T = TypeVar("T")

_UNCHANGED = "unchanged.json"

_FIXED_ROWS = "fixed_batch_size"


def pack(network: nn.Module | None, extras: dict[str, Any]) -> Files:
    _refuse_bitsandbytes(network)
    weights = {} if network is None else weight_files.write(named_tensors(network))
    return pack_code(network, extras) | weights


def pack_changes(network: nn.Module, unchanged: list[str]) -> Files:
    """Leave out the tensors that the driver still has. `completed` puts them back."""
    changed = {name: t for name, t in named_tensors(network).items() if name not in unchanged}
    listed = {_UNCHANGED: json.dumps(unchanged).encode()}
    return pack_code(network, {}) | weight_files.write(changed) | listed


def completed(trained: Files, initial: Callable[[], Files]) -> Files:
    if _UNCHANGED not in trained:
        return trained
    before = weight_files.read(initial())
    kept = {name: before[name] for name in json.loads(bytes(trained[_UNCHANGED]))}
    code = {pickling.CODE_FILE: trained[pickling.CODE_FILE]}
    return code | weight_files.write(kept | weight_files.read(trained))


def pack_code(network: nn.Module | None, extras: dict[str, Any]) -> Files:
    """Serialize all but the tensors, to which it refers by name."""
    tensors = {} if network is None else named_tensors(network)
    names = {id(tensor): name for name, tensor in tensors.items()}
    return {pickling.CODE_FILE: TorchPickler.dumps((network, extras), "model", names)}


def unpack(files: Files) -> tuple[nn.Module | None, dict[str, Any]]:
    return assemble(files[pickling.CODE_FILE], weight_files.read(files))


def assemble(code: Content, weights: dict[str, Any]) -> tuple[nn.Module | None, dict[str, Any]]:
    network, extras = _TorchUnpickler.loads(code, weights)
    for module in () if network is None else network.modules():
        # On a GPU, a model of transformers would fetch code from the Hub and run it.
        if getattr(type(module), "use_kernels", None) and module.use_kernels:
            module.use_kernels = False
    return network, extras


def copy_on_cpu(value: T, what: str) -> T:
    return _TorchUnpickler.loads(TorchPickler.dumps(value, what), {})


def restore(network: nn.Module, files: Files) -> None:
    weights = weight_files.read(files)
    # A tied tensor is saved under its first name, and some buffers are not part of the state.
    first_names = {
        id(t): name for name, t in [*network.named_buffers(), *network.named_parameters()]
    }
    state = network.state_dict(keep_vars=True)
    wanted = {
        name: first_names[id(value)] for name, value in state.items() if id(value) in first_names
    }
    missing = sorted(set(wanted.values()) - set(weights))
    spare = sorted(set(weights) - set(first_names.values()))
    problem = f"It has {missing} and lacks {spare}."
    if not missing and not spare:
        try:
            network.load_state_dict(
                state | {name: weights[saved] for name, saved in wanted.items()}
            )
            return
        except RuntimeError as error:
            problem = summarize(error)
    raise ConfigError(f"model does not match the saved weights. {problem}")


def duplicate(network: nn.Module) -> nn.Module:
    _refuse_bitsandbytes(network)
    # On a GPU, so may its closures and plain attributes be.
    if torch.cuda.is_initialized() or any(map(is_captured, network.modules())):
        return cast(nn.Module, unpack(pack(network, {}))[0]).cpu()
    # The buffers of a lazy BatchNorm refuse to be deep-copied.
    memo = {
        id(buffer): nn.UninitializedBuffer(dtype=buffer.dtype)  # type: ignore[call-arg]
        for buffer in filter(is_lazy, network.buffers())
    }
    with pickling.explain_pickling_errors("model"), _Detaching():
        return copy.deepcopy(network, memo).cpu()


def move_loose_tensors(owner: object, device: torch.device) -> None:
    """Move the tensors that `Module.to` misses: those in closures and plain attributes.

    They move in place, so that a callback that shares one goes on sharing it.
    """
    if device.type == "cpu":
        return
    # A strategy may shard the parameters before they move.
    weights = set(owner.parameters()) if isinstance(owner, nn.Module) else set()
    for tensor in set(TorchPickler.find(owner, torch.Tensor)) - weights:
        if not is_lazy(tensor) and tensor.ndim:  # torch takes a scalar from any device.
            tensor.data = tensor.data.to(device)


def _refuse_bitsandbytes(network: nn.Module | None) -> None:
    """Its parameters keep their scales as attributes, which a file of tensors would lose."""
    for name, parameter in () if network is None else network.named_parameters():
        if type(parameter).__module__.startswith("bitsandbytes."):
            raise ConfigError(
                f"model has weights that bitsandbytes has quantized, such as {name!r}, and those "
                "cannot be sent or saved. Load it without quantization_config, in bfloat16 if it "
                "is large, or call its dequantize()."
            )


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take computed tensors: a hidden state, or what `weight_norm` keeps."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def named_tensors(network: nn.Module) -> dict[str, torch.Tensor]:
    named = [*network.named_parameters(), *network.named_buffers()]
    return {name: t for name, t in named if not is_lazy(t) and t.layout == torch.strided}


def reduce_on_cpu(value: object) -> Any:
    """Say how to pickle a tensor on a GPU, or in a graph, as a plain one. Else None."""
    if not isinstance(value, torch.Tensor) or isinstance(value, nn.Parameter) or is_lazy(value):
        return None  # A parameter is pickled as its data, which comes by here.
    if value.is_cpu and value.is_leaf:
        return None
    return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


class TorchPickler(pickling.Pickler):
    """Pickles tensors on the CPU, and leaves those in `names` to the file of weights."""

    def __init__(self, file: IO[bytes], names: dict[int, str] | None = None) -> None:
        super().__init__(file)
        self._names = names or {}

    def persistent_id(self, value: object) -> str | None:
        if not isinstance(value, torch.Tensor) or id(value) not in self._names:
            return None
        return json.dumps(
            [self._names[id(value)], isinstance(value, nn.Parameter), value.requires_grad]
        )

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Module) and is_parametrized(value):
            # Torch refuses these as their class is made at run time, which cloudpickle handles.
            return object.__new__, (type(value),), vars(value)
        if isinstance(value, nn.Module) and (clean := internals.without_output_capture(value)):
            return copyreg.__newobj__, (type(value),), clean  # type: ignore[attr-defined]
        return reduce_on_cpu(value) or _reduce_captured(value) or super().reducer_override(value)


class _TorchUnpickler(pickling.Unpickler):
    def __init__(self, file: IO[bytes], weights: dict[str, torch.Tensor]) -> None:
        super().__init__(file)
        self._weights = weights

    def persistent_load(self, reference: str) -> torch.Tensor:
        name, is_parameter, requires_grad = json.loads(reference)
        if is_parameter and not isinstance(self._weights[name], nn.Parameter):
            self._weights[name] = nn.Parameter(self._weights[name], requires_grad)
        return self._weights[name]


def adopt(model: Any) -> Any:
    return model.module() if isinstance(model, torch.export.ExportedProgram) else model


def is_captured(module: object) -> bool:
    """Whether TorchScript or `torch.export` has made it."""
    return isinstance(module, torch.jit.ScriptModule) or _is_exported(module)


def declared_rows(network: nn.Module) -> int | None:
    return getattr(_plain_graph(network) if _is_exported(network) else network, _FIXED_ROWS, None)


def _reduce_captured(value: Any) -> Any:
    """Say how to pickle a captured network, which pickle refuses. Else None."""
    if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        torch.jit.save(value, archive := io.BytesIO())
        archive.seek(0)
        return torch.jit.load, (archive, "cpu")
    if _is_exported(value):
        return _plain_graph(value).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return None


def _is_exported(module: object) -> bool:
    return isinstance(module, fx.GraphModule) and hasattr(module, "range_constraints")


def _plain_graph(exported: Any) -> fx.GraphModule:
    """Rebuild an exported program: with its weights, no modes, and asserts of its fixed sizes."""
    graph, copies, rows = fx.Graph(), dict[fx.Node, fx.Node](), None
    inputs = exported.graph.find_nodes(op="placeholder")
    copies |= {node: graph.placeholder(node.name) for node in inputs}
    for node in inputs:
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, int):
                found: Any = fx.Proxy(copies[node]).size(axis)
                problem = f"The exported program takes size {size} on axis {axis} of {node.name}."
                graph.call_function(internals.graph_assert(), ((found == size).node, problem))
                rows = size if axis == 0 else rows
    for node in exported.graph.nodes:
        if node.op == "output":
            flat = fx.map_arg(node.args[0], copies.__getitem__)
            graph.output(internals.as_returned(exported, list(flat)))
        elif node.op != "placeholder" and node.target != "_guards_fn":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    plain = fx.GraphModule(exported, graph)
    vars(plain)[_FIXED_ROWS] = rows
    return plain
