"""Writes a model's network as ONNX, once onnxruntime has shown that it computes the same."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pyspark.sql import DataFrame

from spark_dl_ml._data.columns import Inputs, TensorSpec, numpy_type
from spark_dl_ml._errors import ConfigError, DataError, warn
from spark_dl_ml._frames.schema import Schema
from spark_dl_ml._ml.engine import Engine
from spark_dl_ml._ml.model_state import ModelState
from spark_dl_ml._ml.network_spec import scored_features
from spark_dl_ml._network.features import narrow_features
from spark_dl_ml._network.framework import load_framework
from spark_dl_ml._network.inputs import match_inputs, sample_batch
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


def export_onnx(model: ModelState, path: Path, dataset: DataFrame | None) -> None:
    framework, network = load_framework(model._framework), model.getModel()
    if model.isSet("predictStep"):
        warn("predictStep does nothing in exportOnnx, which writes the network's forward pass.")
    if layer := model.getOutputLayer():
        network = framework.cut_at(network, layer)
    network = framework.as_scored(network, model._own_code)
    inputs = model._inputs if dataset is None else _inputs_for(dataset, model, network)
    if not inputs:
        raise ConfigError(
            "This network was not fitted here, so its inputs are unknown. Pass a DataFrame "
            "that it can score: exportOnnx(path, dataset)."
        )
    require_onnx("exportOnnx")
    with tempfile.TemporaryDirectory() as folder:
        draft = str(Path(folder, path.name))
        framework.export_onnx(network, _example(inputs, _ROWS), draft)
        other = _example(inputs, _ROWS - 2)
        check_export(draft, other, framework.predictor(network, "fp32")(other))
        for file in Path(folder).iterdir():  # Weights of over 2 GB have a file of their own.
            shutil.move(file, path.with_name(file.name))


def _inputs_for(dataset: DataFrame, model: ModelState, network: Any) -> list[dict[str, Any]]:
    features = scored_features(model, Schema.of(dataset), "error")
    features = narrow_features(features, model._network.float_type)
    first = Engine.of(dataset.sparkSession).first_rows(dataset, features.columns)
    sample = first and sample_batch(first.table, features.columns, first.shapes)
    if not sample:
        raise DataError("The first rows of dataset are all invalid. Filter them out.")
    match = match_inputs(load_framework(model._framework), network, features, sample)
    return describe_inputs(match.inputs)


def _example(inputs: list[dict[str, Any]], rows: int) -> Inputs:
    """Make up a batch: random floats, and else 1, which is valid as an id and as a mask."""
    random, arrays = np.random.default_rng(rows), []
    for each in inputs:
        shape, dtype = (rows, *each["shape"]), numpy_type(each["dtype"])
        arrays.append((random.random(shape) if dtype.kind == "f" else np.ones(shape)).astype(dtype))
    if inputs[0]["keyword"]:
        return {each["keyword"]: array for each, array in zip(inputs, arrays, strict=True)}
    return arrays
