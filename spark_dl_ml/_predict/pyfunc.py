"""The MLflow pyfunc model, which scores without Spark. docs/reference/formats.md has its files."""

import json
import os
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd

from spark_dl_ml._data import encode_table
from spark_dl_ml._data.arrays import from_text, to_text
from spark_dl_ml._data.columns import Column
from spark_dl_ml._data.encode_table import ENCODING_FILE
from spark_dl_ml._data.preprocessing import Preprocess
from spark_dl_ml._errors import check_format
from spark_dl_ml._network.features import Features
from spark_dl_ml._network.heads import Head
from spark_dl_ml._network.pickling import PREDICT_STEP_FILE, PREPROCESS_FILE, Pickled
from spark_dl_ml._predict.frames import score_frame
from spark_dl_ml._predict.loaded_network import NetworkSpec
from spark_dl_ml._predict.predictor import OutputColumn, ScoringPlan, open_predictor
from spark_dl_ml._predict.steps import PredictStep
from spark_dl_ml._storage import lazy_files

FORMAT_VERSION = 3

_DESCRIPTION = "scoring.json"
_NETWORK = "network"
_OF_PREPROCESS = ("entries", "dropped", "step_keys")


def write(scoring: ScoringPlan, folder: Path) -> None:
    (spec,), features = scoring.networks, scoring.networks[0].features
    (folder / _NETWORK).mkdir(parents=True)
    for name, content in spec.fetch().items():
        lazy_files.save(content, folder / _NETWORK / name)
    if features.preprocess and features.preprocess.encodes_table:
        (folder / ENCODING_FILE).write_bytes(encode_table.to_json(features.preprocess.load()))
    elif features.preprocess:
        assert isinstance(features.preprocess.load, Pickled)
        (folder / PREPROCESS_FILE).write_bytes(features.preprocess.load.content)
    if spec.step:
        (folder / PREDICT_STEP_FILE).write_bytes(spec.step.content)
    description = {
        "formatVersion": FORMAT_VERSION,
        "framework": spec.framework,
        "backend": spec.variant,
        "inputs": [list(map(_column_to_json, entry)) for entry in features.entries],
        "inputShapes": features.shapes,
        "inputTypes": features.types,
        "keepsOrder": features.keeps_order,
        "preprocessKeys": features.preprocess and features.preprocess.names,
        "preprocess": features.preprocess
        and {name: getattr(features.preprocess, name) for name in _OF_PREPROCESS},
        "outputSchema": spec.step and spec.step.schema,
        "outputLayer": spec.layer,
        "ownCode": spec.own_code,
        "heads": [head.to_json() for head in spec.heads],
        "outputs": [[o.name, o.head.key, o.role, *o.labels] for o in scoring.outputs],
        "threshold": scoring.threshold,
        "thresholds": scoring.thresholds,
        "handleInvalid": scoring.handle_invalid,
        "inferenceBatchSize": spec.batch_size,
        "device": spec.device,
        "precision": spec.precision,
    }
    (folder / _DESCRIPTION).write_text(json.dumps(description, indent=1))


def read(folder: Path) -> ScoringPlan:
    saved = json.loads((folder / _DESCRIPTION).read_text())
    check_format("This model", saved["formatVersion"], FORMAT_VERSION)
    entries = tuple(tuple(map(_column_from_json, entry)) for entry in saved["inputs"])
    preprocess = None
    if keys := saved["preprocessKeys"]:
        load: Callable[[], Any]
        if (folder / ENCODING_FILE).exists():
            load = cache(partial(encode_table.from_json, (folder / ENCODING_FILE).read_bytes()))
        else:
            load = Pickled((folder / PREPROCESS_FILE).read_bytes())
        preprocess = Preprocess(load, sum(entries, ()), tuple(keys), **saved.get("preprocess", {}))
    heads = {head.key: head for head in map(Head.from_json, saved["heads"])}
    step = None
    if schema := saved.get("outputSchema"):
        step = PredictStep((folder / PREDICT_STEP_FILE).read_bytes(), schema, (*heads.values(),))
    outputs = [
        OutputColumn(name, heads[key], role, tuple(labels))
        for name, key, role, *labels in saved["outputs"]
    ]
    if saved["formatVersion"] < 3:  # Its prediction was an index, also of classes that are numbers.
        outputs = [
            replace(o, labels=o.labels or o.head.class_numbers) if o.role == "prediction" else o
            for o in outputs
        ]
    features = Features.of(entries, saved["inputShapes"], saved["inputTypes"], preprocess)
    spec = NetworkSpec(
        framework=saved["framework"],
        variant=saved["backend"],
        network_id=uuid.uuid4().hex,
        fetch={file.name: lazy_files.take(file) for file in (folder / _NETWORK).iterdir()}.copy,
        features=replace(features, keeps_order=saved.get("keepsOrder", True)),
        heads=tuple(heads.values()),
        batch_size=saved["inferenceBatchSize"],
        drops_invalid=saved["handleInvalid"] in ("skip", "keep"),
        explains_invalid=any(each.role == "error" for each in outputs),
        device=saved["device"],
        precision=saved["precision"],
        step=step,
        layer=saved.get("outputLayer"),
        own_code=saved.get("ownCode", "none" if step else "hooks"),
    )
    return ScoringPlan(
        networks=(spec,),
        outputs=tuple(outputs),
        threshold=saved["threshold"],
        thresholds=tuple(saved.get("thresholds", ())),
        handle_invalid=saved["handleInvalid"],
    )


def _column_to_json(column: Column) -> dict[str, Any]:
    names = ("name", "key", "kind", "dtype", "depth", "nullable", "shape", "encoded_as")
    described = {name: getattr(column, name) for name in names}
    if column.free_type is not None:
        described["arrow"] = to_text(column.free_type)
    return described


def _column_from_json(described: dict[str, Any]) -> Column:
    arrow = described.pop("arrow", None)
    shape = described.pop("shape", None)
    free_type = from_text(arrow) if arrow else None
    return Column(free_type=free_type, shape=shape and tuple(shape), **described)


class PyfuncModel:
    def __init__(self, folder: str) -> None:
        self._scoring, self._open = read(Path(folder)), ExitStack()
        self._predict = self._open.enter_context(open_predictor(self._scoring, None, os.getpid()))
        if self._scoring.columns[0].encoded_as:
            _read_csv_as_strings()

    def predict(self, data: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        return score_frame(self._scoring, self._predict, data)


@cache
def _read_csv_as_strings() -> None:
    """Give MLflow's server a pandas type for `AnyType`, without which it refuses `text/csv`.

    No other signature lets in a raw table's cells both as strings and as numbers.
    """
    from mlflow.types.schema import AnyType, Schema

    usual = Schema.pandas_types

    def pandas_types(schema: Schema) -> list[Any]:
        is_raw = all(isinstance(each, AnyType) for each in schema.input_types())
        return [object] * len(schema.inputs) if is_raw else usual(schema)

    Schema.pandas_types = pandas_types  # type: ignore[method-assign, assignment]
