"""Where a trial's checkpoints go, and what tells them from those of any other fit."""

import hashlib
import json
import uuid
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from pyspark.ml.param import Param

from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._fit.lease import lease
from spark_dl_ml._loader import shuffle_buffer
from spark_dl_ml._ml.persistence import is_json
from spark_dl_ml._network.dry_run import DryRun, TrainPlan
from spark_dl_ml._params.groups import EstimatorParams
from spark_dl_ml._storage.locations import Location
from spark_dl_ml._storage.store import FileStore
from spark_dl_ml._train.checkpoints import CheckpointFolder
from spark_dl_ml._train.fingerprints import Fingerprint

# A checkpoint would overrule a change to one of these, or make no sense after it. The folders of
# a grid's points are named for them, so the list must stay as it is.
_DEFINING = (
    *("modelParams", "loss", "lossWeights", "optimizer", "optimizerParams", "learningRate"),
    *(
        "lrScheduler",
        "lrSchedulerParams",
        "metrics",
        "batchSize",
        "seed",
        "precision",
        "maxGradNorm",
    ),
    *("preprocess", "validationFraction", "earlyStoppingMetric", "earlyStoppingPatience"),
)
# These count by content too: a function's body, a loss's class weights, an optimizer's momentum.
_BY_CONTENT = (
    *("loss", "optimizerParams", "lrScheduler", "lrSchedulerParams", "metrics", "preprocess"),
    *("shuffle", "greaterIsBetter", "callbacks"),
)


@dataclass(frozen=True, kw_only=True)
class Recovery:
    restarts: int
    folder: Location | None
    params: dict[str, Any]
    fingerprints: dict[str, str]
    layout: dict[str, Any]
    point: list[Any] | None
    """What tells a point of a grid from the others. None for a fit that stands alone."""

    @classmethod
    def of(cls, given: EstimatorParams, rehearsal: DryRun, point: list[Any] | None) -> "Recovery":
        path, options = given.getCheckpointPath(), given.getStorageOptions()
        objects = {name: given.getOrDefault(name) for name in _BY_CONTENT}
        objects["optimizer"] = rehearsal.config.optimizer
        return cls(
            restarts=given.getMaxRestarts(),
            folder=Location.of(path, options) if path else None,
            params={name: _describe(given.getOrDefault(name)) for name in _DEFINING},
            fingerprints=_fingerprints(objects, rehearsal) if path else {},
            layout={name: given.getOrDefault(name) for name in ("shuffle", "memoryLimit")},
            point=None if point is None else [*point, given.getEpochs()],
        )

    def check_early(self, workspace: ExitStack) -> None:
        if self.folder:
            store = FileStore(self.folder, "checkpointPath").claim()
            if self.point is None:
                workspace.enter_context(lease(store))
                known = CheckpointFolder(
                    store=store, identity=self.params, fingerprints=self.fingerprints
                )
                _compare(known, known.peek())

    def checkpoints(
        self,
        trial: FileStore,
        rehearsal: DryRun,
        plan: TrainPlan,
        manifest: Manifest,
        workspace: ExitStack,
    ) -> CheckpointFolder:
        if self.folder is None:
            return CheckpointFolder(store=trial)
        rows = count_rows(manifest.train + manifest.validation)
        identity = self.params | {
            "network": f"fingerprint {_hash(rehearsal.builder.framework.outline(plan.network))}",
            "data": f"{rows} rows with fingerprint {manifest.digest.content:x}",
        }
        store = FileStore(self.folder, "checkpointPath")
        if self.point is not None:
            store = store.child(f"trial-{_hash([identity, self.point])}").claim()
            workspace.enter_context(lease(store))
        own = CheckpointFolder(
            store=store,
            identity=identity,
            fingerprints=self.fingerprints | _fingerprints(_network(rehearsal, plan), rehearsal),
            layout=self.layout | _order(manifest, rehearsal.config.memory_limit),
        )
        earlier = own.peek()
        for doubt in _compare(own, earlier):
            warnings.warn(doubt, stacklevel=2)
        reordered = earlier and earlier["layout"]["order"] != own.layout["order"]
        if reordered and self.params["validationFraction"]:
            warnings.warn(
                "The rows are in another order or other partitions than in the checkpoint, so "
                "validationFraction now holds out rows that were trained on. Use "
                "validationIndicatorCol to keep them apart.",
                stacklevel=2,
            )
        return own


def _network(rehearsal: DryRun, plan: TrainPlan) -> dict[str, Any]:
    builder = rehearsal.builder
    if rehearsal.selection.wants_moments:  # What it has from them depends on the order of rows.
        settings: Any = builder.model, builder.params
    else:
        with builder.seeded():
            settings = builder.framework.network_settings(plan.network, plan.setup.example.inputs)
    specs = plan.collator.inputs
    return {"network": settings, "input": [(not s.varies and s.shape, s.dtype) for s in specs]}


def _order(manifest: Manifest, memory_limit: int | None) -> dict[str, Any]:
    groups = [[group.rows for group in side] for side in (manifest.train, manifest.validation)]
    size = sum(group.bytes for group in manifest.train + manifest.validation)
    # Checkpoints without this key were written by a shuffle that took a slice of every run.
    some_runs = memory_limit and shuffle_buffer.samples_some_runs(size, memory_limit)
    return {"order": _hash([groups, manifest.digest.order])} | (
        {"runs": "some"} if some_runs else {}
    )


def _fingerprints(objects: dict[str, Any], rehearsal: DryRun) -> dict[str, str]:
    settings_of = rehearsal.builder.framework.settings_of
    return {name: str(Fingerprint.of(each, settings_of)) for name, each in objects.items()}


def _compare(own: CheckpointFolder, header: dict[str, Any] | None) -> list[str]:
    """Refuses a checkpoint of another fit. Returns a warning for each thing that leaves a doubt."""
    doubts, saved = [], (header or {}).get("fingerprints", {})
    for name, text in own.fingerprints.items():
        ours, theirs = Fingerprint.parse(text), Fingerprint.parse(saved.get(name, text))
        if ours.content == theirs.content:
            continue
        if name == "callbacks":  # Most only watch, and adding one is a reason to run again.
            doubts.append("The checkpoint's epochs were trained with other callbacks.")
        elif ours.versions != theirs.versions:
            doubts.append(
                f"The checkpoint may have been trained with another {name}: it was written under "
                "other versions of Python or a library, which hides that."
            )
        else:
            raise own.of_another_fit(f"its {name} has other code, settings or fixed values")
    return doubts


def describe_map(extra: Mapping[Param, Any]) -> list[Any]:
    """An object cannot be recognized in another process, so its point shares with none."""
    return [
        [param.name, _describe(value, lambda _: uuid.uuid4().hex)] for param, value in extra.items()
    ]


def _by_name(value: Any) -> Any:
    """With an optimizer's learning rates."""
    name = getattr(value, "__name__", type(value).__name__)
    rates = [float(group["lr"]) for group in getattr(value, "param_groups", ())]
    if hasattr(value, "apply_gradients") and not isinstance(value, type):
        rates = [value.get_config().get("learning_rate")]
    return [name, *filter(is_json, rates)] if rates else name


def _describe(value: Any, other: Callable[[Any], Any] = _by_name) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _describe(each, other) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(each, other) for each in value]
    return value if is_json(value) else other(value)


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
