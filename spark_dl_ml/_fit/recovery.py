"""Decides where a fit's checkpoints go, whether those there are its own, and where it resumes."""

import hashlib
import json
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from pyspark.ml.param import Param

from spark_dl_ml._core.framework import Framework
from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._errors import ConfigError, warn
from spark_dl_ml._fit.lease import lease
from spark_dl_ml._loader import shuffle_buffer
from spark_dl_ml._log import log
from spark_dl_ml._network.dry_run import DryRun
from spark_dl_ml._network.planner import TrainPlan
from spark_dl_ml._params.converters import is_json
from spark_dl_ml._params.groups import EstimatorParams
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._storage.store import FileStore
from spark_dl_ml._train.checkpoints import CheckpointFolder
from spark_dl_ml._train.fingerprints import Fingerprint
from spark_dl_ml._train.job import TrainJob

# A checkpoint would overrule a change to one of these, or make no sense after it. The folders of
# a grid's points are named for them, so the list must stay as it is.
_DEFINING = (
    *("modelParams", "loss", "lossWeights", "optimizer", "optimizerParams", "learningRate"),
    *("lrScheduler", "lrSchedulerParams", "metrics", "batchSize", "seed", "precision"),
    *("maxGradNorm", "preprocess", "validationFraction"),
    *("earlyStoppingMetric", "earlyStoppingPatience"),
)
# These count by content: a function's body, a loss's class weights.
_BY_CONTENT = (
    *("loss", "optimizerParams", "lrScheduler", "lrSchedulerParams", "metrics", "preprocess"),
    *("shuffle", "greaterIsBetter", "callbacks"),
)
# These count by content too. A checkpoint that does not name one had it unset. New Params go here.
_IF_SET = (
    *("trainStep", "augment", "warmup", "learningRateFactors", "stepsPerEpoch", "classWeight"),
    "trainerParams",
)
# Most callbacks only watch, and either change is a reason to run a fit again.
_ONLY_WARNED_OF = {
    "callbacks": "The checkpoint's epochs were trained with other callbacks.",
    "threshold": "The checkpoint's metrics were computed with another threshold.",
}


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
        self._identity = {name: _describe(values.get(name), by_name) for name in _DEFINING}
        objects = {name: values.get(name) for name in _BY_CONTENT}
        objects |= {name: values[name] for name in _IF_SET if values.get(name)}
        objects["threshold"] = given.getThreshold() if values.get("metrics") else None
        objects["optimizer"] = dry_run.config.optimizer
        self._fingerprints = _fingerprints(objects, dry_run)
        self._store = FileStore(self.folder, "checkpointPath").claim()
        if point is None:
            workspace.enter_context(lease(self._store))
            known = CheckpointFolder(self._store, self._identity, fingerprints=self._fingerprints)
            _compare(known, known.peek())

    def checkpoints(self, own: FileStore, plan: TrainPlan, manifest: Manifest) -> CheckpointFolder:
        """Return where checkpoints go: `checkpointPath` if set, or else the fit's `own` store."""
        if self.folder is None:
            return CheckpointFolder(own)
        given, dry_run, store = self._given, self._dry_run, self._store
        rows = count_rows(manifest.train + manifest.validation)
        identity = self._identity | {
            "network": f"fingerprint {_hash(dry_run.builder.framework.outline(plan.network))}",
            "data": f"{rows} rows with fingerprint {manifest.digest.content:x}",
        }
        if self._point is not None:
            name = _hash([identity, [*self._point, given.getEpochs()]])
            store = store.child(f"trial-{name}").claim()
            self._workspace.enter_context(lease(store))
        layout = {name: given.getOrDefault(name) for name in ("shuffle", "memoryLimit")}
        layout |= _order(manifest, dry_run.config.memory_limit)
        fingerprints = self._fingerprints | _fingerprints(_network(dry_run, plan), dry_run)
        folder = CheckpointFolder(store, identity, layout, fingerprints)
        for doubt in _compare(folder, earlier := folder.peek()):
            warn(doubt)
        if (
            earlier
            and earlier["layout"]["order"] != layout["order"]
            and given.getValidationFraction()
        ):
            warn(
                "The rows are in another order or other partitions than in the checkpoint, so "
                "validationFraction now holds out rows that were trained on. Use "
                "validationIndicatorCol to keep them apart."
            )
        return folder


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


def _network(dry_run: DryRun, plan: TrainPlan) -> dict[str, Any]:
    builder = dry_run.builder
    if dry_run.selection.wants_moments:  # What it has from them depends on the order of rows.
        settings: Any = builder.model, builder.params
    else:
        with builder.seeded():
            settings = builder.framework.network_settings(plan.network, plan.setup.example.inputs)
    specs = plan.collator.inputs
    found = {"network": settings, "input": [(not s.varies and s.shape, s.dtype) for s in specs]}
    if (preprocess := plan.collator.preprocess) and preprocess.encodes_table:
        classes = [spec.columns[0].class_values for spec in plan.collator.labels]
        found["learned encoding"] = json.dumps([preprocess.load().columns, classes])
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


def _compare(own: CheckpointFolder, header: dict[str, Any] | None) -> list[str]:
    """Refuses a checkpoint of another fit. Returns a warning for each thing that leaves a doubt."""
    doubts, saved = [], (header or {}).get("fingerprints", {})
    for name in _IF_SET if header else ():
        if (name in saved) != (name in own.fingerprints):
            raise own.of_another_fit(f"its {name} is {'set' if name in saved else 'not set'}")
    for name, text in own.fingerprints.items():
        ours, theirs = Fingerprint.parse(text), Fingerprint.parse(saved.get(name, text))
        if ours.content == theirs.content:
            continue
        if name in _ONLY_WARNED_OF:
            doubts.append(_ONLY_WARNED_OF[name])
        elif ours.versions != theirs.versions:
            doubts.append(
                f"The checkpoint may have been trained with another {name}: it was written under "
                "other versions of Python or a library, which hides that."
            )
        else:
            raise own.of_another_fit(f"its {name} has other code, settings or fixed values")
    return doubts


def describe_map(extra: Mapping[Param, Any]) -> list[Any]:
    """Describe a grid's point. One with an object, which cannot be recognized, matches no other."""
    return [
        [param.name, _describe(value, lambda _: uuid.uuid4().hex)] for param, value in extra.items()
    ]


def _by_name(framework: Framework, value: Any) -> Any:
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
