"""Networks that were captured, by TorchScript or `torch.export`, and that pickle refuses."""

import io
import pickle
from typing import Any

import torch
from torch import fx, nn

from spark_dl_ml._torch import internals

_ROWS = "fixed_batch_size"


def adopt(model: Any) -> Any:
    return model.module() if isinstance(model, torch.export.ExportedProgram) else model


def is_captured(module: object) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or _is_exported(module)


def declared_rows(network: nn.Module) -> int | None:
    return getattr(_plain_graph(network) if _is_exported(network) else network, _ROWS, None)


def reduce(value: Any) -> Any:
    """Say how to pickle a captured network. Else None."""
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
    vars(plain)[_ROWS] = rows
    return plain
