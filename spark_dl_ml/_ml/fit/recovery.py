"""Decides where a fit's checkpoints go, whether those there are its own, and where it resumes."""

import hashlib
import json
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from pyspark.ml.param import Param

from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._errors import ConfigError, warn
from spark_dl_ml._log import log
from spark_dl_ml._ml.fit.lease import lease
from spark_dl_ml._ml.params.auto_param import Identity
from spark_dl_ml._ml.params.converters import is_json
from spark_dl_ml._ml.params.groups import EstimatorParams, StepParams
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._storage.store import FileStore
from spark_dl_ml._train import shuffle_buffer
from spark_dl_ml._train.checkpoints import CheckpointFolder
from spark_dl_ml._train.dry_run import DryRun
from spark_dl_ml._train.fingerprints import Fingerprint
from spark_dl_ml._train.framework import TrainingFramework
from spark_dl_ml._train.job import TrainJob
from spark_dl_ml._train.planner import TrainPlan

_START, _HELD_OUT = "starting weights", "held-out rows"
# From its launch until its model is made, a fit has a file of this name at checkpointPath, followed
# by the fingerprint of its starting weights and by its trial.
_UNFINISHED = "_unfinished-"
_FORCE = "To go on from it all the same, set forceResume=True. "


class Recovery:
    """Making one takes the lease on `checkpointPath`, and refuses a folder of another fit's."""

    def __init__(
        self,
        given: EstimatorParams,
        folder: Location | None,
        dry_run: DryRun,
        point: list[Any] | None,
        workspace: ExitStack,
    ) -> None:
        """`point` tells a point of a grid from the others. It is None for a fit on its own."""
        self._given, self._dry_run, self._point, self._workspace = given, dry_run, point, workspace
        self.folder = folder
        if self.folder is None:
            return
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
        self._store = FileStore(self.folder, "checkpointPath").claim()
        self._trial = "only"
        if point is None:
            workspace.enter_context(lease(self._store))
            known = CheckpointFolder(self._store, self._identity, fingerprints=self._fingerprints)
            if earlier := known.peek():
                self._check_code(known, earlier)

    def checkpoints(self, own: FileStore, plan: TrainPlan, manifest: Manifest) -> CheckpointFolder:
        """Return where checkpoints go: `checkpointPath` if set, or else the fit's `own` store."""
        if self.folder is None:
            return CheckpointFolder(own)
        given, dry_run, store = self._given, self._dry_run, self._store
        framework = dry_run.builder.framework
        rows = count_rows(manifest.train + manifest.validation)
        identity = self._identity | {
            "network": f"fingerprint {_hash(framework.outline(plan.network))}",
            "data": f"{rows} rows with fingerprint {manifest.digest.content:x}",
        }
        if self._point is not None:
            self._trial = f"trial-{_hash([identity, [*self._point, given.getEpochs()]])}"
            store = store.child(self._trial).claim()
            self._workspace.enter_context(lease(store))
        layout = {name: given.getOrDefault(name) for name in ("shuffle", "memoryLimit")}
        layout |= _order(manifest, dry_run.config.memory_limit)
        fingerprints = self._fingerprints | _fingerprints(_network(dry_run, plan), dry_run)
        fingerprints[_START] = _hash_weights(framework.trainable_weights(plan.network))
        fingerprints[_HELD_OUT] = f"{manifest.digest.held_out:x}"
        self._own = folder = CheckpointFolder(store, identity, layout, fingerprints)
        self._marks = [name for name in self._store.names() if name.startswith(_UNFINISHED)]
        self._attempts = folder.attempts_present()
        if earlier := folder.peek():
            self._check_code(folder, earlier)
            self._check_split(earlier)
            self._check_start(earlier)
        return folder

    def begin(self) -> None:
        """Mark the fit as unfinished, so that a new driver may complete it."""
        if self.folder:
            self._store.write({self._mark: b""})

    def finish(self) -> None:
        """Remove its mark, and if it has trained, the marks of the fits that died before it."""
        if self.folder:
            # A search that is run again passes its finished trials before it gets to the others.
            trained = self._own.attempts_present() != self._attempts
            stale = [name for name in self._marks if trained or name.endswith(self._trial)]
            self._store.discard([self._mark, *stale])

    @property
    def _mark(self) -> str:
        return f"{_UNFINISHED}{self._own.fingerprints[_START]}-{self._trial}"

    def _check_code(self, own: CheckpointFolder, header: dict[str, Any]) -> None:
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

    def _check_split(self, header: dict[str, Any]) -> None:
        own, saved = self._own, header.get("fingerprints", {})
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

    def _check_start(self, header: dict[str, Any]) -> None:
        """Allow other starting weights only after a failure, as a new driver draws them anew."""
        ours = self._own.fingerprints[_START]
        theirs = header.get("fingerprints", {}).get(_START, ours)
        # A trial that has finished is still part of a search that has not.
        trial = self._trial if self._point is None else "trial-"
        is_unfinished = any(
            name.startswith(f"{_UNFINISHED}{theirs}-{trial}") for name in self._marks
        )
        if theirs != ours and not is_unfinished and not self._given.getForceResume():
            raise self._own.of_another_fit(
                "it has finished, and had other starting weights", _FORCE
            )


def next_attempt(job: TrainJob, workers: int, epochs: int, until: int | None) -> TrainJob:
    """Return the job for a first launch or a restart, which resumes from the latest checkpoint."""
    checkpoints = replace(job.checkpoints, layout=job.checkpoints.layout | {"workers": workers})
    if resume := checkpoints.latest():
        log.info("Training resumes after %d epochs and %d steps", *resume.position)
    if resume and resume.position > (epochs, 0):
        raise ConfigError(
            f"epochs is {epochs}, but checkpointPath holds a checkpoint from after "
            f"{resume.epoch} epochs{f' and {resume.step} steps' if resume.step else ''}. Raise "
            "epochs, or choose another folder."
        )
    if resume and resume.epoch == epochs and job.checkpoints_for == "new drivers":
        warn(
            f"checkpointPath holds all {epochs} epochs already, so this fit trains none and "
            "returns those weights."
        )
    # From now on, what any other fit writes there is neither resumed nor deleted.
    attempt = uuid.uuid4().hex[:12]
    attempts = (checkpoints.attempts or checkpoints.attempts_present()) | {attempt}
    checkpoints = replace(checkpoints, attempts=attempts)
    return replace(job, checkpoints=checkpoints, resume=resume, attempt=attempt, pause_after=until)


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
