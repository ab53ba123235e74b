"""What a checkpoint records of its fit, and the checks that a later fit is the same one."""

import hashlib
import json
import uuid
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from pyspark.ml.param import Param

from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._ml.params.auto_param import Identity
from spark_dl_ml._ml.params.converters import is_json
from spark_dl_ml._ml.params.groups import EstimatorParams, StepParams
from spark_dl_ml._storage.store import FileStore
from spark_dl_ml._train import shuffle_buffer
from spark_dl_ml._train.checkpoints import CheckpointFolder
from spark_dl_ml._train.dry_run import DryRun
from spark_dl_ml._train.fingerprints import Fingerprint
from spark_dl_ml._train.framework import TrainingFramework
from spark_dl_ml._train.planner import TrainPlan

_START, _HELD_OUT = "starting weights", "held-out rows"
_FORCE = "To go on from it all the same, set forceResume=True. "


class FitIdentity:
    def __init__(self, given: EstimatorParams, dry_run: DryRun) -> None:
        self._given, self._dry_run = given, dry_run
        by_name = partial(_by_name, dry_run.builder.framework)
        values = {param.name: value for param, value in given.extractParamMap().items()}
        named = _recorded(given, Identity.NAME)
        self._identity = {name: _describe(values.get(name), by_name) for name in named}
        objects = {name: values.get(name) for name in _recorded(given, Identity.CONTENT)}
        for name, default in _recorded(given, Identity.IF_SET).items():
            if values.get(name, default) not in (default, {}):
                objects[name] = values[name]
        objects["threshold"] = given.getThreshold() if values.get("metrics") else None
        objects["optimizer"] = dry_run.config.optimizer
        self._fingerprints = _fingerprints(objects, dry_run)
        self._code = {"network", *(name for name, each in objects.items() if not is_json(each))}
        self._code |= {"callbacks"}  # Also where there are none now.

    def before_staging(self, store: FileStore) -> CheckpointFolder:
        """Return the folder with as much of the fit's identity as the Params give."""
        return CheckpointFolder(store, self._identity, fingerprints=self._fingerprints)

    def after_staging(
        self, store: FileStore, plan: TrainPlan, manifest: Manifest
    ) -> CheckpointFolder:
        """Return the folder with all of it: also the network's and the rows'."""
        given, dry_run, framework = self._given, self._dry_run, self._dry_run.builder.framework
        rows = count_rows(manifest.train + manifest.validation)
        identity = self._identity | {
            "network": f"fingerprint {_hash(framework.outline(plan.network))}",
            "data": f"{rows} rows with fingerprint {manifest.digest.content:x}",
        }
        layout = {name: given.getOrDefault(name) for name in ("shuffle", "memoryLimit")}
        layout |= _order(manifest, dry_run.config.memory_limit)
        fingerprints = self._fingerprints | _fingerprints(_network(dry_run, plan), dry_run)
        fingerprints[_START] = _hash_weights(framework.trainable_weights(plan.network))
        fingerprints[_HELD_OUT] = f"{manifest.digest.held_out:x}"
        return CheckpointFolder(store, identity, layout, fingerprints)

    def name_trial(self, own: CheckpointFolder, point: list[Any]) -> str:
        return f"trial-{_hash([own.identity, [*point, self._given.getEpochs()]])}"

    def check_code(self, own: CheckpointFolder, header: dict[str, Any]) -> None:
        saved = header.get("fingerprints", {})
        for name in _recorded(self._given, Identity.IF_SET):
            if (name in saved) != (name in own.fingerprints):
                raise own.of_another_fit(f"its {name} is {'set' if name in saved else 'not set'}")
        for name in (each for each in own.fingerprints if each not in (_START, _HELD_OUT)):
            text = own.fingerprints[name]
            ours, theirs = Fingerprint.parse(text), Fingerprint.parse(saved.get(name, text))
            is_code = name in self._code
            if ours.content == theirs.content or (is_code and self._given.getForceResume()):
                continue
            difference = f"its {name} has other code, settings or fixed values"
            if is_code and ours.versions != theirs.versions:
                difference += ", which other versions of Python or a library may alone explain"
            raise own.of_another_fit(difference, _FORCE if is_code else "")

    def check_split(self, own: CheckpointFolder, header: dict[str, Any]) -> None:
        saved = header.get("fingerprints", {})
        if _HELD_OUT in saved:
            is_same = saved[_HELD_OUT] == own.fingerprints[_HELD_OUT]
        else:  # An earlier release noted only the order of the rows, which decides the split.
            is_same = header["layout"]["order"] == own.layout["order"]
        if self._given.getValidationFraction() and not is_same:
            raise own.of_another_fit(
                "its rows came in another order or other partitions, so validationFraction would "
                "now hold out rows that it was trained on",
                "To go on, give the rows as before. validationIndicatorCol holds in any order. ",
            )

    def check_start(self, own: CheckpointFolder, header: dict[str, Any]) -> None:
        """Refuse the checkpoint of a finished fit that had other starting weights."""
        if start_of(own, header) != start_of(own) and not self._given.getForceResume():
            raise own.of_another_fit("it has finished, and had other starting weights", _FORCE)


def start_of(own: CheckpointFolder, header: dict[str, Any] | None = None) -> str:
    """Return the fingerprint of the starting weights in a header, and else of this fit's."""
    return (header or {}).get("fingerprints", {}).get(_START, own.fingerprints[_START])


def _recorded(given: EstimatorParams, how: Identity) -> dict[str, Any]:
    """Return the Params that a checkpoint records in this way, with their defaults."""
    # Lightning's estimator lacks those of the step, which its checkpoints record as None.
    declared = given._declared_params() | StepParams._declared_params()
    return {name: param.default for name, param in declared.items() if how in param.identity}


def _network(dry_run: DryRun, plan: TrainPlan) -> dict[str, Any]:
    builder = dry_run.builder
    if dry_run.selection.wants_moments:  # What it has from them depends on the order of rows.
        settings: Any = builder.model, builder.params
    else:
        with builder.seeded():
            settings = builder.framework.network_settings(plan.network, plan.setup.example.inputs)
    found = {"network": settings, "input": plan.input_settings}
    if (preprocess := plan.collator.preprocess) and preprocess.encodes_table:
        classes = [spec.columns[0].class_values for spec in plan.collator.labels]
        # These two follow from the rows, and checkpoints of format version 2 lack them.
        columns = [
            {key: value for key, value in column.items() if key not in ("format", "unit")}
            for column in preprocess.load().columns
        ]
        found["learned encoding"] = json.dumps([columns, classes])
    return found


def _order(manifest: Manifest, memory_limit: int | None) -> dict[str, Any]:
    groups = [[group.rows for group in side] for side in (manifest.train, manifest.validation)]
    size = sum(group.bytes for group in manifest.train + manifest.validation)
    # Checkpoints without this key were written by a shuffle that took a slice of every run.
    some_runs = memory_limit and shuffle_buffer.samples_some_runs(size, memory_limit)
    return {"order": _hash([groups, manifest.digest.order])} | (
        {"runs": "some"} if some_runs else {}
    )


def _fingerprints(objects: dict[str, Any], dry_run: DryRun) -> dict[str, str]:
    settings_of = dry_run.builder.framework.settings_of
    return {name: str(Fingerprint.of(each, settings_of)) for name, each in objects.items()}


def _hash_weights(weights: Iterable[np.ndarray]) -> str:
    return _hash([hashlib.sha256(each.tobytes()).hexdigest() for each in weights])


def describe_map(extra: Mapping[Param, Any]) -> list[Any]:
    """Describe a grid's point. One with an object, which cannot be recognized, matches no other."""
    return [
        [param.name, _describe(value, lambda _: uuid.uuid4().hex)] for param, value in extra.items()
    ]


def _by_name(framework: TrainingFramework, value: Any) -> Any:
    """Describe an object by its name, and an optimizer by its learning rates too."""
    name, rates = getattr(value, "__name__", type(value).__name__), framework.learning_rates(value)
    return [name, *filter(is_json, rates)] if rates else name


def _describe(value: Any, other: Callable[[Any], Any]) -> Any:
    """Turn a Param's value into JSON, with `other` for what has no such form."""
    if isinstance(value, Mapping):
        return {str(key): _describe(each, other) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(each, other) for each in value]
    return value if is_json(value) else other(value)


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
