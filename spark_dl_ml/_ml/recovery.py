"""Where a trial's checkpoints go, and what tells them from those of any other fit."""

import hashlib
import json
import uuid
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pyspark.ml.param import Param

from spark_dl_ml._core.checkpoints import Checkpoints
from spark_dl_ml._data.locations import Location
from spark_dl_ml._data.manifest import Manifest, count_rows
from spark_dl_ml._data.store import Store
from spark_dl_ml._ml.params import EstimatorParams
from spark_dl_ml._ml.persistence import is_json

# A checkpoint would overrule a change to one of these, or make no sense after it.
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


@dataclass(frozen=True, kw_only=True)
class Recovery:
    restarts: int
    folder: Location | None
    params: dict[str, Any]
    layout: dict[str, Any]
    point: list[Any] | None
    """What tells a point of a grid from the others. None for a fit that stands alone."""

    @classmethod
    def of(cls, given: EstimatorParams, point: list[Any] | None) -> "Recovery":
        path, options = given.getCheckpointPath(), given.getStorageOptions()
        return cls(
            restarts=given.getMaxRestarts(),
            folder=Location.of(path, options) if path else None,
            params={name: _describe(given.getOrDefault(name)) for name in _DEFINING},
            layout={name: given.getOrDefault(name) for name in ("shuffle", "memoryLimit")},
            point=None if point is None else [*point, given.getEpochs()],
        )

    def check_early(self) -> None:
        if self.folder:
            store = Store(self.folder, "checkpointPath").claim()
            if self.point is None:
                Checkpoints(store=store, identity=self.params).peek()

    def checkpoints(self, trial: Store, outline: list[str], manifest: Manifest) -> Checkpoints:
        if self.folder is None:
            return Checkpoints(store=trial)
        rows = count_rows(manifest.train + manifest.validation)
        identity = self.params | {
            "network": f"fingerprint {_fingerprint(outline)}",
            "data": f"{rows} rows with fingerprint {manifest.digest.content:x}",
        }
        store = Store(self.folder, "checkpointPath")
        if self.point is not None:
            store = store.child(f"trial-{_fingerprint([identity, self.point])}").claim()
        groups = [[group.rows for group in side] for side in (manifest.train, manifest.validation)]
        order = _fingerprint([groups, manifest.digest.order])
        own = Checkpoints(store=store, identity=identity, layout=self.layout | {"order": order})
        earlier = own.peek()
        if earlier and earlier["order"] != order and self.params["validationFraction"]:
            warnings.warn(
                "The rows are in another order or other partitions than in the checkpoint, so "
                "validationFraction now holds out rows that were trained on. Use "
                "validationIndicatorCol to keep them apart.",
                stacklevel=2,
            )
        return own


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


def _fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
