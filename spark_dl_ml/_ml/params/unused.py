"""Warns of Params that are set, but that the other Params or the network leave without effect."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from spark_dl_ml._errors import warn
from spark_dl_ml._ml.params.auto_param import HasParams
from spark_dl_ml._ml.params.groups import EstimatorParams, OutputParams
from spark_dl_ml._network.heads import UNNAMED, Head
from spark_dl_ml._storage.locations import Location

if TYPE_CHECKING:  # A Model loads nothing of training.
    from spark_dl_ml._train.config import TrainConfig


def warn_of_training_params(
    params: EstimatorParams, config: "TrainConfig", *places: Location | None
) -> None:
    spread = config.parallelism
    for name, param in params._declared_params().items():
        if param.needs and params.getOrDefault(param.needs) is None:
            _warn(params, [name], f"without {param.needs}")
    if config.workers == 1:
        between_workers = ["networkInterface", "gradientCompression", "tensorParallel"]
        between_workers += [] if spread.cpu_offload else ["strategy"]
        _warn(params, between_workers, "while numWorkers is 1")
    elif spread.strategy == "pipeline" and config.accumulation_steps == 1:
        warn(
            "With accumulationSteps 1, the workers of a pipeline only take turns. Raise it to "
            "numWorkers or more, so that they work at the same time.",
            stacklevel=2,
        )
    elif spread.tensor_plan and spread.replicas(config.workers) == 1 and not spread.cpu_offload:
        _warn(params, ["strategy"], "unless tensorParallelSize is below numWorkers")
    if not any(place and place.options for place in places):
        _warn(
            params,
            ["storageOptions"],
            "while no path is a URL that takes them. Spark's own reads do not use it",
        )


def warn_of_output_params(params: OutputParams, heads: Sequence[Head]) -> None:
    tasks = ", ".join(sorted({repr(head.task) for head in heads}))
    if not any("probability" in head.roles for head in heads):
        named = [
            name for name in ("probabilityCol", "rawPredictionCol") if params.getOrDefault(name)
        ]
        _warn(
            params, [*named, "thresholds"], f"for task {tasks}. Set task, if the output is classes"
        )
    if heads and not heads[0].classes:
        _warn(params, ["labelIndexCol"], "for a model that has no labels")
    if params.getHandleInvalid() != "keep":
        _warn(params, ["errorCol"], "unless handleInvalid is 'keep'")
    if params.getPredictionCol() and all(
        h.data_type is not None and h.key != UNNAMED for h in heads
    ):
        _warn(params, ["predictionCol"], "where outputSchema names the columns")
    if not any(head.uses_threshold for head in heads):
        _warn(
            params,
            ["threshold"],
            f"for this output of task {tasks}: it is for two classes, or multilabel",
        )


def _warn(params: HasParams, names: Sequence[str], reason: str) -> None:
    for name in filter(params.hasParam, names):
        if params.isSet(name) and params.getOrDefault(name) != params._defaults()[name]:
            warn(f"{name} does nothing {reason}.", stacklevel=3)
