"""Turns an ONNX network's matrix products into 8-bit ones."""

from collections.abc import Iterator
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.onnx_model import ONNXModel

_LAST_AXIS, _TINY = "int8/last_axis", "int8/tiny"


def quantize(source: str, target: str) -> None:
    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantizer transposes weights, and trips over these.
    ONNXModel(model).replace_gemm_with_matmul()
    nodes = list(_scaling_each_row(model.graph))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    constants = {_LAST_AXIS: np.array([-1]), _TINY: np.array(1e-12, np.float32)}
    model.graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in constants.items())
    # Seven bits for a weight, since without VNNI the products overflow. Convolutions stay as they
    # are: onnxruntime's dynamic ones are slower than floats.
    quantize_dynamic(model, target, ["MatMul"], per_channel=True, reduce_range=True)


def _scaling_each_row(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Scale each row before a product. With one scale per batch, an outlier coarsens all."""
    weights, scaled = {each.name for each in graph.initializer if len(each.dims) == 2}, set()
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in weights:
            yield deepcopy(node)
            continue
        (x, weight), (y,) = node.input, node.output
        if x not in scaled:
            scaled.add(x)
            yield helper.make_node("Abs", [x], [f"{x}/size"])
            yield helper.make_node("ReduceMax", [f"{x}/size", _LAST_AXIS], [f"{x}/most"])
            yield helper.make_node("Add", [f"{x}/most", _TINY], [f"{x}/scale"])
            yield helper.make_node("Div", [x, f"{x}/scale"], [f"{x}/scaled"])
        yield helper.make_node("MatMul", [f"{x}/scaled", weight], [f"{y}/scaled"], node.name)
        yield helper.make_node("Mul", [f"{y}/scaled", f"{x}/scale"], [y])
