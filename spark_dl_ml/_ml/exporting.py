"""Writes a model's network as ONNX, once onnxruntime has shown that it computes the same."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from spark_dl_ml._data.columns import Inputs, TensorSpec, numpy_type
from spark_dl_ml._network.framework import Framework
from spark_dl_ml._predict.onnx import check_export, require_onnx

_ROWS = 5


def describe_inputs(specs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
    """Describe the inputs for a saved model, well enough to make up an example."""
    return [
        {
            "keyword": each.columns[0].keyword,
            "shape": list(each.shape),
            "dtype": each.dtype,
            "columns": [column.name for column in each.columns],
        }
        for each in specs
    ]


def export(framework: Framework, network: Any, inputs: list[dict[str, Any]], path: Path) -> None:
    require_onnx("exportOnnx")
    with tempfile.TemporaryDirectory() as folder:
        draft = str(Path(folder, path.name))
        framework.export_onnx(network, _example(inputs, _ROWS), draft)
        other = _example(inputs, _ROWS - 2)
        check_export(draft, other, framework.predictor(network, "fp32")(other))
        for file in Path(folder).iterdir():  # Weights of over 2 GB have a file of their own.
            shutil.move(file, path.with_name(file.name))


def _example(inputs: list[dict[str, Any]], rows: int) -> Inputs:
    """Make up a batch: random floats, and else 1, which is valid as an id and as a mask."""
    random, arrays = np.random.default_rng(rows), []
    for each in inputs:
        shape, dtype = (rows, *each["shape"]), numpy_type(each["dtype"])
        arrays.append((random.random(shape) if dtype.kind == "f" else np.ones(shape)).astype(dtype))
    if inputs[0]["keyword"]:
        return {each["keyword"]: array for each, array in zip(inputs, arrays, strict=True)}
    return arrays
