"""Logs a model as an MLflow pyfunc, with its signature and requirements."""

import pickletools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlflow
import mlflow.pyfunc
import pyarrow as pa
from importlib_metadata import packages_distributions, version  # Python 3.10's own misses some.
from mlflow.entities import Metric
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, Schema
from mlflow.types.schema import AnyType, Array, Map, Object, Property

from spark_dl_ml._cluster import versions
from spark_dl_ml._data.arrays import is_list
from spark_dl_ml._data.columns import Column
from spark_dl_ml._dependencies import ALWAYS
from spark_dl_ml._ml.mlflow_runs import CLAIMED_TAG, LoggedFit, active_run
from spark_dl_ml._predict import pyfunc
from spark_dl_ml._predict.frames import column_type
from spark_dl_ml._predict.loaded_network import NetworkSpec
from spark_dl_ml._predict.predictor import OutputColumn, ScoringPlan

_BY_HELPER = {
    "DecodeImages": "PIL",
    "ProcessImages": "PIL",
    "Speech": "av",
    "Prompts": "llguidance",
    "Tokenize": "tokenizers",
}
_BY_FRAMEWORK = {"torch": ("torch", "safetensors"), "keras": ("keras",)}


def log_model(name: str, scoring: ScoringPlan, fit: LoggedFit, options: dict[str, Any]) -> Any:
    inputs = {column.name: _input(column, scoring.handle_invalid) for column in scoring.columns}
    signature = ModelSignature(
        inputs=Schema(list(inputs.values())),
        outputs=Schema([ColSpec(_output_type(each), each.name) for each in scoring.outputs]),
    )
    options = {"signature": signature} | _with_own_record(name, fit, options)
    if not {"pip_requirements", "conda_env"} & options.keys():
        extra = options.pop("extra_pip_requirements", None) or []
        extra = [f"-r {extra}"] if isinstance(extra, str) else extra
        options["pip_requirements"] = [*_requirements(scoring.networks[0]), *extra]
    options["artifact_path" if mlflow.__version__.startswith("2.") else "name"] = name
    with tempfile.TemporaryDirectory() as temporary:
        # The package travels with the model, so that serving needs no index that has it.
        package = versions.copy_source(Path(temporary))
        options["code_paths"] = [str(package), *(options.get("code_paths") or ())]
        pyfunc.write(scoring, folder := Path(temporary, "scoring"))
        return mlflow.pyfunc.log_model(
            loader_module=versions.PACKAGE, data_path=str(folder), **options
        )


def _input(column: Column, handle_invalid: str) -> ColSpec:
    if column.encoded_as:  # MLflow's types refuse a null among integers, and a time with a zone.
        return ColSpec(AnyType(), column.name, required=False)
    # MLflow lets nulls only into optional columns.
    return ColSpec(_to_mlflow(column_type(column)), column.name, handle_invalid == "error")


def _requirements(spec: NetworkSpec) -> list[str]:
    modules = {*ALWAYS, *_BY_FRAMEWORK[spec.framework], spec.variant or spec.framework}
    # Whatever the user's code imports is named in its pickles.
    code = [bytes(content) for name, content in spec.fetch().items() if name.endswith(".pkl")]
    if (preprocess := spec.features.preprocess) and not preprocess.encodes_table:
        code.append(vars(preprocess.load)["content"])
    code += [spec.step.content] if spec.step else []
    named = {word for content in code for word in _words(content)}
    modules |= {word.partition(".")[0] for word in named if word in sys.modules}
    modules |= {module for helper, module in _BY_HELPER.items() if helper in named}
    modules |= {"onnx", "onnxruntime", "onnxscript"} if spec.precision == "int8" else set()
    installed = packages_distributions()
    names = {name for module in modules - {versions.PACKAGE} for name in installed.get(module, ())}
    return sorted(f"{name}=={version(name).partition('+')[0]}" for name in names)


def _words(pickled: bytes) -> Iterator[str]:
    return (value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str))


def _to_mlflow(data_type: pa.DataType) -> Any:
    """Choose MLflow's widest type of this kind, as it refuses values wider than the signature."""
    if is_list(data_type):
        return Array(_to_mlflow(data_type.value_type))
    if pa.types.is_struct(data_type):
        return Object([Property(field.name, _to_mlflow(field.type)) for field in data_type])
    if pa.types.is_map(data_type):
        return Map(_to_mlflow(data_type.item_type))
    kinds = (
        (pa.types.is_floating, DataType.double),
        (pa.types.is_integer, DataType.long),
        (pa.types.is_boolean, DataType.boolean),
        (pa.types.is_temporal, DataType.datetime),
        (pa.types.is_binary, DataType.binary),
    )
    return next((theirs for matches, theirs in kinds if matches(data_type)), DataType.string)


def _output_type(output: OutputColumn) -> Any:
    if output.data_type is not None:
        return _to_mlflow(output.data_type)
    return DataType.double if output.head.holds(output.role) == "double" else Array(DataType.double)


def _with_own_record(name: str, fit: LoggedFit, options: dict[str, Any]) -> dict[str, Any]:
    """Start the model's record with its own fit's Params and metrics, and return the new options.

    MLflow 3 would give it those of the active run, which may be another fit's.
    """
    if mlflow.__version__.startswith("2.") or options.get("model_id"):
        return options  # In MLflow 2 a model has neither.
    client, active = mlflow.MlflowClient(), active_run()
    own = fit.run if fit.run and fit.run.tracking_uri == mlflow.get_tracking_uri() else None
    params = dict(options.get("params") or {})
    if active and CLAIMED_TAG not in (data := client.get_run(active.id).data).tags:
        params |= data.params  # No fit has logged there, so they are the user's.
    if run := own and client.get_run(own.id):
        params |= run.data.params
    model = mlflow.initialize_logged_model(
        name,
        params={key: str(value) for key, value in params.items()},
        tags={key: str(value) for key, value in (options.get("tags") or {}).items()},
        model_type=options.get("model_type"),
    )
    if run and run.info.lifecycle_stage == "active":
        _link_metrics(client, run, fit.kept_epoch, model.model_id)
    return options | {"model_id": model.model_id}


def _link_metrics(client: mlflow.MlflowClient, run: Any, epoch: int, model_id: str) -> None:
    """Log an epoch's metrics again, for the model. With the same time, a curve gains no point."""
    metrics = [
        Metric(each.key, each.value, each.timestamp, each.step, model_id=model_id)
        for name in run.data.metrics
        for each in client.get_metric_history(run.info.run_id, name)
        if each.step == epoch
    ]
    client.log_batch(run.info.run_id, metrics=metrics, synchronous=True)
